"""`device=`: the same values as tensors."""

from contextlib import closing

import numpy as np
import pytest

gym = pytest.importorskip("gymnasium")
torch = pytest.importorskip("torch")
pytest.importorskip("threadpoolctl")

from vector_envs import Random, assert_same  # noqa: E402

from shm_ring.vector import VectorEnv  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def make():
    spaces = gym.spaces
    pixels = spaces.Box(0, 255, (40, 40), np.uint8)
    observation = spaces.Dict(pixels=pixels, cell=spaces.Discrete(9), name=spaces.Text(3))
    return Random(observation, spaces.Dict(push=spaces.Box(-1, 1, (2,))), ["count"])


def arrays(value, device):
    if isinstance(value, dict):
        return {key: part if key == "name" else arrays(part, device) for key, part in value.items()}
    assert value.device.type == torch.empty(0, device=device).device.type
    return value.cpu().numpy()


@pytest.mark.parametrize("copy", [True, False])
def test_results_are_tensors_that_later_steps_leave_alone(device, copy):
    theirs = gym.vector.SyncVectorEnv([make] * 3, autoreset_mode="SameStep")
    ours = VectorEnv([make] * 3, copy=copy, autoreset_mode="SameStep", workers=2, device=device)
    with closing(ours):
        pairs = [(ours.reset(seed=0), theirs.reset(seed=0))]
        for push in np.random.default_rng(0).random((6, 3, 2)):
            tensor = torch.from_numpy(push).to(device).requires_grad_()
            pairs.append((ours.step({"push": tensor}), theirs.step({"push": push})))
    for (*values, info), expected in pairs:
        assert_same((*(arrays(value, device) for value in values), info), expected)


def test_recv_gives_the_chosen_rows(device):
    theirs = gym.vector.SyncVectorEnv([make] * 3)
    theirs.reset(seed=0)
    expected, rewards, *_ = theirs.step({"push": np.zeros((3, 2))})
    with closing(VectorEnv([make] * 3, workers=2, device=device)) as ours:
        ours.reset(seed=0)
        for ids in [2, 0], [1]:
            push = torch.zeros(len(ids), 2, dtype=torch.bfloat16, device=device)
            ours.send({"push": push}, torch.tensor(ids, device=device))
            obs, got, *_, info = ours.recv()
            assert_same(info["env_id"], np.sort(ids))
            assert_same(arrays(obs["pixels"], device), expected["pixels"][np.sort(ids)])
            assert_same(arrays(got, device), rewards[np.sort(ids)])


def test_flags_serve_as_a_reset_mask_and_scalar_tensors_as_actions(device):
    env_fns = [lambda: gym.make("FrozenLake-v1", is_slippery=False, max_episode_steps=1)] * 2
    with closing(VectorEnv(env_fns, autoreset_mode="Disabled", device=device)) as envs:
        envs.reset()
        obs, _, terminated, truncated, _ = envs.step(list(torch.tensor([1, 2], device=device)))
        assert obs.tolist() == [4, 1]
        assert envs.reset(options={"reset_mask": terminated | truncated})[0].tolist() == [0, 0]


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ValueError, match="cuda:99"):
        VectorEnv([make], device="cuda:99")
