"""shm_ring's `share`. With no GPU it has its default options."""

import torch

import shm_ring

from ..job import Job, run_actors
from ..policies import Policy
from .shared_memory import actor


def run(job: Job) -> None:
    device = job.device if torch.cuda.device_count() else "auto"
    model = shm_ring.share(Policy(job.workload).eval(), device=device, **job.options)
    run_actors(job, actor, [model] * job.actors)
