"""The PPO example and the benchmark, run as a user runs them."""

import json
import re
import sys

import pytest

from support import ROOT, run


@pytest.mark.slow
def test_the_ppo_example_solves_cartpole():
    done = run([sys.executable, ROOT / "examples" / "ppo_vector.py"])
    steps, mean = map(
        int, re.findall(r"solved after (\d+) steps: mean return (\d+)", done.stdout)[0]
    )
    assert mean >= 475 and steps >= 100 * 475 and done.stderr == ""


def test_the_benchmark_runs_every_contender_that_is_installed():
    command = [sys.executable, "-m", "shm_ring", "bench", "vector", "--quick", "--json"]
    results = json.loads(run(command).stdout)["results"]
    assert len(results) > 3
    for result in results:
        assert result["skipped"] == "pufferlib not installed" or result["median"] > 0, result
