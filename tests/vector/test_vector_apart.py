"""Which environments share a process, and that they share nothing else."""

import multiprocessing
import os
import random
import threading
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from vector_envs import Scripted

from shm_ring._process import linux
from shm_ring.vector import VectorEnv
from shm_ring.vector._known import keeps_to_itself

CORES = linux.usable_cores()
cartpole = partial(gym.make, "CartPole-v1")


def pong():
    gym.register_envs(pytest.importorskip("ale_py"))
    env = wrappers.GrayscaleObservation(gym.make("ALE/Pong-v5"))
    return wrappers.FrameStackObservation(env, 4)


def pendulum():
    env = wrappers.RescaleAction(gym.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    env = wrappers.NormalizeObservation(wrappers.FlattenObservation(wrappers.ClipAction(env)))
    return wrappers.RecordEpisodeStatistics(wrappers.ClipReward(env, -1, 1))


def monitored(folder):
    atari = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    from stable_baselines3.common.monitor import Monitor

    return atari.ClipRewardEnv(Monitor(cartpole(), str(folder)))


class Mine(gym.Wrapper):
    pass


def test_the_libraries_own_are_known(tmp_path):
    lake = partial(gym.make, "FrozenLake-v1", render_mode="rgb_array")
    for make in cartpole, lake, pendulum, pong, partial(monitored, tmp_path):
        with closing(make()) as env:
            assert keeps_to_itself(env), env


@pytest.mark.parametrize(
    "make",
    [
        Scripted,
        lambda: wrappers.TimeLimit(Scripted(), 5),
        lambda: wrappers.TimeLimit(Mine(cartpole()), 5),
        lambda: wrappers.TransformReward(cartpole(), lambda reward: reward),
        lambda: wrappers.TransformReward(cartpole(), np.random.normal),
        lambda: wrappers.TransformReward(cartpole(), partial(random.gauss, sigma=1)),
        lambda: wrappers.TransformReward(cartpole(), np.vectorize(lambda reward: reward)),
        lambda: cartpole(render_mode="human"),
    ],
)
def test_anything_of_the_users_is_not(make):
    assert not keeps_to_itself(make())


def test_known_ones_share_a_worker_for_each_core(context):
    options = {"max_episode_steps": 9}
    env_fns = [lambda: gym.make("CartPole-v1", **options)] * (2 * CORES + 1)
    with closing(VectorEnv(env_fns, context=context.get_start_method())) as envs:
        assert len(envs.pids) == CORES


def test_others_get_a_worker_each_and_none_is_built_twice(tmp_path):
    def make(index):
        (tmp_path / str(index)).touch(exist_ok=False)
        env = Mine(cartpole()) if index % 3 else cartpole()
        env.pid = os.getpid()
        return env

    count = 4 * CORES
    with closing(VectorEnv([partial(make, index) for index in range(count)])) as envs:
        pids = envs.get_attr("pid")
        assert list(dict.fromkeys(pids)) == envs.pids
        own = [pid for index, pid in enumerate(pids) if index % 3]
        assert len(set(own)) == len(own)
        with closing(gym.vector.SyncVectorEnv([cartpole] * count)) as theirs:
            assert (envs.reset(seed=1)[0] == theirs.reset(seed=1)[0]).all()


@pytest.mark.parametrize("workers", [None, 1])
def test_functions_that_return_one_object_give_copies_of_it(workers):
    env = cartpole()
    with closing(VectorEnv([lambda: env] * (CORES + 2), workers=workers)) as envs:
        envs.reset(seed=[0] * envs.num_envs)
        assert len(np.unique(envs.step([1] * envs.num_envs)[0], axis=0)) == 1


def test_neighbours_copy_their_data_but_share_what_a_fork_would():
    data, table, lock = {"left": [1, 2, 3]}, np.zeros(1), threading.Lock()
    counter = multiprocessing.Value("i")
    view = np.frombuffer(multiprocessing.RawArray("d", 1))

    def make():
        with lock:
            table[0] += 1
            view[0] += 1
            counter.value += 1
        return Scripted((data["left"].pop(), table[0]))

    with closing(VectorEnv([make] * 3, workers=1, context="fork")) as envs:
        assert envs.get_attr("number") == ((3, 1),) * 3
    assert counter.value == view[0] == 3


THE_ONE = cartpole()


def the_one():
    return THE_ONE


def test_a_modules_one_environment_gets_a_process_each_or_is_refused():
    with closing(VectorEnv([the_one] * (CORES + 1), context="fork")) as envs:
        assert len(envs.pids) == CORES + 1
    with pytest.raises(ValueError, match="same environment"):
        VectorEnv([the_one] * 2, workers=1, context="fork")
