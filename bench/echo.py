"""A small object's way to another process and back, for one caller."""

import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import shm_ring

from .isolate import FORK, isolated
from .payloads import CYCLE, WrongPayload
from .results import Result, Sample, Settings

CASES = {"echo": ("one caller, an echo of small objects", "µs")}
EXTRA = tuple(CASES)

_OBJECTS = [{"id": number, "text": "a few words", "score": 0.5} for number in range(CYCLE)]


def steps(name: str, settings: Settings) -> int:
    return settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    trials = {"shm_ring, example=object": _served, "multiprocessing.Pipe": _piped}
    results = [Result(name, *CASES[name], contender) for contender in trials]
    for _ in range(settings.repeats):
        settings.step(CASES[name][0])
        for result, trial in zip(results, trials.values(), strict=True):
            result.record(partial(isolated, partial(trial, settings.seconds), 120))
    return results


def _served(seconds: float) -> Sample:
    with shm_ring.serve(lambda requests: requests, example=object, backend="numpy") as server:
        return _time_calls(server.client(), seconds)


def _piped(seconds: float) -> Sample:
    near, far = FORK.Pipe()
    FORK.Process(target=_send_back, args=(far,), daemon=True).start()

    def call(request: Any) -> Any:
        near.send(request)
        return near.recv()

    return _time_calls(call, seconds)


def _send_back(connection: Connection) -> None:
    while True:
        connection.send(connection.recv())


def _time_calls(call: Callable[[Any], Any], seconds: float) -> Sample:
    for length in seconds / 4, seconds:  # the first only warms up
        began, calls = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < length:
            if list(map(call, _OBJECTS)) != _OBJECTS:
                raise WrongPayload
            calls += len(_OBJECTS)
    return {"value": took / calls * 1e6}
