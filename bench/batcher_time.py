"""The batcher's own time for a batch of 16, with a model that does nothing."""

import time
import timeit
from functools import partial
from typing import Any

import numpy as np

import shm_ring

from .isolate import isolated
from .results import Result, Sample, Settings, missing

CASES = {"batcher-time": "the batcher's own time per batch of 16"}
EXTRA = tuple(CASES)


def steps(name: str, settings: Settings) -> int:
    return settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    new = partial(Result, name, CASES[name], "µs")
    backends = {b: new(f"shm_ring, {b}", skipped=missing([b])) for b in ("torch", "numpy")}
    for _ in range(settings.repeats):
        settings.step(CASES[name])
        for backend, result in backends.items():
            result.record(partial(isolated, partial(_trial, backend, settings.seconds), 120))
    limits = [{"value": sample["limit"]} for sample in backends["numpy"].samples]
    return [*backends.values(), new("limit: its C, and one Python call", samples=limits)]


def _same(batch: Any) -> Any:
    return batch


def _trial(backend: Any, seconds: float) -> Sample:
    row = np.zeros(4, np.float32)
    with shm_ring.serve(
        _same, example=row, backend=backend, device="cpu", max_batch=16, max_wait=1
    ) as server:
        clients = [server.client() for _ in range(16)]
        _drive(clients, row, seconds / 4)
        before = server.stats()
        _drive(clients, row, seconds)
        after = server.stats()
    copies, rest = (_mean_between(before, after, key) for key in ("copy_time", "forward_time"))
    call = timeit.timeit(partial(_same, row), number=100_000) / 100_000
    return {"value": 1e6 * (copies + rest), "limit": 1e6 * (copies + call)}


def _drive(clients: list[shm_ring.Client], row: Any, seconds: float) -> None:
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        for pending in [client.submit(row) for client in clients]:
            pending.result()


def _mean_between(before: Any, after: Any, key: str) -> float:
    spent: float = after[key] * after["batches"] - before[key] * before["batches"]
    return spent / int(after["batches"] - before["batches"])
