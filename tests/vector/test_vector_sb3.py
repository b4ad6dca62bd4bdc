"""`shm_ring.sb3.VecEnv` returns what `DummyVecEnv` does, and trains to the same weights."""

import copy
from contextlib import closing, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from test_vector_oracle import BOX, BYTES, LEAVES, Fixed, both, maker
from vector_envs import INFOS, KILL, RAISE, Picky, assert_same, scripted

import shm_ring
from shm_ring.sb3 import VecEnv

from support import signal_at_each_point

FLAT = st.sampled_from([leaf for leaf in LEAVES if leaf.shape is not None]).map(copy.deepcopy)
SPACES = (
    FLAT
    | st.lists(FLAT, min_size=1, max_size=3).map(spaces.Tuple)
    | st.dictionaries(st.sampled_from("zab"), FLAT, min_size=1).map(spaces.Dict)
)


@contextmanager
def pair(env_fns, workers=2):
    with closing(VecEnv(env_fns, "fork", workers=workers)) as ours:
        yield ours, DummyVecEnv(env_fns)


@given(
    observation=SPACES,
    action=SPACES,
    infos=st.lists(st.sampled_from(list(INFOS)), unique=True),
    count=st.integers(1, 5),
    workers=st.integers(1, 3),
)
def test_every_value_is_the_same(observation, action, infos, count, workers):
    class Fresh(gym.Wrapper):  # DummyVecEnv's `reset_infos` would change with the environment's
        def reset(self, **arguments):
            return copy.deepcopy(super().reset(**arguments))

    make = maker(observation, action, infos)
    with pair([lambda: Fresh(make())] * count, workers) as (ours, theirs):
        for name in "num_envs", "observation_space", "action_space", "metadata", "render_mode":
            assert getattr(ours, name) == getattr(theirs, name)
        action.seed(0)
        both(ours, theirs, lambda envs: (envs.seed(3), envs.set_options({"level": 2})))
        for _ in range(2):
            both(ours, theirs, lambda envs: (envs.reset(), envs.reset_infos))
            for _ in range(6):
                actions = [action.sample() for _ in range(count)]
                actions = actions if action.shape is None else np.array(actions)
                both(ours, theirs, lambda envs, a=actions: (envs.step(a), envs.reset_infos))


@pytest.mark.parametrize(("space", "observation"), [(BOX, 0.1), (BYTES, np.array([1.5, 2.5]))])
def test_observations_are_cast_as_loosely(space, observation):
    with pair([partial(Fixed, space, observation)] * 2) as (ours, theirs):
        both(ours, theirs, lambda envs: (envs.reset(), envs.step(np.zeros(2))))


def test_a_square_batch_of_tuple_actions_has_a_row_for_each_environment():
    action = spaces.Tuple([spaces.Discrete(9)] * 2)
    with pair([maker(BOX, action, ["count"])] * 2) as (ours, theirs):
        both(ours, theirs, lambda envs: (envs.seed(0), envs.reset()))
        both(ours, theirs, lambda envs: envs.step(np.array([[1, 2], [3, 4]])))


def test_empty_infos_are_the_same():
    with pair([partial(gym.make, "CartPole-v1", max_episode_steps=9)] * 3) as (ours, theirs):
        both(ours, theirs, lambda envs: (envs.seed(0), envs.reset()))
        for _ in range(20):
            both(ours, theirs, lambda envs: envs.step(np.ones(3, int)))


def test_spaces_that_do_not_fit_are_refused():
    with pytest.raises(NotImplementedError):
        VecEnv([maker(spaces.Dict(a=spaces.Dict(b=BOX)), BOX)], "fork")
    with pytest.raises(RuntimeError, match="environment 1's observation"):
        VecEnv([maker(BOX, BOX), *scripted(1)], "fork")


def test_attributes_methods_and_images():
    make = maker(BOX, BOX)
    with pair([lambda: Monitor(make()), make, make]) as (ours, theirs):
        both(ours, theirs, lambda envs: (envs.seed(0), envs.reset(), envs.render()))
        for indices in None, 1, [2, 0, 2], [-1], []:
            for call in (
                lambda envs, at: envs.set_attr("mark", repr(at), at),
                lambda envs, at: envs.get_attr("mark", at),
                lambda envs, at: envs.env_method("render", indices=at),
                lambda envs, at: envs.env_is_wrapped(Monitor, at),
            ):
                assert_same(call(ours, indices), call(theirs, indices))
        both(ours, theirs, lambda envs: (envs.has_attr("infos"), envs.has_attr("rewards")))
        with pytest.raises(IndexError):
            ours.get_attr("mark", 3)
        ours.step_async(actions := np.zeros((3, 2)))
        assert ours.waiting and len(ours.get_attr("mark")) == 3
        assert_same(ours.step_wait()[:3], theirs.step(actions)[:3])


def test_its_wrappers_work_on_top():
    with pair([partial(gym.make, "Pendulum-v1", max_episode_steps=4)] * 3) as plain:
        ours, theirs = (VecFrameStack(VecNormalize(VecMonitor(envs)), 2) for envs in plain)
        both(ours, theirs, lambda envs: (envs.seed(0), envs.reset()))
        for actions in np.random.default_rng(0).normal(size=(9, 3, 1)):
            results = ours.step(actions), theirs.step(actions)
            for info in (*results[0][3], *results[1][3]):
                info.get("episode", {}).pop("t", None)
            assert_same(*results)


def test_ppo_ends_with_the_same_weights():
    outcomes = []
    for kind in VecEnv, DummyVecEnv:
        with closing(make_vec_env("CartPole-v1", 4, seed=1, vec_env_cls=kind)) as envs:
            model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=1, device="cpu").learn(768)
            weights = {name: value.numpy() for name, value in model.policy.state_dict().items()}
            outcomes.append((weights, evaluate_policy(model, envs, 4)))
    assert_same(*outcomes)


def test_faults_name_the_environment():
    with closing(VecEnv(scripted(2), "fork", workers=2)) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="expected 2 actions"):
            envs.step(np.zeros(3))
        with pytest.raises(Picky, match="environment 1"):
            envs.step(np.array([0, RAISE]))
        envs.reset()
        with pytest.raises(shm_ring.PeerDied, match=r"environment 0 .*SIGKILL"):
            envs.step(np.array([KILL, 0]))
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_a_restart_is_a_truncation():
    with closing(VecEnv(scripted(2), "fork", workers=2, restart=True)) as envs:
        envs.reset()
        envs.step(np.array([5, 5]))
        obs, rewards, dones, infos = envs.step(np.array([6, KILL]))
        assert obs.tolist() == [[0, 2, 6], [1, 0, -1]]
        assert rewards.tolist() == [1, 0] and dones.tolist() == [False, True]
        assert infos[1].pop("terminal_observation").tolist() == [1, 1, 5]
        assert infos[1] == {"restarted": True, "TimeLimit.truncated": True}


def test_a_restart_keeps_what_set_attr_set():
    with closing(VecEnv(scripted(3), "fork", workers=1, restart=True)) as envs:
        envs.reset()
        envs.set_attr("number", 9, [2, 0, 2])
        assert envs.step(np.array([0, KILL, 0]))[0][:, 0].tolist() == [9, 1, 9]


def test_ctrl_c_never_gives_a_stale_step():
    with closing(VecEnv(scripted(2), "fork", workers=2)) as envs:
        envs.reset()
        for call in envs.reset, partial(envs.step, [1, 1]), partial(envs.get_attr, "number"):
            for run, _ in enumerate(signal_at_each_point(call)):
                assert envs.step([200 + run] * 2)[0][:, 2].tolist() == [200 + run] * 2
