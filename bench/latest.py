"""The cases for `Latest`: a large put beside readers, and a small peek."""

import contextlib
import ctypes
import multiprocessing.shared_memory
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shm_ring import Latest

from .isolate import FORK, isolated
from .payloads import WrongPayload
from .results import Result, Sample, Settings, missing
from .transports.iceoryx2 import Iceoryx2

CASES = {
    "latest-put": "a put of 1 MB, 200 times a second",
    "latest-peek": "a peek of 64 bytes",
}
EXTRA = ("latest-put",)

_PUT_PERIOD = 0.005  # long enough for every reader to copy every value
_WORDS = 8

# Returns a function that copies the value, and one that makes an array of what that returns.
_Peeker = Callable[[contextlib.ExitStack], tuple[Callable[[], Any], Callable[[Any], Any]]]


def steps(name: str, settings: Settings) -> int:
    return settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    trials: dict[str, tuple[list[str], Callable[[float], Sample]]]
    if name == "latest-put":
        trials = {
            "shm_ring, no reader": ([], partial(_put, 0, False)),
            "shm_ring, 8 readers that wait in get": ([], partial(_put, 8, False)),
            "shm_ring, 8 readers that peek as often": ([], partial(_put, 8, True)),
        }
    else:
        trials = {
            "shm_ring": ([], partial(_peek, _ours)),
            "iceoryx2's blackboard": (["iceoryx2"], partial(_peek, _blackboard)),
            "SharedMemory with a Lock": ([], partial(_peek, partial(_locked_memory, True))),
            "the same, but giving bytes": ([], partial(_peek, partial(_locked_memory, False))),
        }
    results = [
        Result(name, CASES[name], "µs", contender, skipped=missing(needs))
        for contender, (needs, _) in trials.items()
    ]
    for _ in range(settings.repeats):
        settings.step(CASES[name])
        for result, (_, trial) in zip(results, trials.values(), strict=True):
            result.record(partial(isolated, partial(trial, settings.seconds), 30))
    return results


def _read(latest: Latest, peeks: bool) -> None:
    value = latest.get()
    while value[0] == value[-1]:
        if peeks:
            time.sleep(_PUT_PERIOD)
            latest.peek(out=value)
        else:
            latest.get(out=value)


def _put(readers: int, peeks: bool, seconds: float) -> Sample:
    """Its value is the median time of one `put`, in which a woken reader may take its core."""
    value, times, cpu_times = np.zeros(1_000_000 // 8, np.int64), [], []
    with Latest(value) as latest, contextlib.ExitStack() as stack:
        processes = [FORK.Process(target=_read, args=(latest, peeks)) for _ in range(readers)]
        for process in processes:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        for number in range(10 + round(seconds / _PUT_PERIOD)):
            time.sleep(_PUT_PERIOD)
            value.fill(number)
            cpu_began, began = time.thread_time(), time.perf_counter()
            latest.put(value)
            times.append(time.perf_counter() - began)
            cpu_times.append(time.thread_time() - cpu_began)
        if not all(process.is_alive() for process in processes):
            raise WrongPayload
    return {
        "value": 1e6 * statistics.median(times[10:]),
        "cpu_us": 1e6 * statistics.median(cpu_times[10:]),
    }


def _peek(peeker: _Peeker, seconds: float) -> Sample:
    with contextlib.ExitStack() as stack:
        peek, to_array = peeker(stack)
        began, count = time.monotonic(), 0
        while (elapsed := time.monotonic() - began) < seconds / 4 or not count:
            for _ in range(1000):
                copy = peek()
            count += 1000
        if to_array(copy).tolist() != list(range(_WORDS)):
            raise WrongPayload
    return {"value": 1e6 * elapsed / count}


def _ours(stack: contextlib.ExitStack) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    latest: Latest = stack.enter_context(Latest(np.zeros(_WORDS, np.int64)))
    latest.put(np.arange(_WORDS))
    return latest.peek, np.asarray


def _locked_memory(
    gives_array: bool, stack: contextlib.ExitStack
) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The quickest way to use it, with bound methods. Bytes are cheaper to make than an array."""
    memory = multiprocessing.shared_memory.SharedMemory(create=True, size=8 * _WORDS)
    stack.callback(memory.unlink)
    assert memory.buf is not None
    words = np.ndarray(_WORDS, np.int64, memory.buf)
    words[:] = np.arange(_WORDS)
    lock = FORK.Lock()
    acquire, release = lock.acquire, lock.release
    make_copy: Callable[[], Any] = words.copy if gives_array else memory.buf.tobytes

    def peek() -> Any:
        acquire()
        copy = make_copy()
        release()
        return copy

    return peek, partial(np.frombuffer, dtype=np.int64)


def _blackboard(stack: contextlib.ExitStack) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    transport = Iceoryx2(8 * _WORDS, 1)
    stack.enter_context(transport.cleanup)
    key, value = ctypes.c_uint64(0), transport.payload.from_buffer_copy(np.arange(_WORDS))
    service = transport.builder().blackboard_creator(ctypes.c_uint64).add(key, value).create()
    reader = service.reader_builder().create()
    entry = reader.entry(key, transport.payload)
    stack.callback(lambda: (transport, service, reader))  # the entry is good while these live
    return entry.get, lambda copy: np.frombuffer(copy.data, np.int64)
