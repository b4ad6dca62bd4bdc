"""More requests than a server can answer. They come at random times, whatever became of the last.

The model sleeps for its batch's time, as one on a GPU waits. So its capacity is steady, and does
not depend on the CPU time that the callers take.
"""

import asyncio
import os
import random
import time
from functools import partial
from typing import Any

import numpy as np

import shm_ring

from . import machine
from .isolate import isolated
from .payloads import WrongPayload
from .results import Result, Sample, Settings

CASES = {"overload": ("calls that are answered within their 100 ms", "% of capacity")}
EXTRA = tuple(CASES)

_LOADS = 2, 10  # times the capacity
_TIMEOUT = 0.1
_MAX_BATCH = 32
_BATCH_SECONDS, _REQUEST_SECONDS = 0.005, 0.001
_REQUEST = np.zeros(512, np.int64)  # 4 KB, so that any that are kept show in the memory


def steps(name: str, settings: Settings) -> int:
    return settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    results = [Result(name, *CASES[name], f"shm_ring, at {load} times") for load in _LOADS]
    for _ in range(settings.repeats):
        settings.step(CASES[name][0])
        for result, load in zip(results, _LOADS, strict=True):
            result.record(partial(isolated, partial(_trial, load, settings.seconds), 120))
    return results


def _model(requests: Any) -> Any:
    time.sleep(_BATCH_SECONDS + _REQUEST_SECONDS * len(requests))
    return requests[:, -1]


def _trial(load: int, seconds: float) -> Sample:
    with shm_ring.serve(_model, example=_REQUEST, backend="numpy", max_batch=_MAX_BATCH) as server:
        client = server.client()
        capacity = _capacity(client)
        callers = _Callers(client)
        in_time, sent, growth = asyncio.run(callers.measure(load * capacity, seconds))
    return {"value": 100 * in_time / capacity, "load": sent / capacity, "growth_mb": growth}


def _capacity(client: shm_ring.Client) -> float:
    """Return the requests a second, with full batches always waiting, and no timeouts.

    It goes by the median batch, so that a hiccup cannot make the capacity seem lower.
    """
    pendings = [client.submit(_REQUEST) for _ in range(12 * _MAX_BATCH)]
    times = []
    for pending in pendings[::_MAX_BATCH]:
        pending.result()
        times.append(time.monotonic())
    pendings[-1].result()
    return _MAX_BATCH / float(np.median(np.diff(times)))


class _Callers:
    """Each call is an asyncio task, as in a web worker."""

    def __init__(self, client: shm_ring.Client) -> None:
        self._client = client
        self._sent = 0
        self._in_time = 0

    async def measure(self, rate: float, seconds: float) -> tuple[float, float, float]:
        """Return the calls a second that were in time, those that were sent, and the MB gained."""
        pids = machine.family(os.getpid())
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._send(rate, tasks))
                await asyncio.sleep(5 * _TIMEOUT)  # in which the queues fill
                memory = machine.resident_mb(pids)
                began, in_time, sent = time.monotonic(), self._in_time, self._sent
                await asyncio.sleep(max(seconds, 5 * _TIMEOUT))
                took = time.monotonic() - began
                in_time, sent = self._in_time - in_time, self._sent - sent
                growth = machine.resident_mb(pids) - memory
                sending.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return in_time / took, sent / took, growth

    async def _send(self, rate: float, tasks: asyncio.TaskGroup) -> None:
        """A call's time runs from when it was due, even if this loop is late in making it."""
        due, gaps = time.monotonic(), random.Random(0)
        while True:
            now = time.monotonic()
            while due <= now:
                self._sent += 1
                tasks.create_task(self._call(self._sent, due + _TIMEOUT))
                due += gaps.expovariate(rate)
            await asyncio.sleep(0.001)

    async def _call(self, number: int, deadline: float) -> None:
        timeout = max(deadline - time.monotonic(), 0)
        try:
            reply = await self._client.acall(_REQUEST + number, timeout=timeout)
        except shm_ring.Timeout:
            return
        if reply != number:
            raise WrongPayload
        if time.monotonic() <= deadline:
            self._in_time += 1
