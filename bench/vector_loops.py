"""One contender of a vector case. For each line of seconds on stdin, it prints a sample.

Each loop is a generator of the steps that it has just taken. Imports wait until they are needed,
since spawned workers import this too, and their memory is measured.
"""

import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from . import machine, workloads
from .vector import COUNT

Make = Callable[[], gym.Env[Any, Any]]


def _random(space: Any, count: int) -> Callable[..., Any]:
    batches = itertools.cycle(np.random.default_rng(0).integers(space.n, size=(997, count)))
    return lambda _: next(batches)


def _network(threads: int, device: str) -> Callable[[Any], Any]:
    from . import policies

    return policies.local("atari", device, threads)


def _lockstep(envs: Any, make: Make, **network: Any) -> Iterator[int]:
    """The first steps of the last environment are checked against one that runs here."""
    policy = _network(**network) if network else _random(envs.single_action_space, COUNT)
    obs, _ = envs.reset(seed=0)
    alone = gym.vector.SyncVectorEnv([make])
    alone.reset(seed=COUNT - 1)
    for _ in range(10):
        obs = envs.step(actions := policy(obs))[0]
        if not np.array_equal(obs[-1], alone.step(actions[-1:])[0][0]):
            raise RuntimeError("an observation is wrong")
    alone.close()
    while True:
        obs = envs.step(policy(obs))[0]
        yield COUNT


def ours(make: Make, context: str | None = None, **network: Any) -> Iterator[int]:
    from shm_ring.vector import VectorEnv

    return _lockstep(VectorEnv([make] * COUNT, context=context), make, **network)


def gymnasium_sync(make: Make, **network: Any) -> Iterator[int]:
    return _lockstep(gym.vector.SyncVectorEnv([make] * COUNT), make, **network)


def gymnasium_async(make: Make, context: str | None = None) -> Iterator[int]:
    return _lockstep(gym.vector.AsyncVectorEnv([make] * COUNT, context=context), make)


def overlapped(make: Make, **network: Any) -> Iterator[int]:
    from shm_ring.vector import VectorEnv

    envs = VectorEnv([make] * COUNT)
    policy = _network(**network)
    envs.send(policy(envs.reset(seed=0)[0]))
    while True:
        obs, _, _, _, info = envs.recv(COUNT // 2)
        envs.send(policy(obs), info["env_id"])
        yield COUNT // 2


def rollout(make: Make, kind: str) -> Iterator[int]:
    """The steps of a CleanRL-style PPO, which sets no number of threads."""
    import torch
    from torch import nn

    from shm_ring.vector import VectorEnv

    def network(outputs: int) -> nn.Module:
        layers = nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
        return nn.Sequential(*layers).requires_grad_(False)

    envs: Any = (VectorEnv if kind == "ours" else gym.vector.SyncVectorEnv)([make] * COUNT)
    actor, critic = network(3), network(1)
    obs, _ = envs.reset(seed=0)
    for step in itertools.count():
        seen = torch.Tensor(obs)
        policy: Any = torch.distributions.Categorical(logits=actor(seen))
        action = policy.sample()
        policy.log_prob(action), policy.entropy(), critic(seen)
        obs = envs.step(action.numpy())[0]
        if step >= 100:  # by now VectorEnv has timed the loop
            yield COUNT


def _blind(envs: Any, space: Any, count: int) -> Iterator[int]:
    policy = _random(space, count)
    envs.reset()
    while True:
        envs.step(policy(None))
        yield count


def baselines(make: Make, kind: str) -> Iterator[int]:
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    from shm_ring.sb3 import VecEnv

    env_fns = [make] * COUNT
    parallel = VecEnv if kind == "ours" else SubprocVecEnv
    envs = DummyVecEnv(env_fns) if kind == "dummy" else parallel(env_fns, "fork")
    return _blind(envs, envs.action_space, COUNT)


def puffer(make: Make, **options: int) -> Iterator[int]:
    from pufferlib import emulation, vector

    wrapped = partial(emulation.GymnasiumPufferEnv, env_creator=make)
    envs = vector.make(
        wrapped, backend=vector.Multiprocessing, num_envs=COUNT, overwork=True, **options
    )
    return _blind(envs, envs.single_action_space, options["batch_size"])


class Corridor(gym.Env[Any, Any]):
    """A user's own environment, whose step costs next to nothing."""

    observation_space = gym.spaces.Box(-100, 100, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._place, self._steps = int(self.np_random.integers(-3, 4)), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._place += 1 if action else -1
        self._steps += 1
        return self._observe(), -1.0, abs(self._place) == 10, self._steps == 100, {}

    def _observe(self) -> Any:
        return np.array([self._place, self._steps], np.float32)


def _make(workload: str) -> gym.Env[Any, Any]:
    if workload == "own":
        return Corridor()
    if workload == "acrobot":
        return gym.wrappers.NormalizeObservation(gym.make("Acrobot-v1"))
    return workloads.make_env(workload) if workload == "atari" else gym.make("CartPole-v1")


def _rate(loop: Iterator[int], seconds: float) -> tuple[int, float]:
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += next(loop)
    return steps, elapsed


def main() -> None:
    name, workload, options = json.loads(sys.argv[1])
    answers = os.dup(1)
    os.dup2(2, 1)  # what a library prints is no answer
    os.register_at_fork(after_in_child=lambda: os.dup2(2, answers))
    loop = globals()[name](partial(_make, workload), **options)
    next(loop)
    memory = machine.memory_mb(machine.family(os.getpid()))
    for seconds in map(float, sys.stdin):
        _rate(loop, seconds / 4)  # for caches and the scheduler to settle
        steps, elapsed = _rate(loop, seconds)
        os.write(
            answers, f"{json.dumps({'value': steps / elapsed, 'memory_mb': memory})}\n".encode()
        )


if __name__ == "__main__":
    main()
