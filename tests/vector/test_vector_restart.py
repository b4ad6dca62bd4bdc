"""`restart=True`: what the environments of a dead worker report, in each mode."""

import os
import signal
from contextlib import closing, contextmanager
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from vector_envs import (
    DISABLED,
    END,
    KILL,
    MODES,
    NEXT_STEP,
    SAME_STEP,
    Random,
    Scripted,
    assert_same,
    scripted,
)

import shm_ring
from shm_ring.vector import VectorEnv

from support import is_running, wait_until

SECOND = [False, False, True, True]


@contextmanager
def started(**options):
    with closing(VectorEnv(scripted(4), workers=2, restart=True, **options)) as envs:
        envs.reset()
        yield envs


def kill(envs, worker=1):
    os.kill(pid := envs.pids[worker], signal.SIGKILL)
    wait_until(lambda: not is_running(pid))


@pytest.mark.parametrize("mode", MODES)
def test_its_environments_are_truncated_at_their_last_observation(mode, caplog):
    with started(autoreset_mode=mode, copy=False) as envs:
        envs.step([5] * 4)[0][...] = -1
        before = envs.pids
        obs, rewards, terminated, truncated, info = envs.step([6, 6, 6, KILL])
        assert envs.pids[0] == before[0] and envs.pids[1] != before[1]
        assert "SIGKILL" in caplog.text
        assert rewards.tolist() == [1, 1, 0, 0] and not terminated.any()
        assert truncated.tolist() == info["restarted"].tolist() == SECOND
        last, first = [[2, 1, 5], [3, 1, 5]], [[2, 0, -1], [3, 0, -1]]
        assert obs.tolist() == [[0, 2, 6], [1, 2, 6], *(first if mode is SAME_STEP else last)]
        if mode is SAME_STEP:
            assert [old.tolist() for old in info["final_obs"][2:]] == last
        else:
            reset = partial(envs.reset, options={"reset_mask": truncated})
            obs, *_, info = reset() if mode is DISABLED else envs.step([7] * 4)
            assert obs[2:].tolist() == first and info == {}
        obs, *_, info = envs.step([8] * 4)
        assert obs[2:].tolist() == [[2, 1, 8], [3, 1, 8]] and info == {}


def test_one_that_was_being_reset_only_says_so():
    with started(autoreset_mode=NEXT_STEP) as envs:
        envs.step([0, 0, END, 5])
        obs, _, _, truncated, info = envs.step([0, 0, 0, KILL])
        assert obs[2:].tolist() == [[2, 0, -1], [3, 1, 5]]
        assert truncated[2:].tolist() == [False, True] and info["restarted"].tolist() == SECOND
        envs.call("run", lambda env: setattr(env, "on_reset", KILL if env.number == 2 else 0))
        obs, info = envs.reset()
        assert not obs[:, 1].any() and info["restarted"].tolist() == SECOND
        assert envs.step([0] * 4)[4] == {}


def test_a_death_outside_a_step_is_reported_by_the_next(context):
    with started(context=context.get_start_method()) as envs:
        envs.call("run", lambda env: setattr(env, "number", 9))
        kill(envs)
        assert envs.get_attr("number") == (9, 9, 2, 3)
        _, info = envs.reset(options={"reset_mask": np.array([False, False, True, False])})
        assert info["restarted"].tolist() == [False, False, True, False]
        assert envs.step([0] * 4)[3].tolist() == [False, False, False, True]


def test_what_set_attr_set_outlives_each_death(context):
    with started(context=context.get_start_method()) as envs:
        envs.set_attr("number", 7)
        envs.set_attr("number", [10, 11, 12, 13])
        for _ in range(2):
            kill(envs)
            assert envs.reset()[0][:, 0].tolist() == [10, 11, 12, 13]


class Levelled(Scripted):
    """Setting its level sets its number too, and it has no `wind` until it is reset."""

    @property
    def level(self):
        return self.number

    @level.setter
    def level(self, value):
        self.number = int(value)

    def reset(self, **arguments):
        self.wind = getattr(self, "wind", 0)
        return super().reset(**arguments)


def test_attributes_are_set_again_in_their_order_and_on_their_wrapper():
    with closing(VectorEnv([lambda: gymnasium.Wrapper(Levelled())] * 2, restart=True)) as envs:
        envs.reset()
        for name, value in ("level", 1), ("number", 2), ("level", 3), ("wind", 4):
            envs.set_attr(name, value)
        with pytest.raises(ValueError, match="invalid literal"):
            envs.set_attr("level", [5, "high"])
        kill(envs, 0)
        kill(envs, 1)
        assert envs.reset()[0][:, 0].tolist() == [5, 3]
        assert envs.call("run", lambda env: env.wind) == (4, 4)


def test_a_step_that_was_finished_before_the_death_is_delivered():
    with started() as envs:
        envs.send([5], [2])
        envs.send([KILL], [3])
        obs, _, _, truncated, _ = envs.recv()
        assert obs.tolist() == [[2, 1, 5], [3, 0, -1]] and truncated.tolist() == [False, True]
        envs.send([6], [2])
        obs, _, _, truncated, info = envs.recv()
        assert obs.tolist() == [[2, 1, 5]] and truncated[0] and info["restarted"][0]


def test_pickled_observations_are_kept_too():
    space = spaces.Dict(text=spaces.Text(9), cell=spaces.Discrete(99))
    env_fns = [partial(Random, space, spaces.Discrete(2))] * 2
    with closing(VectorEnv(env_fns, workers=1, restart=True)) as envs:
        before, _ = envs.reset()
        kill(envs, 0)
        assert_same(envs.step([0, 0])[0], before)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_five_deaths_with_no_good_step_end_it(mode):
    with started(autoreset_mode=mode) as envs:
        deaths = 0
        for _ in range(6):
            envs.step([0, 0, KILL, 0])
            envs.step([0] * 4)
            envs.step([0] * 4)
        with pytest.raises(shm_ring.PeerDied, match="5 deaths"):
            for _ in range(20):
                deaths += "restarted" in envs.step([0, 0, KILL, 0])[4]
        assert deaths == 4


def test_successors_that_cannot_be_built_end_it(tmp_path):
    def make():
        (tmp_path / "licence").touch(exist_ok=False)
        return Scripted()

    with closing(VectorEnv([make], restart=True)) as envs:
        envs.reset()
        with pytest.raises(shm_ring.PeerDied, match=r"FileExistsError.*5 deaths"):
            envs.step([KILL])


def test_a_dead_worker_gives_back_its_turn():
    with started(max_concurrency=1) as envs:
        assert envs.step([0, 0, KILL, 0])[3].tolist() == SECOND
