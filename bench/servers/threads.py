"""The actors are threads of one process. They share a client, have one each, or call the model."""

import contextlib
import queue
import threading

import shm_ring

from ..job import Job, Policy, act
from ..workloads import example


def run(job: Job) -> None:
    from .. import policies

    def act_until_failure(index: int, policy: Policy) -> None:
        try:
            act(job, index, policy)
        except BaseException as error:
            failures.put(error)

    failures: queue.SimpleQueue[BaseException] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        callables: list[Policy]
        if clients := job.options["clients"]:
            model, blank = policies.Policy(job.workload), example(job.workload)
            server = stack.enter_context(shm_ring.serve(model, example=blank, device=job.device))
            callables = [server.client() for _ in range(clients)]
        else:
            local = policies.local(job.workload, job.device, 1)
            callables = [lambda obs: local(obs[None])[0]]
        for index in range(job.actors):
            policy = callables[index % len(callables)]
            threading.Thread(target=act_until_failure, args=(index, policy), daemon=True).start()
        raise failures.get()
