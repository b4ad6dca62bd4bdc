"""The examples that serve a model, run as a user runs them, at a small size.

With `serve`, torch is imported by the main process and by each batcher, and never by an actor.
"""

import re
import signal

import pytest
from test_transport_examples import Job, numbers, run_example

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    for package in "gymnasium", "cma":  # `make gpu` may have to do without
        pytest.importorskip(package)
    return request.param


def test_the_quickstart_serves_every_step(device):
    output, with_torch = run_example(f"quickstart.py --actors 2 --steps 500 --device {device}")
    assert numbers(output, "# steps, in batches") == [2 * 500]
    assert len(re.findall(r"an actor played [1-9]\d* episodes", output)) == 2
    assert with_torch == 2


@pytest.mark.timeout(600)
def test_ppo_solves_cartpole(device, machine):
    if machine:  # which would take many minutes to solve it, so it shows a few updates
        with Job("ppo_cartpole.py --actors 2 --envs 4 --unroll 4 --device cuda") as job:
            job.await_output()
            job.await_output()
            job.press_ctrl_c()
            assert job.end()[0] == -signal.SIGINT
        return
    output, with_torch = run_example(
        f"ppo_cartpole.py --actors 2 --envs 16 --device {device}", patience=580
    )
    steps, _, mean_return = numbers(output, r"\nsolved after # steps and # s: mean return #")
    assert mean_return >= 475
    assert steps >= 100 * 475
    updates, lost = numbers(output, "# updates, # actors lost")
    assert updates > 10
    assert lost == 0
    assert with_torch == 2


def test_cma_candidates_share_batches_and_improve(device):
    output, _ = run_example(
        "cma_controllers.py --workers 4 --population 24 --generations 8 --max-steps 100 "
        f"--device {device}"
    )
    assert 2 <= numbers(output, "in batches of up to #")[0] <= 4
    first, last = numbers(output, "mean fitness improved from # to #")
    assert last > 2 * first


def test_actors_see_the_learner_improve_the_lstm(device):
    output, _ = run_example(
        f"shared_lstm.py --actors 2 --envs 4 --unrolls 20 --steps 8 --layers 3 --device {device}"
    )
    calls, first, last = numbers(output, "# calls were served; the error went from # to #")
    assert calls == 2 * 20 * 8
    assert last < first


def test_gradients_and_hessians_beside_served_calls(device):
    output, _ = run_example(
        f"per_sample_gradients.py --workers 4 --samples 30 --hidden 3 --device {device}"
    )
    calls, difference = numbers(output, "# calls were served, and all results match to within #")
    assert calls == 2 * 30
    assert difference < 1e-5


def test_followers_see_each_others_rows(device):
    output, _ = run_example(
        "shared_table.py --followers 3 --table-rows 4000 --rounds 9 --lookups 10 --rows 64 "
        f"--device {device}"
    )
    assert numbers(output, "# calls were served, and saw all # rounds") == [3 * 9 * (1 + 10), 9]


def test_ppo_outlives_an_actor_and_ends_on_ctrl_c():
    with Job("ppo_cartpole.py --actors 2 --unroll 4 --learning-rate 0 --device cpu") as job:
        job.await_output()
        job.actors(2)[0].kill()
        for _ in range(3):
            job.await_output()
        job.press_ctrl_c()
        status, _, errors = job.end()
    assert status == -signal.SIGINT, errors
