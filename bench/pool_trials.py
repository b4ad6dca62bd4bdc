"""The programs that pool_actors.py times. The actors in them know nothing of this package."""

import contextlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import shm_ring
from shm_ring._process.linux import usable_cores

from .isolate import FORK
from .policies import Policy, local
from .results import Sample, Settings
from .workloads import example, make_env, make_envs

_ACTORS, _CONCURRENCY = 256, 128
_MOVES, _STATE, _WIDTH = 4, 32, 1024


def _act(policy: Callable[[Any], int], steps: int, seed: int) -> int:
    env = make_env("small")
    obs, _ = env.reset(seed=seed)
    for _ in range(steps):
        obs, _, terminated, truncated, _ = env.step(policy(obs))
        if terminated or truncated:
            obs, _ = env.reset()
    return steps


def _act_by_client(client: Any, steps: int, seed: int) -> int:
    return _act(client, steps, seed)


def _act_by_model(model: Any, steps: int, seed: int) -> int:
    with torch.no_grad():
        return _act(lambda obs: model(torch.from_numpy(obs[None])).item(), steps, seed)


class Evaluator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            *(nn.Linear(_STATE, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH), nn.Tanh()),
            nn.Linear(_WIDTH, _MOVES + 1),
        )

    def forward(self, states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.layers(states)
        return outputs[:, :_MOVES].softmax(-1), outputs[:, _MOVES].tanh()


class _Node:
    def __init__(self, model: Any, state: Any) -> None:
        priors, value = model(torch.from_numpy(state[None]))
        self.state, self.priors, self.value = state, priors.tolist()[0], value.item()
        self.children: dict[int, _Node] = {}
        self.visits, self.totals = [0] * _MOVES, [0.0] * _MOVES

    def search(self, model: Any) -> float:
        """Go down to a new leaf, which is one call of the model, and return its value."""
        urge = math.sqrt(sum(self.visits) + 1)
        scores = [
            (total + prior * urge) / (1 + visits)
            for total, prior, visits in zip(self.totals, self.priors, self.visits, strict=True)
        ]
        move = scores.index(max(scores))
        if move in self.children:
            value = -self.children[move].search(model)
        else:
            state = -self.state
            state[move] += 1
            self.children[move] = _Node(model, state)
            value = -self.children[move].value
        self.visits[move] += 1
        self.totals[move] += value
        return value


def _search(model: Any, calls: int, seed: int) -> int:
    with torch.no_grad():
        root = _Node(model, np.random.default_rng(seed).random(_STATE, np.float32))
        for _ in range(calls - 1):
            root.search(model)
    return calls


def _on_a_pool(way: str, task: Any, make_model: Any, per_second: int, settings: Settings) -> Sample:
    """An actor makes `per_second` calls for each second of a sample."""
    torch.set_num_threads(1)
    model, actors = make_model().eval(), _ACTORS
    with contextlib.ExitStack() as stack:
        pool: Any
        if way == "share_memory":  # its tasks run one by one, so fewer give the same rate
            model, actors = model.share_memory(), max(_ACTORS // 4, 4 * usable_cores())
            pool = FORK.Pool(usable_cores())
        else:
            if way == "serve":
                server = shm_ring.serve(model, example=example("small"), device=settings.device)
                model = stack.enter_context(server).client()
            else:
                device = "auto" if settings.device == "cpu" else settings.device
                model = shm_ring.share(model, device=device)
            pool = shm_ring.get_context("fork").Pool(concurrency=_CONCURRENCY)
        stack.enter_context(pool)
        pool.map(partial(task, model, 10), range(actors))
        calls = max(round(per_second * settings.seconds), 2)
        began = time.monotonic()
        total = sum(pool.map(partial(task, model, calls), range(actors)))
        return {"value": total / (time.monotonic() - began)}


def _in_one_process(settings: Settings) -> Sample:
    policy, envs = local("small", settings.device, 1), make_envs("small", _ACTORS)
    obs, _ = envs.reset(seed=0)
    obs = envs.step(policy(obs))[0]
    began, steps = time.monotonic(), 0
    while (seconds := time.monotonic() - began) < settings.seconds:
        obs = envs.step(policy(obs))[0]
        steps += _ACTORS
    return {"value": steps / seconds}


class _Samples(torch.utils.data.Dataset[Any]):
    def __init__(self, shape: tuple[int, ...]) -> None:
        self._sample = torch.ones(shape)

    def __len__(self) -> int:
        return 1 << 40

    def __getitem__(self, index: int) -> Any:
        return self._sample, index


def _load(shape: tuple[int, ...], is_ours: bool, settings: Settings) -> Sample:
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(
        _Samples(shape),
        batch_size=32,
        num_workers=min(usable_cores(), 4),
        multiprocessing_context=shm_ring.get_context("fork") if is_ours else FORK,
        collate_fn=shm_ring.collate if is_ours else None,
    )
    batches = iter(loader)
    for _ in range(20):
        next(batches)
    began, count = time.monotonic(), 0
    while (seconds := time.monotonic() - began) < 2 * settings.seconds:
        samples, _ = next(batches)
        samples.view(-1)[::1024].sum()  # a batch is of no use until its pages have been touched
        count += len(samples)
    return {"value": count / seconds}


def _loaders(*shape: int) -> dict[str, Callable[[Settings], Sample]]:
    return {
        "shm_ring.collate, on get_context()": partial(_load, shape, True),
        "the default DataLoader": partial(_load, shape, False),
    }


_SMALL = partial(Policy, "small")
TRIALS: dict[str, dict[str, Callable[[Settings], Sample]]] = {
    "pool-actors": {
        "shm_ring.Pool, serve": partial(_on_a_pool, "serve", _act_by_client, _SMALL, 1250),
        "shm_ring.Pool, share": partial(_on_a_pool, "share", _act_by_model, _SMALL, 1250),
        "one process, SyncVectorEnv": _in_one_process,
        "multiprocessing.Pool, share_memory()": partial(
            _on_a_pool, "share_memory", _act_by_model, _SMALL, 1250
        ),
    },
    "pool-search": {
        "shm_ring.Pool, share": partial(_on_a_pool, "share", _search, Evaluator, 400),
        "multiprocessing.Pool, share_memory()": partial(
            _on_a_pool, "share_memory", _search, Evaluator, 400
        ),
    },
    "loader-small": _loaders(16),
    "loader-images": _loaders(3, 224, 224),
}
