"""shm_ring's `serve`, with the actors as asyncio tasks in one process for each core."""

import asyncio
import itertools
import os
import time
from typing import Any

import numpy as np

import shm_ring

from ..job import LATENCIES, Job, run_actors
from ..payloads import WrongPayload
from ..workloads import example, make_env


async def _act(job: Job, index: int, client: shm_ring.Client, line: Any) -> None:
    env, clock = make_env(job.workload), time.perf_counter
    obs, _ = env.reset(seed=index * 1000)
    for calls in itertools.count():
        if calls % LATENCIES == 0:
            probe, expected = (array[(index + calls) % len(array)] for array in job.probes)
            if await client.acall(probe) != expected:
                raise WrongPayload
        began = clock()
        action = await client.acall(obs)
        line[1 + calls % LATENCIES] = clock() - began
        obs, _, terminated, truncated, _ = env.step(int(action))
        if terminated or truncated:
            obs, _ = env.reset()
        line[0] = calls + 1.0


def _host(job: Job, first: int, share: tuple[shm_ring.Client, int]) -> None:
    async def act_all() -> None:
        (client, step), board = share, np.asarray(job.open_board())
        indices = range(first, job.actors, step)
        await asyncio.gather(*(_act(job, i, client, board[i].data) for i in indices))

    asyncio.run(act_all())


def run(job: Job) -> None:
    from ..policies import Policy

    cores = min(len(os.sched_getaffinity(0)), job.actors)
    model = Policy(job.workload)
    with shm_ring.serve(
        model, example=example(job.workload), device=job.device, clients=max(cores, 64)
    ) as server:
        run_actors(job, _host, [(server.client(), cores) for _ in range(cores)])
