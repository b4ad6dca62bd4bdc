"""The vector cases: 16 environments under one loop, by each library that can step them."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from functools import partial
from typing import NamedTuple

from .isolate import kill_group
from .results import Result, Sample, Settings, Skipped, missing

COUNT = 16
_PATIENCE = 300


class Case(NamedTuple):
    title: str
    workload: str
    unit: str = "steps/s"


CASES = {
    "vector-cartpole": Case("16 CartPole, random actions", "cartpole"),
    "vector-own": Case("16 of a user's own cheap class, a process each", "own"),
    "vector-sb3": Case("16 CartPole, beside Stable-Baselines3's", "cartpole"),
    "vector-pong": Case("16 Pong, random actions", "atari"),
    "vector-overlap": Case("16 Pong with the Nature CNN", "atari"),
    "vector-ppo": Case("16 Acrobot under PPO's rollout, with torch's default threads", "acrobot"),
    "vector-memory": Case("16 CartPole, spawned", "cartpole", "MB"),
}
EXTRA = ("vector-own", "vector-sb3", "vector-pong", "vector-overlap", "vector-ppo", "vector-memory")


class Contender(NamedTuple):
    name: str
    loop: str  # a function in vector_loops.py
    options: dict[str, int | str] = {}  # noqa: RUF012
    needs: tuple[str, ...] = ()


def _contenders(name: str, settings: Settings) -> list[Contender]:
    cores = len(os.sched_getaffinity(0))
    if name == "vector-memory":
        return [
            Contender("shm_ring", "ours", {"context": "spawn"}),
            Contender("AsyncVectorEnv", "gymnasium_async", {"context": "spawn"}),
        ]
    if name == "vector-own":
        return [Contender("shm_ring", "ours"), Contender("AsyncVectorEnv", "gymnasium_async")]
    if name == "vector-ppo":
        return [
            Contender("shm_ring", "rollout", {"kind": "ours"}, ("torch",)),
            Contender("SyncVectorEnv", "rollout", {"kind": "sync"}, ("torch",)),
        ]
    if name == "vector-sb3":
        kinds = {"shm_ring.sb3": "ours", "DummyVecEnv": "dummy", "SubprocVecEnv": "subproc"}
        needs = ("stable_baselines3",)
        return [
            Contender("shm_ring", "ours"),
            *(
                Contender(label, "baselines", {"kind": kind}, needs)
                for label, kind in kinds.items()
            ),
        ]
    if name == "vector-overlap":
        threads = {1: "1 thread", cores: f"{cores} threads"} if cores > 1 else {1: "1 thread"}
        contenders = [Contender("shm_ring, send and recv", "overlapped", {"threads": 1})]
        for label, loop in ("shm_ring, step", "ours"), ("SyncVectorEnv", "gymnasium_sync"):
            contenders += [
                Contender(f"{label}, {text}", loop, {"threads": count})
                for count, text in threads.items()
            ]
        return [
            one._replace(options={**one.options, "device": settings.device}, needs=("torch",))
            for one in contenders
        ]
    # PufferLib's workers and its caller all spin, and its workers must divide the environments.
    most = max(count for count in (2, 4, 8, 16) if count <= max(cores, 2))
    puffers = [(most // 2, COUNT), (most, COUNT), (most, COUNT // 2), (min(2 * most, COUNT), 8)]
    puffers.append((min(2 * most, COUNT), 4))
    return [
        Contender("shm_ring", "ours"),
        Contender("SyncVectorEnv", "gymnasium_sync"),
        Contender("AsyncVectorEnv", "gymnasium_async"),
        *(
            Contender(
                f"PufferLib, workers={workers}, batch={batch}",
                "puffer",
                {"num_workers": workers, "batch_size": batch},
                ("pufferlib",),
            )
            for workers, batch in dict.fromkeys(puffers)
        ),
    ]


def steps(name: str, settings: Settings) -> int:
    return 1 if CASES[name].unit == "MB" else settings.repeats


def run(name: str, settings: Settings) -> list[Result]:
    case = CASES[name]
    needs = ("gymnasium", "ale_py") if case.workload == "atari" else ("gymnasium",)
    with contextlib.ExitStack() as stack:
        loops = [
            (
                Result(name, case.title, case.unit, one.name, skipped=missing(needs + one.needs)),
                _Loop(case, one, stack),
            )
            for one in _contenders(name, settings)
        ]
        for _ in range(steps(name, settings)):
            settings.step(case.title)
            for result, loop in loops:
                result.record(partial(loop.sample, settings.seconds / 2))
    return [result for result, _ in loops]


class _Loop:
    """A contender in a fresh interpreter. It is stopped between samples, as some never sleep."""

    def __init__(self, case: Case, contender: Contender, stack: contextlib.ExitStack) -> None:
        self._case, self._contender, self._stack = case, contender, stack
        self._process: subprocess.Popen[str] | None = None

    def _start(self) -> subprocess.Popen[str]:
        self._log = self._stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        job = json.dumps([self._contender.loop, self._case.workload, self._contender.options])
        process = subprocess.Popen(
            [sys.executable, "-m", "shm_ring.bench.vector_loops", job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            process_group=0,
        )
        self._stack.enter_context(process)
        self._stack.callback(kill_group, process.pid)
        return process

    def sample(self, seconds: float) -> Sample:
        process = self._process = self._process or self._start()
        assert process.stdin and process.stdout
        kill_group(process.pid, signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # its log says why
            os.write(process.stdin.fileno(), f"{seconds}\n".encode())
        answered = select.select([process.stdout], [], [], _PATIENCE)[0]
        kill_group(process.pid, signal.SIGSTOP)
        if not answered:
            raise Skipped(f"hung: no result in {_PATIENCE} s")
        if not (line := process.stdout.readline()):
            self._log.seek(0)
            raise Skipped(f"failed: {['it crashed', *self._log.read().splitlines()][-1][:200]}")
        sample: Sample = json.loads(line)
        return {"value": sample["memory_mb"]} if self._case.unit == "MB" else sample
