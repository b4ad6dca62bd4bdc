"""A vector environment, stepped by the one process that holds the model."""

import contextlib
import functools
from typing import Any

import gymnasium as gym

from shm_ring.vector import VectorEnv

from ..job import Job, act
from ..workloads import make_env, make_envs


def run(job: Job) -> None:
    from ..policies import local

    makers = [functools.partial(make_env, job.workload)] * (job.rows or 1)
    envs: Any
    if job.options["kind"] == "SyncVectorEnv":
        envs = make_envs(job.workload, len(makers))
    elif job.options["kind"] == "AsyncVectorEnv":
        envs = gym.vector.AsyncVectorEnv(makers, copy=False, context=job.start_method)
    else:
        envs = VectorEnv(makers, context=job.start_method)
    try:
        act(job, 0, local(job.workload, job.device, job.options["threads"]), envs)
    finally:
        with contextlib.suppress(Exception):
            envs.close(terminate=True)
