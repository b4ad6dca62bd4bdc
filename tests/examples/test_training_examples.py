"""The examples that serve a model, run as a user runs them, at a small size.

torch may be imported by the main process and by each batcher, and never by an actor.
"""

import re
import signal

import pytest
from test_transport_examples import Job, numbers, run_example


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
    output, with_torch = run_example(
        "cma_controllers.py --workers 4 --population 24 --generations 8 --max-steps 100 "
        f"--device {device}"
    )
    assert 2 <= numbers(output, "up to # different candidates shared a batch")[0] <= 4
    first, last = numbers(output, "mean fitness improved from # to #")
    assert last > 2 * first
    assert with_torch == 2


def test_the_lstm_matches_a_local_run_through_resets_and_updates(device):
    output, with_torch = run_example(
        f"shared_lstm.py --actors 2 --envs 4 --unrolls 20 --steps 8 --layers 3 --device {device}"
    )
    steps, episodes, versions, difference = numbers(
        output, "# steps, # episodes and # versions match the local run to within #"
    )
    assert steps == 2 * 4 * 20 * 8
    assert episodes > 3 * 2 * 4
    assert versions > 5
    assert difference < 1e-4
    first, last = numbers(output, "loss went from # to #")
    assert last < first
    assert with_torch == 2


def test_gradients_and_hessians_from_two_batchers_match_autograd(device):
    output, with_torch = run_example(
        "per_sample_gradients.py --workers 4 --samples 30 --rows 4 --checks 10 --hidden 3 "
        f"--device {'auto' if device == 'cuda' else device}"
    )
    assert re.search(f"served on {device}.* and {device}", output)
    batchers = re.findall(r"answered by process (\d+)", output)
    assert [batchers.count(batcher) for batcher in batchers] == [2, 2, 2, 2]
    checked, difference = numbers(output, "# gradients and Hessians match .* within #")
    assert checked == 4 * 10
    assert difference < 1e-5
    assert with_torch == 3


def test_table_readers_see_each_version_whole(device):
    output, with_torch = run_example(
        "shared_table.py --readers 3 --table-rows 4000 --shards 4 --updates 9 --lookups 10 "
        f"--rows 64 --device {device}"
    )
    rows, updates = numbers(output, "# rows matched their version, over # updates")
    assert updates == 9
    assert rows >= 3 * (1 + 9) * 10 * 64
    assert with_torch == 2


def test_ppo_outlives_an_actor_and_ends_on_ctrl_c():
    with Job("ppo_cartpole.py --actors 2 --unroll 4 --learning-rate 0 --device cpu") as job:
        job.await_output()
        job.actors(2)[0].kill()
        for _ in range(3):
            job.await_output()
        job.press_ctrl_c()
        status, _, errors = job.end()
    assert status == -signal.SIGINT, errors


def test_a_killed_worker_does_not_hang_the_pool():
    with Job("cma_controllers.py --workers 2 --generations 100000 --device cpu") as job:
        job.await_output()
        job.actors(2)[0].kill()
        status, _, errors = job.end()
    assert status == 1
    assert "a worker died" in errors
