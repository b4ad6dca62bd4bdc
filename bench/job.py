"""A serving job: what it is to run, and the loop that each of its actors runs. No torch here."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import numpy as np

from . import workloads
from .payloads import WrongPayload

Policy = Callable[[Any], Any]

# Each actor's line of the board holds its calls so far, and then their latest latencies.
LATENCIES = 511
_PROBE_EVERY = 4 * LATENCIES


class Job(NamedTuple):
    server: str  # a module in servers/
    workload: str
    actors: int
    rows: int | None = None  # environments in each actor
    device: str = "cpu"
    start_method: str = "spawn"
    options: dict[str, Any] = {}  # noqa: RUF012
    synthetic: bool = False  # in place of the workload's own environments
    board: str = ""  # a file, which the job writes and the benchmark reads
    probes: Any = None

    def open_board(self, mode: Any = "r+") -> np.ndarray[Any, Any]:
        return np.memmap(self.board, np.float64, mode, shape=(self.actors, 1 + LATENCIES))


def act(job: Job, index: int, policy: Policy, envs: Any = None) -> None:
    """Step for ever. Now and then, check the policy on an observation whose action is known."""
    if job.synthetic:
        env: Any = workloads.Synthetic(job.workload, job.rows)
        envs = job.rows and env
    else:
        if envs is None and job.rows:
            envs = workloads.make_envs(job.workload, job.rows)
        env = envs or workloads.make_env(job.workload)
    obs, _ = env.reset(seed=index * 1000)
    board = np.asarray(job.open_board())
    line, clock = board[index].data, time.perf_counter
    board[index, 1] = 1
    while not board[:, 1].all():  # or the first actors would slow the start of the rest
        time.sleep(0.1)
    for calls in itertools.count():
        if calls % _PROBE_EVERY == 0 and job.probes:
            chosen = (index + calls + np.arange(job.rows or 1)) % len(job.probes[0])
            probe, expected = (array[chosen if job.rows else chosen[0]] for array in job.probes)
            if not np.array_equal(policy(probe), expected):
                raise WrongPayload
        began = clock()
        action = policy(obs)
        line[1 + calls % LATENCIES] = clock() - began
        obs, _, terminated, truncated, _ = env.step(action if envs else int(action))
        if not envs and (terminated or truncated):
            obs, _ = env.reset()
        line[0] = calls + 1.0


def run_actors(
    job: Job,
    target: Callable[..., None],
    handles: Iterable[Any],
    meanwhile: Callable[[], None] | None = None,
) -> None:
    """Run `target(job, index, handle)` in a process for each handle, until one of them ends."""
    context: Any = multiprocessing.get_context(job.start_method)
    processes = []
    try:
        for index, handle in enumerate(handles):
            process = context.Process(target=target, args=(job, index, handle), daemon=True)
            process.start()
            processes.append(process)
        if meanwhile:
            meanwhile()
        wait([process.sentinel for process in processes])
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
