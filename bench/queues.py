"""The queue cases: Python objects through `put` and `get`, beside the other queues."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from shm_ring import Queue, Ring

from .isolate import FORK, isolated
from .payloads import WrongPayload
from .results import Result, Sample, Settings, missing
from .transport import _hear_all

_FRAME = (1080, 1920, 3)


class Case(NamedTuple):
    title: str
    content: str = "tuple"
    unit: str = "objects/s"
    sides: int = 1  # putters, and as many getters
    maxsize: int = 0
    first: int = 0  # if not 0, only so many items go through a new queue, with no warm-up


class Step(NamedTuple):
    number: int
    name: str
    reward: float


@dataclasses.dataclass
class Transition:
    number: int
    name: str
    reward: float


_INSTANCES = {"named tuple": Step(1, "step", 0.5), "dataclass": Transition(1, "step", 0.5)}


CASES = {
    "queue-tuple": Case("a small tuple, one to one"),
    "queue-4x4": Case("a small tuple, four putters and four getters", sides=4),
    "queue-array": Case("a tuple with a small array", "array"),
    "queue-tensor": Case("a tuple with a small tensor", "tensor"),
    "queue-frame": Case("a 1080p frame, maxsize=8", "frame", maxsize=8),
    "queue-first-frames": Case(
        "the first 150 such frames, with a warm allocator", "frame", maxsize=8, first=150
    ),
    "queue-named-tuple": Case("a named tuple, put and got by one process", "named tuple", "µs"),
    "queue-dataclass": Case("a dataclass, put and got by one process", "dataclass", "µs"),
    "queue-backlog": Case("a small tuple put into a backlog, and later taken", unit="µs"),
    "queue-make": Case("making and dropping a queue", unit="µs"),
    "queue-idle": Case("a getter with nothing to do", unit="% of a core"),
}
EXTRA = tuple(CASES)[1:]


def _content(kind: str) -> Any:
    if kind == "tensor":
        import torch

        return torch.ones(16)
    if kind == "tuple":
        return "step"
    return np.ones(_FRAME, np.uint8) if kind == "frame" else np.ones(16, np.float32)


def _room(case: Case) -> int:
    """For the queues whose size is in bytes."""
    return case.maxsize * (math.prod(_FRAME) + 4096) or 16 << 20


class _Ring:
    def __init__(self, case: Case) -> None:
        self.ring = Ring(object, capacity=_room(case) if case.maxsize else None)
        self.put, self.get = self.ring.producer().put, self.ring.consumer().get


def _torch_queue(case: Case) -> Any:
    import torch.multiprocessing

    return torch.multiprocessing.get_context("fork").Queue(case.maxsize)


def _faster_fifo(case: Case) -> Any:
    import faster_fifo

    return faster_fifo.Queue(_room(case))


def _dejaq(case: Case) -> Any:
    from dejaq import DejaQueue

    return DejaQueue(_room(case))


# Each with what it needs, and how it is made.
_CONTENDERS: dict[str, tuple[list[str], Callable[[Case], Any]]] = {
    "shm_ring.Queue": ([], lambda case: Queue(case.maxsize)),
    "shm_ring Ring(object)": ([], _Ring),
    "multiprocessing.Queue": ([], lambda case: FORK.Queue(case.maxsize)),
    "torch.multiprocessing": (["torch"], _torch_queue),
    "faster-fifo": (["faster_fifo"], _faster_fifo),
    "dejaq": (["dejaq"], _dejaq),
}


def steps(name: str, settings: Settings) -> int:
    return (
        -(-settings.repeats // 3) if name in ("queue-backlog", "queue-idle") else settings.repeats
    )


def run(name: str, settings: Settings) -> list[Result]:
    case = CASES[name]
    new = partial(Result, name, case.title, case.unit)
    contenders: list[tuple[Result, Callable[[], Sample]]] = []
    if name == "queue-backlog":
        for millions in 1, 10:
            trial = partial(isolated, partial(_backlog, millions * 10**6), 120)
            contenders.append((new(f"shm_ring.Queue, {millions} M items"), trial))
    for contender, (needs, make) in () if contenders else _CONTENDERS.items():
        # torch's queue is the standard one, with torch's reducers.
        if (make is _Ring and case.sides > 1) or (needs == ["torch"] and case.content != "tensor"):
            continue
        lacks = missing([*needs, *["torch"] * (case.content == "tensor" and not needs)])
        measure: Callable[[], Sample] = _Stream(make, case, settings.seconds / 4)
        if case.first:
            measure = partial(isolated, partial(_first_items, make, case), 60)
        elif case.unit != "objects/s":
            test = {"queue-idle": _idle, "queue-make": _making}.get(name, _there_and_back)
            measure = partial(isolated, partial(test, make, case, settings.seconds), 30)
        contenders.append((new(contender, skipped=lacks), measure))
    for _ in range(steps(name, settings)):
        settings.step(case.title)
        for result, measure in contenders:
            result.record(measure)
    return [result for result, _ in contenders]


class _Stream:
    """A putter can run far ahead, so a trial has a count. Each sets that of the next."""

    def __init__(self, make: Callable[[Case], Any], case: Case, seconds: float) -> None:
        self._trial, self._seconds = partial(_stream, make, case), seconds
        self._least = 24 if case.content == "frame" else 200
        self._rate = 0.0

    def __call__(self) -> Sample:
        for _ in range(1 if self._rate else 3):
            count = max(round(self._rate * self._seconds), self._least)
            sample = isolated(partial(self._trial, count), 60)
            self._rate = sample["value"]
        return sample


def _put(queue: Any, content: Any, numbers: range) -> int:
    put = queue.put
    if hasattr(content, "clone"):  # a tensor that went by descriptor once would stay shared
        for number in numbers:
            put((number, content.clone(), 0.5))
    else:
        for number in numbers:
            put((number, content, 0.5))
    return sum(numbers)


def _get(queue: Any, content: Any, numbers: range) -> int:
    get, total = queue.get, 0
    for _ in numbers:
        item = get()
        total -= item[0]
    if not np.array_equal(item[1][-1], content[-1]):
        raise WrongPayload
    return total


def _play(role: Callable[[range], int], rounds: list[range], line: Connection) -> None:
    """A putter stays to the end, as what it sent by descriptor needs it."""
    for numbers in rounds:
        line.recv()
        cpu = time.process_time()
        total = role(numbers)
        line.send((total, time.monotonic(), time.process_time() - cpu))
    line.recv()


def _stream(make: Callable[[Case], Any], case: Case, count: int) -> Sample:
    content, share = _content(case.content), -(-count // case.sides)
    queue, lines = make(case), []
    rounds = [range(share)] if case.first else [range(20), range(share)]
    with contextlib.ExitStack() as stack:
        for role in [_get, _put] * case.sides:
            line, far_end = FORK.Pipe()
            arguments = partial(role, queue, content), rounds, far_end
            process = FORK.Process(target=_play, args=arguments)
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            lines.append(line)
        for _ in rounds:
            began = time.monotonic()
            for line in lines:
                line.send(None)
            totals, ends, cpus = zip(*_hear_all(lines), strict=True)
    if sum(totals):
        raise WrongPayload
    count = share * case.sides
    return {"value": count / (max(ends) - began), "cpu_us": 1e6 * sum(cpus) / count}


def _first_items(make: Callable[[Case], Any], case: Case) -> Sample:
    """Once malloc has freed a large array, it keeps the memory of smaller ones for reuse."""
    for _ in range(3):
        np.ones((4, *_FRAME), np.uint8)
    return _stream(make, case, case.first)


def _there_and_back(make: Callable[[Case], Any], case: Case, seconds: float) -> Sample:
    queue, item = make(case), _INSTANCES[case.content]
    put, get = queue.put, queue.get
    began, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < seconds / 4 or not count:
        for _ in range(100):
            put(item)
            received = get()
        count += 100
    if received != item:
        raise WrongPayload
    return {"value": 1e6 * elapsed / count}


def _shared_mb() -> float:
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("Shmem:")) / 1e3


def _backlog(count: int) -> Sample:
    """Its memory is what the machine has not got back once the queue has drained."""
    queue: Any = Queue()
    before, began = _shared_mb(), time.monotonic()
    if _put(queue, "step", range(count)) + _get(queue, "step", range(count)):
        raise WrongPayload
    cost = 1e6 * (time.monotonic() - began) / count
    return {"value": cost, "memory_mb": max(_shared_mb() - before, 0)}


def _making(make: Callable[[Case], Any], case: Case, seconds: float) -> Sample:
    make(case)
    began, count = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < seconds / 4 or not count:
        make(case)
        count += 1
    return {"value": 1e6 * elapsed / count}


def _idle(make: Callable[[Case], Any], case: Case, seconds: float) -> Sample:
    def put_late() -> None:
        queue.put(0)
        time.sleep(seconds)
        queue.put(1)

    queue = make(case)
    putter = FORK.Process(target=put_late)
    putter.start()
    queue.get()
    began, cpu = time.monotonic(), time.process_time()
    queue.get()
    share = (time.process_time() - cpu) / (time.monotonic() - began)
    putter.join()
    return {"value": 100 * share}
