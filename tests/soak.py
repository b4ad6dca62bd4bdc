"""A stateful model under random kills, stops and updates, with every reply checked.

    python tests/soak.py --seconds 600 --actors 64

Each reply holds its request's own token, a count and a digest of the requests since the last reset,
and the number that every weight holds, which must be the reply's version. The run fails on a wrong,
lost or repeated reply, or unless memory, descriptors and /dev/shm stay flat after a warm-up.

Batchers are killed in the first half, and must come back with the weights. The last one then serves
the second half, so that a leak in it would add up. A second server, without state, answers ragged
requests to two methods, many at a time from each actor, and no caller may notice its deaths.
"""

import argparse
import contextlib
import mmap
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import shm_ring

from support import FORK, PATIENCE, wait_until

MODULUS = 2**31 - 1
WEIGHTS = 1 << 17  # numbers in each of two tensors: 2 MB in all
MEMORY_SLACK = 4 << 20
RIGHT, WRONG, LOST, REPEATED, RESETS = range(5)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("first", torch.zeros(WEIGHTS, dtype=torch.int64))
        self.register_buffer("last", torch.zeros(WEIGHTS, dtype=torch.int64))

    def forward(self, x, state):
        count, digest = state[0] + 1, (31 * state[1] + x[:, 0]) % MODULUS
        stamps = torch.stack(torch.cat([self.first[::509], self.last[::509]]).aminmax())
        return (x, count, digest, stamps.expand(len(x), 2)), (count, digest)


class Sums:
    def running(self, x):
        return x.cumsum(1)

    def total(self, x):
        return x.sum(1)


def ask_many(sums, draw):
    requests = [
        np.arange(draw.randrange(40)) + draw.randrange(999) for _ in range(draw.randrange(24))
    ]
    flights = [(x, sums.running.submit(x), sums.total.submit(x)) for x in requests]
    draw.shuffle(flights)
    return all(
        np.array_equal(running.result(timeout=PATIENCE), x.cumsum())
        and total.result(timeout=PATIENCE) == x.sum()
        for x, running, total in flights
    )


def shared(*shape):
    """Return counters that forked children share. Each has one writer, so a kill tears none."""
    return np.frombuffer(mmap.mmap(-1, 8 * int(np.prod(shape))), np.int64).reshape(shape)


def act(policy, sums, tally, stop, seed):
    draw, ramp = random.Random(seed), np.arange(32)
    count = digest = version = 0
    previous = None
    while not stop[0]:
        if draw.random() < 0.01:
            policy.reset()
            count = digest = 0
        token = draw.randrange(MODULUS)
        count, digest = count + 1, (31 * digest + token) % MODULUS
        try:
            echo, its_count, its_digest, stamps = policy(token + ramp, timeout=PATIENCE)
            state = policy.get_state(timeout=PATIENCE) if draw.random() < 0.01 else (count, digest)
        except shm_ring.Timeout:
            tally[LOST] += 1
            raise
        except shm_ring.Misuse:  # the state went with a batcher
            tally[RESETS] += 1
            policy.reset()
            count = digest = 0
            continue
        if its_count > count or echo[0] == previous != token:
            verdict = REPEATED
        elif its_count < count:
            verdict = LOST
        else:
            is_whole = stamps[0] == stamps[1] == policy.version >= version
            is_mine = (
                state == (count, its_digest) == (count, digest) and (echo == token + ramp).all()
            )
            verdict = RIGHT if is_whole and is_mine else WRONG
        tally[verdict] += 1
        assert verdict == RIGHT, f"sent {token}, got {echo, its_count, its_digest, stamps}"
        previous, version = token, policy.version
        if draw.random() < 0.01:
            assert ask_many(sums, draw), "a ragged reply was wrong"


def send(server, version, sending, stop):
    while not stop[0]:
        version += 1
        weights = dict.fromkeys(["first", "last"], torch.from_numpy(np.full(WEIGHTS, version)))
        sending[0] = True
        assert server.update(weights) == version
        sending[0] = False
        time.sleep(0.01)


class Job:
    """The actors and the sender. Actor 0 is never killed, so that a leak in it would add up."""

    def __init__(self, server, sums, actors, seed):
        self.server, self.sums, self.draw = server, sums, random.Random(seed)
        self.own_replies = 0
        self.tallies, self.stop, self.sending = shared(actors, 5), shared(1), shared(1)
        self.events = dict.fromkeys(
            ["kills", "stops", "senders killed", "in an update", "batchers killed"], 0
        )
        self.batches_at_kill = {server: 0, sums: 0}
        self.stopped = {}  # actor: when it goes on
        self.sender = self.start_sender()
        self.actors = [self.start_actor(i) for i in range(actors)]

    def start(self, target, *args):
        process = FORK.Process(target=target, args=args, daemon=True)
        process.start()
        return process

    def start_actor(self, i):
        seed = self.draw.getrandbits(64)
        return self.start(
            act, self.server.client(), self.sums.client().methods, self.tallies[i], self.stop, seed
        )

    def start_sender(self):
        # By the second reply, the batcher has any update that a dead sender posted.
        self.own_replies += 2
        with self.server.client() as policy:  # a new one, which has no state to have lost
            for _ in range(2):
                policy(np.arange(32), timeout=PATIENCE)
            version = policy.version
        return self.start(send, self.server, version, self.sending, self.stop)

    def kill_batcher(self):
        """Not one that is still running its predecessor's requests, which would get the blame."""
        server = self.draw.choice([self.server, self.sums])
        if server.stats()["batches"] > self.batches_at_kill[server] + 50 * len(self.actors):
            restarts = server.stats()["restarts"]
            os.kill(server.pids[0], signal.SIGKILL)
            self.events["batchers killed"] += 1
            wait_until(lambda: server.stats()["restarts"] > restarts, 3 * PATIENCE)
            self.batches_at_kill[server] = server.stats()["batches"]

    def kill(self, process):
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, f"{process} failed before it was killed"
        process.close()

    def disturb(self):
        i, luck = self.draw.randrange(len(self.actors)), self.draw.random()
        if luck < 0.15:
            self.kill(self.sender)
            self.events["senders killed"] += 1
            self.events["in an update"] += int(self.sending[0])
            self.sending[0] = False
            self.sender = self.start_sender()
        elif luck < 0.5 and i:
            self.kill(self.actors[i])
            self.stopped.pop(i, None)
            self.events["kills"] += 1
            self.actors[i] = self.start_actor(i)
        elif i not in self.stopped:
            os.kill(self.actors[i].pid, signal.SIGSTOP)
            self.stopped[i] = time.monotonic() + self.draw.random()
            self.events["stops"] += 1
        self.resume(time.monotonic())
        for process in self.sender, *self.actors:
            assert process.is_alive(), f"{process} failed"

    def resume(self, now):
        for i in [i for i, until in self.stopped.items() if until <= now]:
            os.kill(self.actors[i].pid, signal.SIGCONT)
            del self.stopped[i]

    def usage(self):
        file = Path(f"/dev/shm/shm_ring.{self.server.name}")
        usage = {"/dev/shm bytes": 512 * file.stat().st_blocks}
        pids = {"owner": os.getpid(), "batcher": self.server.pids[0], "actor": self.actors[0].pid}
        for name, pid in pids.items():
            process = psutil.Process(pid)
            memory = process.memory_info()
            usage[f"{name} memory"] = memory.rss - memory.shared
            usage[f"{name} descriptors"] = process.num_fds()
        return usage

    def counts(self):
        replies = zip(
            ["right", "wrong", "lost", "repeated", "resets"], self.tallies.sum(0), strict=True
        )
        counts = {**dict(replies), **self.events, "updates": self.server.stats()["version"]}
        return ", ".join(f"{name} {number:,}" for name, number in counts.items())

    def finish(self):
        self.stop[0] = True
        self.resume(float("inf"))
        for process in self.sender, *self.actors:
            process.join(PATIENCE)
            assert process.exitcode == 0, f"{process} failed or hung at the end"
        # A killed actor may leave one request that it never checked, and a killed batcher one each.
        stats, kills = self.server.stats(), self.events["kills"]
        unchecked = stats["requests"] - self.own_replies - self.tallies[:, RIGHT].sum()
        most = kills + stats["restarts"] * len(self.actors)
        assert 0 <= unchecked <= most, f"{unchecked} requests were served and not checked"
        assert stats["clients_attached"] == 0 and stats["clients_lost"] <= kills, stats
        assert self.tallies[:, RESETS].sum() <= stats["restarts"] * len(self.actors)
        restarts = stats["restarts"] + self.sums.stats()["restarts"]
        assert restarts == self.events["batchers killed"] and not self.sums.stats()["errors"]

    def close(self):
        for process in self.sender, *self.actors:
            with contextlib.suppress(ValueError):  # closed already
                process.kill()


def soak(job, seconds):
    wait_until(lambda: job.tallies[:, RIGHT].all() and job.server.stats()["version"], 4 * PATIENCE)
    began, reports, baseline = time.monotonic(), 0, None
    while (elapsed := time.monotonic() - began) < seconds or baseline is None:
        time.sleep(job.draw.uniform(0, 0.1))
        job.disturb()
        is_early = elapsed < seconds / 2
        if not job.events["batchers killed"] or (is_early and job.draw.random() < 0.02):
            job.kill_batcher()
            began = time.monotonic() - elapsed  # its start-up is no part of the run
        elif baseline is None and elapsed > 0.6 * seconds:
            baseline = job.usage()
        if elapsed > (reports + 1) * min(seconds / 4, 10):
            reports += 1
            print(f"{elapsed:5.0f} s  {job.counts()}", flush=True)
    final = job.usage()
    job.finish()
    for name in final:
        print(f"{name:>20}  {baseline[name]:>12,} -> {final[name]:>12,}")
    grown = [n for n in final if final[n] > baseline[n] + MEMORY_SLACK * n.endswith("memory")]
    assert not grown, f"not flat: {', '.join(grown)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--actors", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    common = {"clients": options.actors + 1, "device": "cpu", "restart": True}
    methods = dict.fromkeys(["running", "total"], shm_ring.Ragged(0, max=40))
    with (
        shm_ring.serve(Model(), example=np.arange(32), state=(0, 0), **common) as server,
        shm_ring.serve(Sums(), methods=methods, backend="numpy", **common) as sums,
    ):
        file = Path(f"/dev/shm/shm_ring.{server.name}")
        with contextlib.closing(Job(server, sums, options.actors, options.seed)) as job:
            try:
                soak(job, options.seconds)
            finally:
                print(f"in all: {job.counts()}", flush=True)
    assert not file.exists() and not psutil.Process().children(), "something was left behind"
    print("passed")


if __name__ == "__main__":
    sys.exit(main())
