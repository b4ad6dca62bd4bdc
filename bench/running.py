"""A serving job from outside. It starts once, and is stopped with SIGSTOP between its samples."""

import contextlib
import tempfile
import time
from pathlib import Path

import numpy as np

from . import machine
from .job import LATENCIES, Job
from .program import START_PATIENCE, Program
from .results import Sample, Skipped


class Running:
    def __init__(self, job: Job, stack: contextlib.ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shm_ring-bench-")))
        self._job = job._replace(board=str(folder / "board"))
        self._board = self._job.open_board("w+")
        gpu_before = _gpu_memory_mb(job.device)
        self._program = Program("servers", self._job, stack)
        with self._program.resumed():
            self._await_calls(2, START_PATIENCE)
        self._pids = machine.family(self._program.pid)
        self._memory = {"memory_mb": machine.memory_mb(self._pids)}
        if gpu_before is not None and (gpu_after := _gpu_memory_mb(job.device)) is not None:
            self._memory["gpu_memory_mb"] = gpu_after - gpu_before

    def _await_calls(self, calls: int, patience: float) -> None:
        goal, deadline = self._board[:, 0] + calls, time.monotonic() + patience
        while (self._board[:, 0] < goal).any():
            self._program.check()
            if time.monotonic() > deadline:
                raise Skipped(f"hung: an actor made no progress in {patience:.0f} s")
            time.sleep(0.05)

    def sample(self, seconds: float) -> Sample:
        with self._program.resumed():
            self._await_calls(1, 30)
            time.sleep(seconds / 4)  # for caches, the scheduler and self-tuning to settle
            cpu = machine.cpu_seconds(self._pids)
            began, before = time.monotonic(), self._board[:, 0].copy()
            time.sleep(seconds)
            elapsed, board = time.monotonic() - began, np.array(self._board)
            cpu = machine.cpu_seconds(self._pids) - cpu
        self._program.check()
        calls = board[:, 0] - before
        if not calls.any():
            raise Skipped("hung: no step in a whole sample")
        steps = float(calls.sum()) * (self._job.rows or 1)
        latencies = [
            line[1 + np.arange(int(line[0] - min(made, LATENCIES)), int(line[0])) % LATENCIES]
            for line, made in zip(board, calls, strict=True)
        ]
        p50, p99 = np.percentile(np.concatenate(latencies), [50, 99]) * 1e6
        return {
            "value": steps / elapsed,
            "p50_us": float(p50),
            "p99_us": float(p99),
            "cpu_us": cpu / steps * 1e6,
            "least_share": float(calls.min() / calls.mean()),
            **self._memory,
        }


def _gpu_memory_mb(device: str) -> float | None:
    used = [
        int(line) for line in machine.gpu_query(device, "memory.used") if line.strip().isdigit()
    ]
    return sum(used) * 2**20 / 1e6 if used else None
