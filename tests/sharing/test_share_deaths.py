"""A shared model's batcher dies, or ends with its last model, or loses its owner."""

import os
import signal
import subprocess

import torch
from sharing_support import assert_same, in_actor, mlp, noise

import shm_ring

from support import PATIENCE, python


def infer(model):
    with torch.no_grad():
        return model(noise(1, 4))


def test_a_batcher_that_dies_is_started_again():
    def through_a_death(model):
        first = infer(model)
        os.kill(shm_ring.stats(model)["pids"][0], signal.SIGKILL)
        return [first] + [infer(model) for _ in range(3)]

    model = shm_ring.share(mlp(), device="cpu")
    assert_same(in_actor(through_a_death, model), [infer(model)] * 4)
    stats = shm_ring.stats(model)
    assert (stats["restarts"], stats["requests"]) == (1, 4)


def test_the_batcher_ends_with_its_last_model_and_actors_outlive_their_owner():
    script = """
        import os, signal, time, torch, warnings, shm_ring

        warnings.filterwarnings("ignore", "This process .* is multi-threaded")

        def is_gone(pid):
            return not os.path.exists(f"/proc/{pid}")

        (batcher,) = shm_ring.stats(shm_ring.share(torch.nn.Linear(1, 1), device="cpu"))["pids"]
        while not is_gone(batcher):
            time.sleep(0.01)
        model, owner = shm_ring.share(torch.nn.Linear(1, 1), device="cpu"), os.getpid()
        if os.fork():
            signal.pause()
        with torch.no_grad():
            results = {model(torch.ones(1, 1)).item() for _ in range(3)}
            os.kill(owner, signal.SIGKILL)
            until = time.monotonic() + 1
            while time.monotonic() < until:
                results.add(model(torch.ones(1, 1)).item())
        print(len(results), shm_ring.stats(model)["requests"] >= 3)
    """
    done = subprocess.run(python(script), capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.stdout, done.stderr) == ("1 True\n", "")
