"""The environments that actors step. This imports no torch."""

from functools import partial
from typing import Any

import numpy as np

# The 84 by 84 pixels that are kept of Atari's 210 by 160.
_PIXELS = 160 * np.linspace(0, 209, 84, dtype=int)[:, None] + np.linspace(0, 159, 84, dtype=int)


class Synthetic:
    """Stands in for one environment, or for `count`, where there is no Gymnasium. It never ends."""

    def __init__(self, workload: str, count: int | None) -> None:
        blank = example(workload)
        shape = (count, *blank.shape) if count else blank.shape
        self._obs = np.random.default_rng(0).uniform(0, 4, shape).astype(blank.dtype)

    def reset(self, seed: int | None = None) -> tuple[Any, ...]:
        return self._obs, {}

    def step(self, action: Any) -> tuple[Any, ...]:
        return self._obs, 0.0, False, False, {}


def make_env(workload: str) -> Any:
    import gymnasium as gym

    if workload != "atari":
        return gym.make("CartPole-v1", disable_env_checker=True)
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env: gym.Env[Any, Any] = gym.make("ALE/Pong-v5", obs_type="grayscale", disable_env_checker=True)
    space = gym.spaces.Box(0, 255, (84, 84), np.uint8)
    # With a function of its own in it, each environment would get a process to itself.
    env = gym.wrappers.TransformObservation(env, partial(np.take, indices=_PIXELS), space)
    return gym.wrappers.FrameStackObservation(env, 4)


def make_envs(workload: str, count: int) -> Any:
    import gymnasium as gym

    return gym.vector.SyncVectorEnv([lambda: make_env(workload)] * count)


def example(workload: str) -> np.ndarray[Any, Any]:
    return np.zeros((4, 84, 84), np.uint8) if workload == "atari" else np.zeros(4, np.float32)
