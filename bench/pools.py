"""The pool cases: tasks beside the other pools. Those that need torch are in pool_actors.py."""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import shm_ring
from shm_ring._process.linux import usable_cores

from .isolate import FORK, isolated
from .payloads import WrongPayload
from .results import Result, Sample, Settings, missing

_LARGE = 8 << 20
_WARM_UP = 16


def _tiny(number: int) -> int:
    return number


def _take_large(array: Any) -> int:
    return int(array[-1])


def _give_large(number: int) -> Any:
    return np.ones(_LARGE, np.uint8)


class Case(NamedTuple):
    title: str
    task: Callable[[Any], Any]
    style: str  # "imap", "submit" or "map"; or "all", which is each pool's best way to stream


CASES = {
    "pool-imap": Case("tiny tasks, one at a time, by imap_unordered", _tiny, "imap"),
    "pool-submit": Case("tiny tasks, one at a time, by submit", _tiny, "submit"),
    "pool-map": Case("tiny tasks, by map with its default chunks", _tiny, "map"),
    "pool-arguments": Case("8 MB arguments", _take_large, "all"),
    "pool-results": Case("8 MB results", _give_large, "all"),
    "pool-million": Case("the cost of each tiny task, in a short and a long run", _tiny, "scale"),
}
EXTRA = tuple(CASES)[1:]

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
Opener = Callable[[], contextlib.AbstractContextManager[Mapper]]


@contextlib.contextmanager
def _pool(context: Any, method: str) -> Iterator[Mapper]:
    with context.Pool(usable_cores()) as pool:
        yield getattr(pool, method)


def _submit_all(submit: Any, task: Any, items: Iterable[Any]) -> Iterator[Any]:
    """Each future is dropped once it has been read, as large results would fill the memory."""
    futures = [submit(task, item) for item in items]
    futures.reverse()
    while futures:
        yield futures.pop().result()


@contextlib.contextmanager
def _executor(module: Any) -> Iterator[Mapper]:
    with module.ProcessPoolExecutor(usable_cores(), FORK) as executor:
        yield partial(_submit_all, executor.submit)


@contextlib.contextmanager
def _loky() -> Iterator[Mapper]:
    import loky

    with loky.ProcessPoolExecutor(usable_cores()) as executor:
        yield partial(_submit_all, executor.submit)


@contextlib.contextmanager
def _pebble() -> Iterator[Mapper]:
    import pebble

    with pebble.ProcessPool(usable_cores(), context=FORK) as pool:
        yield partial(_submit_all, lambda task, item: pool.schedule(task, [item]))


@contextlib.contextmanager
def _joblib(batch_size: int | str) -> Iterator[Mapper]:
    import joblib

    options = {"batch_size": batch_size, "return_as": "generator_unordered"}
    with joblib.Parallel(max(usable_cores(), 2), **options) as parallel:
        yield lambda task, items: parallel(map(joblib.delayed(task), items))


def _contenders(style: str) -> dict[str, tuple[list[str], Opener]]:
    """Return each with what it needs, and how it is opened."""
    method = "map" if style == "map" else "imap_unordered"
    pools: dict[str, tuple[list[str], Opener]] = {
        "shm_ring.Pool": ([], partial(_pool, shm_ring.get_context("fork"), method)),
        "multiprocessing.Pool": ([], partial(_pool, FORK, method)),
        "joblib": (["joblib"], partial(_joblib, "auto" if style == "map" else 1)),
    }
    executors: dict[str, tuple[list[str], Opener]] = {
        "shm_ring.ProcessPoolExecutor": ([], partial(_executor, shm_ring)),
        "concurrent.futures": ([], partial(_executor, concurrent.futures)),
        "loky": (["loky"], _loky),
        "pebble": (["pebble"], _pebble),
    }
    return {"submit": executors, "all": pools | executors}.get(style, pools)


def steps(name: str, settings: Settings) -> int:
    return -(-settings.repeats // 3) if name == "pool-million" else settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    case = CASES[name]
    trials: list[tuple[Result, Callable[[], Sample]]] = []
    if case.style == "scale":
        for contender, (_, open_pool) in _contenders("all").items():
            for count in (100_000, 1_000_000) if contender.startswith("shm_ring") else ():
                result = Result(name, case.title, "µs", f"{contender}, {count:,} tasks")
                trials.append((result, partial(_cost, open_pool, count)))
    else:
        for contender, (needs, open_pool) in _contenders(case.style).items():
            result = Result(name, case.title, "tasks/s", contender, skipped=missing(needs))
            trials.append((result, partial(_rate, open_pool, case.task, settings.seconds)))
    for _ in range(steps(name, settings)):
        settings.step(case.title)
        for result, trial in trials:
            result.record(partial(isolated, trial, 120))
    return [result for result, _ in trials]


def _time_tasks(map_all: Mapper, task: Callable[[Any], Any], count: int) -> float:
    items: Iterable[Any] = range(count)
    if task is _take_large:
        # Each is a new object, or joblib would write one file for them all.
        large = np.ones(_LARGE, np.uint8)
        items = (large[:] for _ in range(count))
    began = time.monotonic()
    results = map_all(task, items)
    total = sum(map(_take_large, results) if task is _give_large else results)
    seconds = time.monotonic() - began
    if total != (sum(range(count)) if task is _tiny else count):
        raise WrongPayload
    return seconds


def _rate(open_pool: Opener, task: Callable[[Any], Any], seconds: float) -> Sample:
    """The runs grow until one is long enough. Those before it warm the pool up."""
    with open_pool() as map_all:
        count = _WARM_UP
        _time_tasks(map_all, task, usable_cores() * 2)
        while (taken := _time_tasks(map_all, task, count)) < seconds / 2:
            count = round(count * min(seconds / taken, 10))
    return {"value": count / taken}


def _cost(open_pool: Opener, count: int) -> Sample:
    with open_pool() as map_all:
        _time_tasks(map_all, _tiny, 1000)
        return {"value": 1e6 * _time_tasks(map_all, _tiny, count) / count}
