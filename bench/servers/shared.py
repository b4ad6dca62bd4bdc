"""shm_ring's `share`. With no GPU it has its default options."""

import shm_ring

from ..job import Job, run_actors
from ..policies import Policy
from .shared_memory import actor


def run(job: Job) -> None:
    device = "auto" if job.device == "cpu" else job.device
    model = shm_ring.share(Policy(job.workload).eval(), device=device, **job.options)
    run_actors(job, actor, [model] * job.actors)
