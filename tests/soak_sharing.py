"""A shared model in a pool, under random kills and stops, with every result checked.

    python tests/soak_sharing.py --seconds 300

Each task makes some calls of a model whose learner keeps raising one weight. A reply holds the
call's own token and that weight, which must never fall, nor be older than the task. Each task must
end in its result or in `WorkerDied`, exactly once. The run fails unless the memory and descriptors
of the owner and of the last batcher stay flat, while snapshots are shared and dropped all the time.
"""

import argparse
import collections
import concurrent.futures
import copy
import os
import random
import signal
import time

import psutil
import torch

import shm_ring

from support import PATIENCE, wait_until

CALLS = 20
MEMORY_SLACK = 16 << 20


class Stamped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stamp = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64), requires_grad=False)

    def forward(self, token):
        return {"echo": token + 1, "stamp": token * 0 + self.stamp}


def task(model, number, least):
    for call in range(CALLS):
        token = number * CALLS + call
        reply = model(torch.tensor([token]))
        assert reply["echo"].item() == token + 1 and reply["stamp"].item() >= least, reply
        least = reply["stamp"].item()
    return number


def usage(model):
    found = {}
    for name, pid in {"owner": os.getpid(), "batcher": shm_ring.stats(model)["pids"][0]}.items():
        process = psutil.Process(pid)
        found[f"{name} memory"] = process.memory_info().rss - process.memory_info().shared
        found[f"{name} descriptors"] = process.num_fds()
    return found


class Job:
    def __init__(self, pool, model, seed):
        self.pool, self.model, self.draw = pool, model, random.Random(seed)
        self.counts, self.open = collections.Counter(), {}

    def run_round(self, may_kill_batcher):
        self.model.stamp.data += 1
        snapshot = shm_ring.share(copy.deepcopy(self.model), device="cpu")
        for _ in range(16):
            number = self.counts["tasks"] = self.counts["tasks"] + 1
            model = self.draw.choice([self.model, snapshot])
            self.open[self.pool.submit(task, model, number, self.model.stamp.item())] = number
        time.sleep(self.draw.uniform(0, 0.1))
        self.disturb(may_kill_batcher)
        for future in concurrent.futures.as_completed(list(self.open), 4 * PATIENCE):
            number = self.open.pop(future)
            try:
                assert future.result() == number
                self.counts["right"] += 1
            except shm_ring.WorkerDied:
                self.counts["died with their worker"] += 1

    def disturb(self, may_kill_batcher):
        stats, luck = shm_ring.stats(self.model), self.draw.random()
        children = psutil.Process().children()
        workers = [child for child in children if child.cmdline() == psutil.Process().cmdline()]
        if may_kill_batcher and (luck < 0.02 or not self.counts["batchers killed"]):
            os.kill(stats["pids"][0], signal.SIGKILL)
            self.counts["batchers killed"] += 1
            wait_until(lambda: shm_ring.stats(self.model)["restarts"] > stats["restarts"])
        elif workers and (luck < 0.3 or not self.counts["workers killed"]):
            self.draw.choice(workers).kill()
            self.counts["workers killed"] += 1
        elif workers and luck < 0.6:
            (worker := self.draw.choice(workers)).suspend()
            time.sleep(self.draw.uniform(0, 0.1))
            worker.resume()
            self.counts["workers stopped"] += 1

    def settled_usage(self):
        time.sleep(1.5)  # for the batcher and the owner to see that the last snapshot is free
        return usage(self.model)


def soak(job, seconds):
    began = time.monotonic()
    while time.monotonic() - began < 0.6 * seconds or not job.counts["workers killed"]:
        is_early = time.monotonic() - began < 0.4 * seconds
        job.run_round(may_kill_batcher=is_early or not job.counts["batchers killed"])
    baseline, resumed = job.settled_usage(), time.monotonic()
    while time.monotonic() - resumed < 0.4 * seconds:
        job.run_round(may_kill_batcher=False)
    final = job.settled_usage()
    for name in final:
        print(f"{name:>20}  {baseline[name]:>12,} -> {final[name]:>12,}")
    # A worker that was forked while a snapshot lived holds that one, as does an idle worker's task.
    slack = {name: MEMORY_SLACK if name.endswith("memory") else 24 for name in final}
    grown = [name for name in final if final[name] > baseline[name] + slack[name]]
    assert not grown, f"not flat: {', '.join(grown)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, fork = shm_ring.share(Stamped(), device="cpu"), shm_ring.get_context("fork")
    with shm_ring.ProcessPoolExecutor(3, fork, concurrency=4) as pool:
        job = Job(pool, model, options.seed)
        try:
            soak(job, options.seconds)
        finally:
            print("in all:", ", ".join(f"{name} {count:,}" for name, count in job.counts.items()))
    assert job.counts["right"] + job.counts["died with their worker"] == job.counts["tasks"]
    assert shm_ring.stats(model)["requests"] and not shm_ring.stats(model)["unserved"]
    print("passed")


if __name__ == "__main__":
    main()
