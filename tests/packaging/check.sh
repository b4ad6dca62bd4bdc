#!/usr/bin/env bash
# Builds the sdist and a manylinux wheel from a clean clone of HEAD, leaves them in dist/, and uses
# them as a user would.
#
#     tests/packaging/check.sh [--demo] [PYTHON ...]
#
# The first interpreter, which should be the oldest, builds what is left in dist/. It installs from
# the wheel, the sdist and a git URL. Each of the others builds a wheel too, and each wheel is tested,
# with no torch, on each interpreter that its tag admits. --demo also installs the demo extra, and
# runs the demo and the quick benchmarks from each of the three installs.
set -euo pipefail

demo=false
if [[ ${1-} == --demo ]]; then
    demo=true
    shift
fi
pythons=()
for python in "${@:-python3}"; do
    pythons+=("$("$python" -c 'import sys; print(sys.executable)')")
done

root=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export PIP_DISABLE_PIP_VERSION_CHECK=1

step() { printf '\n== %s\n' "$*"; }

# Replaces ./env with a new environment of interpreter $1, and installs the other arguments in it.
new_env() {
    rm -rf env
    "$1" -m venv env
    env/bin/pip install --quiet --no-compile "${@:2}"
}

check_install() {
    env/bin/shm-ring ls
    env/bin/python - <<'PYTHON'
import subprocess, sys
from pathlib import Path

import numpy as np

import shm_ring
from shm_ring.capi import ffi, lib

package = Path(shm_ring.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert Path(shm_ring.get_include()).is_relative_to(package)
for name in "py.typed", "_core.pyi", "_core.abi3.so", "bench/_limits.abi3.so":
    assert (package / name).is_file(), name
for source, installed in ("clone/shm_ring", package), ("clone/bench", package / "bench"):
    for file in Path(source).rglob("*.py"):
        assert (installed / file.relative_to(source)).is_file(), f"{file} is not installed"
assert lib.shm_ring_version(ffi.NULL) == -1

sources = ["clone/examples/c_actor.c", f"-I{shm_ring.get_include()}", *shm_ring.get_sources()]
subprocess.run(["cc", "-O2", "-o", "c_actor", *sources, "-pthread", "-lrt", "-lm"], check=True)
with shm_ring.Channel(np.zeros(4, np.float32), np.int64(0)) as channel:
    actor = subprocess.Popen(["./c_actor", channel.name, "100"])
    for _, batch in zip(range(100), channel.batcher()):
        batch.reply((batch.inputs @ [0.1, 0.5, 10, 2] > 0).astype(np.int64))
    assert actor.wait() == 0
PYTHON
    if $demo; then
        env/bin/shm-ring demo --seconds 2
        env/bin/shm-ring bench --quick
    fi
}

step "build the sdist, and the wheel from it"
git clone --quiet "$root" clone
git clone --quiet clone source
new_env "${pythons[0]}" build auditwheel patchelf
env/bin/python -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
PATH=$work/env/bin:$PATH auditwheel repair --wheel-dir repaired dist/*.whl 2>repair.log ||
    { cat repair.log; exit 1; }
wheel=$(ls "$work"/repaired/*-abi3-*manylinux*.whl)
sdist=$(ls "$work"/dist/*.tar.gz)
mkdir -p "$root/dist"
cp "$wheel" "$sdist" "$root/dist"
du -h "$wheel" "$sdist"

step "the four ways in, from the wheel, with no compiler"
new_env "${pythons[0]}" --only-binary :all: -c clone/constraints.txt "shm-ring[vector] @ file://$wheel" mypy
cp clone/tests/packaging/four_ways.py .
PATH=/nowhere env/bin/python four_ways.py
env/bin/mypy --strict four_ways.py

requirement=shm-ring
if $demo; then
    requirement="shm-ring[demo]"
fi
for url in "file://$wheel" "file://$sdist" "git+file://localhost$work/clone"; do
    step "install from $url"
    new_env "${pythons[0]}" -c clone/constraints.txt "$requirement @ $url"
    check_install
done

wheels=("$wheel")
for python in "${pythons[@]:1}"; do
    step "build a wheel on $("$python" --version)"
    new_env "$python" pip
    folder=$(mktemp -d -p "$work")
    env/bin/pip wheel --quiet --no-deps --no-cache-dir --wheel-dir "$folder" "$sdist"
    wheels+=("$folder"/*.whl)
done

# Only the tests are copied, so that the checkout's unbuilt package cannot shadow the wheel's.
mkdir suite
cp -r clone/tests clone/pyproject.toml suite
failed=()
for python in "${pythons[@]}"; do
    new_env "$python" "$wheel" hypothesis psutil pytest pytest-timeout
    env/bin/python -c 'import importlib.util as u; assert not u.find_spec("torch")'
    for each in "${wheels[@]}"; do
        trial="$(basename "$each") on $("$python" --version)"
        if ! env/bin/pip install --quiet --no-deps --force-reinstall "$each" 2>install.log; then
            grep -q "not a supported wheel" install.log || { cat install.log; exit 1; }
            step "pip refuses $trial"
            continue
        fi
        step "test $trial"
        (cd suite && ../env/bin/python -m pytest -q tests/ring tests/channel) || failed+=("$trial;")
    done
done
if ((${#failed[@]})); then
    step "the tests failed for ${failed[*]}"
    exit 1
fi
step "all passed"
