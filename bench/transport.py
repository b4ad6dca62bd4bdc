"""The transport cases: messages from Python to Python, between two or more processes."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from . import _limits, machine, roles
from .isolate import FORK, isolated
from .payloads import WrongPayload, is_large
from .results import Result, Sample, Settings, missing
from .transports import ALL, Transport

_FRAME = 84 * 84 * 4
_MEGABYTE = 1 << 20


class Case(NamedTuple):
    title: str
    size: int
    unit: str = "messages/s"
    producers: int = 1
    mode: str = "copy"  # or batch, lend, trip, idle

    def admits(self, kind: type[Transport]) -> bool:
        if self.size > kind.largest:
            return False
        if is_large(self.size) and kind.gives_arrays:
            return False  # shm_ring uses arrays for those anyway
        return {"batch": kind.batches, "lend": kind.lends}.get(self.mode, True)


CASES = {
    "64B": Case("64 B, one call per message", 64),
    "64B-batched": Case("64 B, many per call", 64, mode="batch"),
    "round-trip": Case("64 B, round trip", 64, "µs", mode="trip"),
    "28KB": Case("28 KB, copied", _FRAME, "GB/s"),
    "1MB": Case("1 MB, copied", _MEGABYTE, "GB/s"),
    "1MB-lent": Case("1 MB, lent", _MEGABYTE, "GB/s", mode="lend"),
    "16-producers": Case("64 B, 16 producers", 64, producers=16),
    "idle": Case("a waiter with nothing to do", 64, "% of a core", mode="idle"),
    "1KB": Case("1 KB, copied", 1024, "GB/s"),
    "256KB": Case("256 KB, copied", 256 << 10, "GB/s"),
}
EXTRA = ("1KB", "256KB")  # only for the curve of cost against size


def steps(name: str, settings: Settings) -> int:
    """Return how many rounds the case takes. Waiting is slow to measure, and varies little."""
    return -(-settings.repeats // 3) if CASES[name].mode == "idle" else settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    case = CASES[name]
    seconds = settings.seconds / (1 if case.mode == "idle" else 4)
    on_curve = case.mode == "copy" and case.producers == 1
    new = partial(Result, name, case.title, case.unit, size=case.size if on_curve else None)
    contenders: list[tuple[Result, Callable[[], Sample]]] = [
        (new(kind.name, skipped=missing(kind.needs)), partial(_trial, kind, case, seconds))
        for kind in ALL
        if case.admits(kind)
    ]
    if case.mode == "trip":
        contenders.append((new("limit: a cache line"), partial(_cache_line, seconds / 2)))
    elif is_large(case.size):
        contenders.append((new("limit: memcpy"), partial(_memcpy, case.size, seconds / 2)))
    for _ in range(steps(name, settings)):
        settings.step(case.title)
        for result, trial in contenders:
            result.record(partial(isolated, trial, patience=15 + 10 * seconds))
    return [result for result, _ in contenders]


def _cache_line(seconds: float) -> Sample:
    return {"value": _limits.round_trip(seconds) * 1e6}


def _memcpy(size: int, seconds: float) -> Sample:
    return {"value": size / _limits.copy_time(size, seconds) / 1e9}


def _cast(case: Case, ends: Sequence[Transport]) -> list[Callable[[roles.Start], Sample]]:
    """Return the consumer's role, and then each producer's."""
    if case.mode == "trip":
        return [partial(role, ends[0], ends[1]) for role in (roles.echo, roles.ask)]
    copying = (
        roles.send_small,
        roles.receive_merged if case.producers > 1 else roles.receive_small,
    )
    send, receive = {
        "copy": (roles.send_large, roles.receive_large) if is_large(case.size) else copying,
        "batch": (roles.send_batches, roles.receive_batches),
        "lend": (roles.send_in_place, roles.receive_in_place),
        "idle": (roles.stay_silent, roles.receive_small),
    }[case.mode]
    return [partial(receive, ends[0]), *(partial(send, ends[0], i) for i in range(case.producers))]


def _play(
    role: Callable[[roles.Start], Sample], ends: Sequence[Transport], line: Connection
) -> None:
    """Run a role in a forked process. It keeps its ends open until every role has finished."""
    cpu_at_start = 0.0

    def start() -> float:
        nonlocal cpu_at_start
        line.send(None)
        line.recv()
        for end in ends:
            end.connect()
        line.send(None)
        deadline: float = line.recv()
        cpu_at_start = time.process_time()
        return deadline

    with contextlib.ExitStack() as stack:
        for end in ends:
            end.cleanup = stack
        try:
            counts = role(start)
            line.send({**counts, "end": roles.clock(), "cpu": time.process_time() - cpu_at_start})
        except Exception as error:
            line.send(RuntimeError(f"{type(error).__name__}: {error}"))
        line.recv()


def _hear_all(lines: Sequence[Connection]) -> list[Any]:
    heard: dict[Any, Any] = {}
    while unheard := [line for line in lines if line not in heard]:
        ready = wait(unheard)
        for line in (line for line in unheard if line in ready):
            heard[line] = line.recv()
            if isinstance(heard[line], Exception):
                raise heard[line]
    return [heard[line] for line in lines]


def _trial(kind: type[Transport], case: Case, seconds: float) -> Sample:
    with contextlib.ExitStack() as stack:
        ends = [kind(case.size, case.producers) for _ in range(1 + (case.mode == "trip"))]
        for end in ends:
            stack.push(end.cleanup)
        lines, processes = [], []
        for role in _cast(case, ends):
            line, far_end = FORK.Pipe()
            process = FORK.Process(target=_play, args=(role, ends, far_end))
            process.start()
            far_end.close()
            stack.callback(process.kill)
            lines.append(line)
            processes.append(process)
            if len(lines) == 1:
                wait(lines)  # the consumer comes first, since some peers drop what has no reader
        _hear_all(lines)
        for line in lines:
            line.send(None)
        _hear_all(lines)
        began = roles.clock()
        for line in lines:
            line.send(began + seconds)
        reports = _hear_all(lines)
        memory = machine.memory_mb(machine.family(os.getpid())[1:])
        for line, process in zip(lines, processes, strict=True):
            line.send(None)
            process.join(2)
    return {**_score(case, reports, reports[0]["end"] - began), "memory_mb": memory}


def _score(case: Case, reports: list[Sample], elapsed: float) -> Sample:
    consumer, *producers = reports
    count = consumer["received"]
    if count != sum(producer["sent"] for producer in producers):
        raise WrongPayload
    if case.mode == "idle":
        return {"value": 100 * consumer["cpu"] / elapsed}
    cost = {"cpu_us": 1e6 * sum(report["cpu"] for report in reports) / count}
    if case.mode == "trip":
        p50, p99 = producers[0]["p50_us"], producers[0]["p99_us"]
        return {"value": p50, "p50_us": p50, "p99_us": p99, **cost}
    return {"value": count / elapsed * (case.size / 1e9 if case.unit == "GB/s" else 1), **cost}
