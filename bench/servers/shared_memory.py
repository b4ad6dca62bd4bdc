"""torch's `share_memory()`: each actor runs the one copy of the model itself, on one thread."""

from typing import Any

import torch

from ..job import Job, act, run_actors
from ..policies import Policy


def run(job: Job) -> None:
    model = Policy(job.workload).eval().to(job.device).share_memory()
    run_actors(job, actor, [model] * job.actors)


def actor(job: Job, index: int, model: Any) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    device = next(model.parameters()).device
    act(job, index, lambda obs: model(torch.from_numpy(obs[None]).to(device)).item())
