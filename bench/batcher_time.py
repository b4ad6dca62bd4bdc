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
        clients, until = [server.client() for _ in range(16)], time.monotonic() + seconds
        while time.monotonic() < until:
            for pending in [client.submit(row) for client in clients]:
                pending.result()
        stats = server.stats()
    call = timeit.timeit(partial(_same, row), number=100_000) / 100_000
    copies = stats["copy_time"]
    return {"value": 1e6 * (copies + stats["forward_time"]), "limit": 1e6 * (copies + call)}
