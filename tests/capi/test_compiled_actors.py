"""The C and Numba example actors get right answers from a served model, beside Python actors."""

import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from c_support import build, opened

import shm_ring
from shm_ring.capi import ffi, lib

from support import PATIENCE, ROOT, python, run, wait_until

STEPS = 2000
GAINS = [0.1, 0.5, 10, 2]

PYTHON_ACTOR = f"""
    import sys, numpy as np, shm_ring
    with shm_ring.Channel.attach(sys.argv[1]) as channel, channel.client() as policy:
        for obs in np.random.default_rng(0).integers(-99, 99, ({STEPS}, 4)) + [0.5, 0, 0, 0]:
            assert policy(obs) == (obs @ {GAINS} > 0)
"""


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gains", torch.tensor(GAINS))

    def forward(self, obs):
        return (obs @ self.gains > 0).long()


@pytest.fixture(scope="module")
def c_actor(tmp_path_factory):
    return build(ROOT / "examples" / "c_actor.c", tmp_path_factory.mktemp("c_actor"))


@pytest.fixture(scope="module")
def numba_actor():
    return runpy.run_path(str(ROOT / "examples" / "numba_actor.py"))["actor"]


def falls(output):
    return int(re.search(r"(\d+) falls", output)[1])


def test_compiled_actors_balance_the_pole_until_the_weights_are_wrong(c_actor, numba_actor):
    def in_c():
        return falls(run([c_actor, server.name, STEPS]).stdout)

    def in_numba():
        return numba_actor(server.name, STEPS, 0)

    def in_python():
        return run(python(PYTHON_ACTOR, server.name)).returncode

    example = np.zeros(4, np.float32)
    with ThreadPoolExecutor(6) as pool, shm_ring.serve(Policy(), example=example) as server:
        runs = [pool.submit(in_python) for _ in range(2)]
        wait_until(lambda: server.stats()["requests"])
        runs += [pool.submit(actor) for actor in (in_c, in_numba) * 2]
        assert [each.result() for each in runs] == [0] * 6
        stats = server.stats()
        assert (stats["requests"], stats["clients_lost"]) == (6 * STEPS, 0)
        assert stats["mean_batch"] > 1

        assert server.update({"gains": -torch.tensor(GAINS)}) == 1
        assert min(in_c(), in_numba()) > STEPS / 20
        with opened(server, lib.SHM_RING_CLIENT) as client:
            obs, action = ffi.new("float[]", [0, 0, -1, 0]), ffi.new("int64_t *")
            assert lib.shm_ring_call(client, obs, 16, action, 8, PATIENCE) == 0
            assert (action[0], lib.shm_ring_version(client)) == (1, 1)


def test_compiled_actors_refuse_another_layout(c_actor, numba_actor):
    complaint = "expected 32 bytes of float64 at offset 0, got 16 bytes of float32"
    with shm_ring.Channel(np.zeros(4), 0) as channel:
        done = subprocess.run([c_actor, channel.name, "1"], capture_output=True, text=True)
        assert done.returncode == 1 and complaint in done.stderr
        with pytest.raises(RuntimeError, match=complaint):
            numba_actor(channel.name, 1, 0)


@pytest.mark.slow
def test_the_numba_example_runs():
    command = [sys.executable, ROOT / "examples" / "numba_actor.py", "--actors=2", "--steps=500"]
    assert run(command).stdout.startswith("1000 steps, 0 falls")
