"""The cases for calls: one at a time, from tasks and threads, of ragged text, and idle."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from shm_ring import Channel

from .isolate import FORK, isolated
from .payloads import WrongPayload
from .results import Result, Sample, Settings, Skipped, missing
from .serving import Entry

CASES = {
    "call": ("one caller, a batcher that echoes", "µs"),
    "tasks": ("256 actors: CartPole, 64-wide MLP", "steps/s"),
    "threads": ("64 threads: CartPole, 64-wide MLP", "steps/s"),
    "text": ("32 callers: all-MiniLM-L6-v2 on one core", "sentences/s"),
    "text-all-cores": ("32 callers: all-MiniLM-L6-v2 on all cores", "sentences/s"),
    "scan": ("a batcher's scan, with one active client", "µs"),
    "blocked": ("1,000 clients that wait", "% of a core"),
}
EXTRA = tuple(name for name in CASES if name != "call")

_JOBS = {
    "tasks": [
        Entry("shm_ring, as tasks", "ours_tasks", 256),
        Entry("shm_ring, as processes", "ours", 256),
        Entry("SyncVectorEnv", "vector_env", 1, 256, {"kind": "SyncVectorEnv", "threads": 1}),
    ],
    "threads": [
        Entry("shm_ring, one client", "threads", 64, options={"clients": 1}),
        Entry("shm_ring, a client each", "threads", 64, options={"clients": 64}),
        Entry("each calls the model", "threads", 64, options={"clients": 0}),
    ],
}
_TEXT = "shm_ring, Ragged", "shm_ring, padded to max", "batched", "unbatched"
_OBS = np.arange(4, dtype=np.float32)


def steps(name: str, settings: Settings) -> int:
    return 1 if name.startswith("text") else settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    new = partial(Result, name, *CASES[name])
    if name.startswith("text"):
        settings.step(CASES[name][0])
        cores = 1 if name == "text" else len(os.sched_getaffinity(0))
        return _run_text([new(contender) for contender in _TEXT], cores, settings.repeats)
    with contextlib.ExitStack() as stack:
        contenders = list(_contenders(name, settings, stack))
        results = [new(contender) for contender, _ in contenders]
        for _ in range(settings.repeats):
            settings.step(CASES[name][0])
            for result, (_, measure) in zip(results, contenders, strict=True):
                result.record(measure)
    return results


def _contenders(
    name: str, settings: Settings, stack: contextlib.ExitStack
) -> Iterator[tuple[str, Callable[[], Sample]]]:
    seconds = settings.seconds / 2
    trials: dict[str, dict[str, Callable[[], Sample]]] = {
        "call": {
            f"shm_ring, {how}": partial(_call, how, seconds) for how in ("call", "submit", "acall")
        },
        "scan": {
            "shm_ring, after 1,024 seats": partial(_scan, 1024, seconds),
            "shm_ring, fresh": partial(_scan, 1, seconds),
        },
        "blocked": {"shm_ring": partial(_blocked, 1000, max(4 * seconds, 1.2))},
    }
    for contender, trial in trials.get(name, {}).items():
        yield contender, partial(isolated, trial, patience=120)
    for entry in _JOBS.get(name, ()):
        yield entry.name, _job(entry, settings, stack)


def _job(entry: Entry, settings: Settings, stack: contextlib.ExitStack) -> Callable[[], Sample]:
    started: list[Any] = []

    def sample() -> Sample:
        if reason := missing(["torch", "gymnasium"]):
            raise Skipped(reason)
        from .job import Job
        from .running import Running

        if not started:
            method = "fork" if settings.device == "cpu" else "spawn"
            job = Job(
                entry.server,
                "small",
                entry.actors,
                entry.rows,
                settings.device,
                method,
                entry.options,
            )
            started.append(Running(job, stack))
        measured: Sample = started[0].sample(settings.seconds)
        return measured

    return sample


def _run_text(results: list[Result], cores: int, repeats: int) -> list[Result]:
    def trial() -> Sample:
        from .sentences import measure

        return measure(cores, repeats)

    try:
        if reason := missing(["torch", "transformers"]):
            raise Skipped(reason)
        rates = isolated(trial, patience=300 + 60 * repeats)
    except Skipped as error:
        rates, reason = {}, str(error)
    for result in results:
        keys = (f"{repeat} {result.contender}" for repeat in range(repeats))
        result.samples = [{"value": rates[key]} for key in keys if key in rates]
        result.skipped = None if result.samples else reason or missing([result.contender])
    return results


def _echo(channel: Channel) -> None:
    for batch in channel.batcher():
        batch.reply(batch.inputs)


def _call(how: str, seconds: float) -> Sample:
    import asyncio

    async def time_calls() -> float:
        began, calls = time.perf_counter(), 0
        while (took := time.perf_counter() - began) < seconds:
            if how == "acall":
                replies = [await client.acall(_OBS) for _ in range(100)]
            elif how == "submit":
                replies = [client.submit(_OBS).result() for _ in range(100)]
            else:
                replies = [client(_OBS) for _ in range(100)]
            if replies[-1][3] != 3:
                raise WrongPayload
            calls += len(replies)
        return took / calls

    with Channel(_OBS, _OBS) as channel, channel.client() as client:
        FORK.Process(target=_echo, args=(channel,), daemon=True).start()
        client(_OBS)
        return {"value": asyncio.run(time_calls()) * 1e6}


def _scan(seats: int, seconds: float) -> Sample:
    """A process has one seat, so the quiet ones are those of children that asked once."""

    def answer(requests: int) -> None:
        while requests:
            batch = next(batcher)
            batch.reply(batch.inputs)
            requests -= len(batch)

    with Channel(0, 0, clients=1024) as channel, channel.batcher(max_wait=0) as batcher:
        pids = []
        for _ in range(seats - 1):
            if not (pid := os.fork()):
                try:
                    channel.client()(0)
                finally:
                    os._exit(0)
            pids.append(pid)
        with channel.client() as client:
            while channel.stats()["clients_attached"] < seats:
                time.sleep(0.1)
            answer(len(pids))
            for pid in pids:
                os.waitpid(pid, 0)
            time.sleep(0.05)
            began, scans = time.perf_counter(), 0
            while (took := time.perf_counter() - began) < seconds:
                client.submit(0)
                answer(1)
                for _ in range(1000):
                    batcher._gather(0, 0)
                scans += 1000
    return {"value": took / scans * 1e6}


def _cpu_seconds(pids: list[int]) -> float:
    """From each process's CPU clock. /proc counts in ticks, and each uses less than one."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def _blocked(count: int, seconds: float) -> Sample:
    """They have waited for over a second, as at a server that starts up or is stopped."""
    with Channel(0, 0, clients=count) as channel, channel.batcher():
        pids = []
        for _ in range(count):
            if not (pid := os.fork()):
                try:
                    channel.client()(0)
                finally:
                    os._exit(0)
            pids.append(pid)
        while channel.stats()["clients_attached"] < count:
            time.sleep(0.1)
        time.sleep(1.5)
        before, began = _cpu_seconds(pids), time.monotonic()
        time.sleep(seconds)
        cpu, took = _cpu_seconds(pids) - before, time.monotonic() - began
    for pid in pids:
        os.waitpid(pid, 0)
    return {"value": 100 * cpu / took}
