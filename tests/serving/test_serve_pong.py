"""The main job on real input: 16 Pong actors and the Nature CNN, on the CPU and through CUDA."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from serving.models import DEVICES

import shm_ring

from support import FORK, PATIENCE, ROOT, run, succeeds

pytestmark = pytest.mark.slow

ACTORS, STEPS = 16, 12
SCREEN = np.zeros((4, 84, 84), np.uint8)


@pytest.fixture(autouse=True)
def checkout_on_path(monkeypatch):
    """`make gpu` installs nothing, so the benchmarks are imported from where they lie."""
    monkeypatch.syspath_prepend(ROOT)


def pong(seed):
    """Yield screens, and take the action for each."""
    from bench.workloads import make_env

    env = make_env("atari")
    obs, _ = env.reset(seed=seed)
    for _ in range(20 + seed):  # until the ball is in play, and no two screens are alike
        obs, *_ = env.step((seed + obs.sum()) % 6)
    while True:
        action = yield obs
        obs, *_ = env.step(action)


def noise(seed):
    random = np.random.default_rng(seed)
    while True:
        yield random.integers(256, size=SCREEN.shape, dtype=np.uint8)


# A machine with a GPU may have no Atari emulator. The test's name says which of the two it got.
GAME = pong if find_spec("ale_py") and find_spec("gymnasium") else noise


def play(policy, out, game):
    obs = next(game)
    with out:
        for _ in range(STEPS):
            logits = policy(obs, timeout=3 * PATIENCE)
            out.put({"obs": obs, "logits": logits, "version": policy.version})
            obs = game.send(logits.argmax())


def network(version):
    from bench.policies import Policy

    layers = Policy("atari").layers
    for parameter in layers.parameters():
        parameter.data *= 1 + version / 10
    return Pixels(layers)


class Pixels(torch.nn.Sequential):
    def forward(self, obs):
        return super().forward(obs / 255)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("game", [GAME])
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "graphs"])
def test_replies_equal_the_models_own_through_live_updates(cuda_graphs, device, game, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    networks = [network(0)]
    record = {"obs": SCREEN, "logits": np.zeros(6, np.float32), "version": 0}
    options = {"device": device, "clients": ACTORS, "cuda_graphs": cuda_graphs}
    with (
        shm_ring.serve(networks[0], example=SCREEN, **options) as server,
        shm_ring.Ring(record, producers=ACTORS, capacity=1) as ring,
    ):
        actors = []
        for seed in range(ACTORS):
            arguments = server.client(), ring.producer(), game(seed)
            actors.append(FORK.Process(target=play, args=arguments, daemon=True))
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
def test_make_gpu_starts_with_the_nature_cnn():
    """`make gpu-rehearsal` runs all of it."""
    sizes = ["--actors", 2, "--repeats", 1, "--seconds", 0.5, "--part", "headline"]
    done = run([sys.executable, "-m", "bench.gpu", *sizes], patience=280, cwd=ROOT)
    card, _, *lines = done.stdout.splitlines()
    assert card.startswith("simulator, torch ") and len(lines) == 5
    assert lines[0].split()[:3] == ["Nature", "CNN", "shm_ring"] and lines[-1].endswith("%")
