"""The main job on real input: 16 Pong actors and the Nature CNN, through the CUDA back end."""

import sys

import numpy as np
import pytest
import torch

import shm_ring

from support import FORK, PATIENCE, ROOT, run, succeeds

ACTORS, STEPS = 16, 12


def play(policy, out, seed):
    from shm_ring.bench.workloads import make_env

    env = make_env("atari")
    obs, _ = env.reset(seed=seed)
    for _ in range(20 + seed):  # until the ball is in play, and no two screens are alike
        obs, *_ = env.step((seed + obs.sum()) % 6)
    with out:
        for _ in range(STEPS):
            logits = policy(obs, timeout=3 * PATIENCE)
            out.put({"obs": obs, "logits": logits, "version": policy.version})
            obs, *_ = env.step(logits.argmax())


def network(version):
    from shm_ring.bench.policies import Policy

    layers = Policy("atari").layers
    for parameter in layers.parameters():
        parameter.data *= 1 + version / 10
    return Pixels(layers)


class Pixels(torch.nn.Sequential):
    def forward(self, obs):
        return super().forward(obs / 255)


@pytest.mark.cuda
@pytest.mark.timeout(300)
@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "graphs"])
def test_replies_equal_the_cpus_through_live_updates(cuda_graphs, monkeypatch):
    for package in "ale_py", "gymnasium", "shm_ring.bench":
        pytest.importorskip(package)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    screen, networks = np.zeros((4, 84, 84), np.uint8), [network(0)]
    record = {"obs": screen, "logits": np.zeros(6, np.float32), "version": 0}
    options = {"device": "cuda", "clients": ACTORS, "cuda_graphs": cuda_graphs}
    with (
        shm_ring.serve(networks[0], example=screen, **options) as server,
        shm_ring.Ring(record, producers=ACTORS, capacity=1) as ring,
    ):
        actors = [
            FORK.Process(target=play, args=(server.client(), ring.producer(), seed), daemon=True)
            for seed in range(ACTORS)
        ]
        for actor in actors:
            actor.start()
        steps = []
        for step in ring.consumer(expect=ACTORS):
            steps.append(step)
            if len(steps) % 40 == 0:
                networks.append(network(len(networks)))
                assert server.update(networks[-1]) == len(networks) - 1
        assert all(map(succeeds, actors)) and server.stats()["mean_batch"] > 1
    assert len(steps) == ACTORS * STEPS and len({step["version"] for step in steps}) >= 3
    assert len({step["obs"].tobytes() for step in steps}) > ACTORS
    for step in steps:
        with torch.no_grad():
            expected = networks[step["version"]](torch.from_numpy(step["obs"])[None])[0]
        np.testing.assert_allclose(step["logits"], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.simulator
@pytest.mark.timeout(300)
def test_the_table_of_make_gpu_has_every_row():
    sizes = ["--actors", 2, "--rows", 2, "--repeats", 1, "--seconds", 0.5, "--models", "small"]
    done = run([sys.executable, "-m", "bench.gpu", *sizes], patience=280, cwd=ROOT)
    card, _, *rows = done.stdout.splitlines()
    assert card.startswith("simulator, torch ") and len(rows) == 8
    assert all(row.endswith("%") for row in rows), done.stdout
