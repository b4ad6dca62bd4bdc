"""Environments for the tests, and a strict comparison. Workers import this, so it has no torch."""

import ctypes
import os
import signal
import sys
import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

MODES = list(gym.vector.AutoresetMode)
NEXT_STEP, SAME_STEP, DISABLED = (
    gym.vector.AutoresetMode[name] for name in ("NEXT_STEP", "SAME_STEP", "DISABLED")
)


def assert_same(ours, theirs, where="result"):
    """Equal in type, dtype, shape, key order and value, all the way down."""
    assert type(ours) is type(theirs), where
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        if theirs.dtype == object:
            assert_same(list(ours.flat), list(theirs.flat), where)
        else:
            assert ours.tobytes() == theirs.tobytes(), where
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert ours == theirs, where


INFOS = {
    "count": lambda rng: int(rng.integers(9)),
    "mixed": lambda rng: [1, 2.5, True, np.float32(0.1)][rng.integers(4)],
    "flag": lambda rng: np.bool_(rng.integers(2)),
    "array": lambda rng: rng.random((2, 3), np.float32),
    "text": lambda rng: "é" * int(rng.integers(3)),
    "nested": lambda rng: {"deep": {"x": rng.random()}, **({"y": None} if rng.integers(2) else {})},
    "large": lambda rng: rng.bytes(40_000),
}


class Random(gym.Env):
    """All that it returns is drawn from `np_random`, but its info also shows its action."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, observation_space, action_space, infos=()):
        self.observation_space, self.action_space = observation_space, action_space
        self.infos, self.info = infos, {}

    def draw(self, **info):
        rng = self.np_random
        self.observation_space.seed(int(rng.integers(2**31)))
        self.info.clear()  # the same dict each time, as some environments do
        if self.infos:
            self.info |= {key: INFOS[key](rng) for key in self.infos if rng.integers(3)} | info
        return self.observation_space.sample(), self.info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(options=repr(options))

    def step(self, action):
        observation, info = self.draw(action=[action])
        rng = self.np_random
        reward = [1, rng.random(), np.float32(rng.random())][rng.integers(3)]
        return observation, reward, rng.random() < 0.2, np.bool_(rng.random() < 0.2), info

    def render(self):
        return self.np_random.integers(256, size=(100, 120, 3), dtype=np.uint8)


class Picky(Exception):
    """It does not survive pickling, as its constructor does not take its `args`."""

    def __init__(self, code, place):
        super().__init__(f"code {code} at {place}")
        self.code = code


RAISE, EXIT, KILL, HANG, HOLD_GIL, END, SLOW, BAD_SHAPE = range(100, 108)


class Scripted(gym.Env):
    """Observes (its number, the steps of this episode, its action), and does what that says."""

    observation_space = spaces.Box(-1, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(1000)

    def __init__(self, number=0, folder=None):
        self.number, self.folder, self.steps, self.on_reset = number, folder, 0, 0

    def obey(self, order):
        if order == RAISE:
            raise Picky(7, "the gate")
        if order == EXIT:
            sys.exit(3)
        if order == KILL:
            os.kill(os.getpid(), signal.SIGKILL)
        if order == HANG:
            time.sleep(1000)
        if order == HOLD_GIL:
            ctypes.PyDLL(None).sleep(1000)
        while order == SLOW and not (self.folder / "go").exists():
            time.sleep(0.002)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obey(self.on_reset)
        self.steps = 0
        return np.array([self.number, 0, -1.0]), {}

    def step(self, action):
        self.obey(action)
        self.steps += 1
        observation = np.array([self.number, self.steps, action], float)
        return observation[: 1 if action == BAD_SHAPE else 3], 1.0, action == END, False, {}

    def run(self, function):
        return function(self)

    def close(self):
        if self.folder:
            (self.folder / f"closed {self.number}").touch()


def scripted(count, folder=None):
    return [partial(Scripted, number, folder) for number in range(count)]
