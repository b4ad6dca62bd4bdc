#!/usr/bin/env bash
# Runs pytest in another Python environment, on a copy of the working tree that is built there.
#
#     tests/packaging/in_environment.sh FOLDER "ARGUMENTS OF PIP" [ARGUMENT OF PYTEST ...]
#
# The copy keeps that Python's extension out of this checkout, where an older one could not use it.
set -euo pipefail

environment=$(realpath "$1")
read -ra packages <<<"$2"
copy=$environment/checkout
cd "$(dirname "$0")/../.."

mkdir -p "$copy"
find "$copy" -type f ! -name '*.so' ! -path '*.egg-info/*' -delete
find "$copy" -mindepth 1 -type d -empty -delete
git ls-files -z --cached --others --exclude-standard |
    tar --create --null --files-from - --ignore-failed-read | tar --extract --directory "$copy"
cd "$copy"
export PATH=$environment/bin:$PATH
unset PYTHONPATH

inputs=$(find csrc bench/*.c setup.py pyproject.toml -type f | sort | xargs cat | sha256sum)$2
if [[ $inputs != "$(cat "$environment/installed" 2>/dev/null)" ]]; then
    python -m pip install --quiet "${packages[@]}"
    echo "$inputs" >"$environment/installed"
fi
python --version
exec python -m pytest "${@:3}"
