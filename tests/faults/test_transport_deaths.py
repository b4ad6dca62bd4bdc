"""Processes that are killed, stopped or interrupted.

A death is to be noticed within a second. These tests allow SOON, so that they pass on a loaded
machine.
"""

import contextlib
import os
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
from transport_actors import double

from shm_ring import Channel, PeerDied, Ring
from shm_ring._transport.stats import read_stats

from support import (
    FORK,
    PATIENCE,
    is_running,
    python,
    running,
    segments,
    succeeds,
    unique_name,
    wait_until,
)

SOON = 5


@contextlib.contextmanager
def job(code, *args):
    """Start a process group, wait for its first line, and kill what is left of it afterwards."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        python(code, *args), stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as leader:
        try:
            assert leader.stdout.readline() == "ready\n", leader.stderr.read()
            yield leader
        finally:
            if leader.returncode is None:
                os.killpg(leader.pid, signal.SIGKILL)


def test_the_batcher_is_killed_while_actors_wait_with_no_timeout():
    def hold_a_batch(batcher, news):
        next(batcher)
        news.put(0)
        signal.pause()

    def wait_for_ever(client, news):
        news.put(0)
        with pytest.raises(PeerDied, match=f"batcher .*process {batcher.pid}"):
            client(1)

    with Channel(0, 0) as channel, Ring(0, producers=5) as news, contextlib.ExitStack() as stack:
        batcher = stack.enter_context(running(hold_a_batch, channel.batcher(), news.producer()))
        actors = [
            stack.enter_context(running(wait_for_ever, channel.client(), news.producer()))
            for _ in range(4)
        ]
        inp = news.consumer()
        for _ in range(5):
            inp.get(timeout=PATIENCE)
        batcher.kill()
        assert all(succeeds(actor, SOON) for actor in actors)


def test_the_owner_is_killed_while_actors_wait_with_no_timeout():
    code = """
        import multiprocessing, os, signal, sys, shm_ring
        def until_the_end(step):
            try:
                while True:
                    step()
            except (shm_ring.PeerDied, shm_ring.Closed):
                os.write(1, b"noticed ")
        channel = shm_ring.Channel(0, 0, name=sys.argv[1])
        client, batcher = channel.client(), channel.batcher()
        def answer():
            batch = next(batcher)
            batch.reply(batch.inputs)
        for step in [answer] + 3 * [lambda: client(0)]:
            multiprocessing.get_context("fork").Process(target=until_the_end, args=[step]).start()
        print("ready", flush=True)
        signal.pause()
    """
    name = unique_name()
    with job(code, name) as owner:
        owner.kill()
        output, errors = owner.communicate(timeout=SOON)  # the pipes close when all have gone
    assert (output.split(), errors) == (["noticed"] * 4, "")
    Channel(0, 0, name=name).close()


@pytest.mark.parametrize("example", [np.zeros(200_000, np.uint8), bytes], ids=["records", "bytes"])
def test_a_producer_is_killed_in_the_middle_of_a_write(example):
    def flood(out, mark):
        frame = np.full(200_000, mark, np.uint8)
        while True:
            out.put(frame)

    def die_half_way(out):
        with out.reserve(200_000 if example is bytes else None) as slot:
            slot[:100_000] = 255
            os.kill(os.getpid(), signal.SIGKILL)

    def receive_from(*marks):
        missing = set(marks)
        while missing:
            frame = np.frombuffer(inp.get(timeout=PATIENCE), np.uint8)
            assert len(frame) == 200_000 and frame.min() == frame.max() != 255
            missing.discard(frame[0])

    with Ring(example, producers=2) as ring, running(flood, ring.producer(), 0):
        inp = ring.consumer()
        receive_from(0)  # until it has its seat, the victim's death would be that of the last one
        with running(die_half_way, ring.producer()) as victim:
            victim.join(PATIENCE)
        assert victim.exitcode == -signal.SIGKILL
        for mark in range(1, 13):  # each takes the last one's seat, and is killed wherever it is
            with running(flood, ring.producer(), mark):
                for _ in range(mark):
                    receive_from(0, mark)


def test_one_actor_is_killed_and_another_stopped_then_continued():
    def ask(client, request):
        assert client(request) == 2 * request

    def stats():
        return read_stats(channel._attached())

    with (
        Channel(0, 0) as channel,
        running(ask, channel.client(), 1) as killed,
        running(ask, channel.client(), 2) as stopped,
    ):
        wait_until(lambda: stats()["clients_attached"] == 2)
        os.kill(stopped.pid, signal.SIGSTOP)
        killed.kill()
        killed.join()
        with running(double, channel.batcher()), channel.client() as bystander:
            until = time.monotonic() + 0.3  # several probes long
            while time.monotonic() < until:
                assert bystander(3, timeout=PATIENCE) == 6
            assert (stats()["clients_lost"], stats()["clients_attached"]) == (1, 2)
            os.kill(stopped.pid, signal.SIGCONT)
            assert succeeds(stopped)
        assert stats()["clients_lost"] == 1


def test_a_stopped_peer_is_not_taken_for_dead():
    with Channel(0, 0) as channel, running(double, channel.batcher()) as batcher:
        client = channel.client()
        assert client(1, timeout=PATIENCE) == 2
        os.kill(batcher.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(batcher.pid).status() == psutil.STATUS_STOPPED)
        pending = client.submit(2)
        with pytest.raises(TimeoutError):
            pending.result(timeout=0.3)
        os.kill(batcher.pid, signal.SIGCONT)
        assert pending.result(timeout=PATIENCE) == 4


def test_the_whole_job_is_killed_20_times_then_restarted_under_the_same_name():
    def run_a_job(ready):
        with Ring(0, name=name) as ring, Ring(bytes), Channel(0, 0):
            if worker := os.fork():
                ready.send((worker, int(ring.consumer().get())))
            else:
                ring.producer().put(7)
            signal.pause()

    name = unique_name()
    with Ring(0) as beside, beside.producer() as out:
        before = segments()
        out.put(1)
        for _ in range(20):
            ours, theirs = FORK.Pipe()
            with running(run_a_job, theirs):
                assert ours.poll(PATIENCE)
                worker, record = ours.recv()
                os.kill(worker, signal.SIGKILL)
                assert record == 7
                assert len(segments() - before) == 3
            wait_until(lambda pid=worker: not is_running(pid))
        with Ring(0, name=name):
            assert segments() == before | {f"shm_ring.{name}"}
        assert Ring.attach(beside.name).consumer().get(timeout=0) == 1


def test_ctrl_c_reaches_the_process_group_during_waits():
    code = """
        import multiprocessing, signal, shm_ring
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def announce(news, wait):
            news.put(0)
            wait()
        empty, full = shm_ring.Ring(0), shm_ring.Ring(0, capacity=1)
        unanswered, unasked = shm_ring.Channel(0, 0), shm_ring.Channel(0, 0)
        news = shm_ring.Ring(0, producers=4)
        for wait in (
            empty.consumer().get,
            lambda: full.producer().put_many([1, 2]),
            lambda: unanswered.client()(0),
            lambda: list(unasked.batcher()),
        ):
            fork = multiprocessing.get_context("fork")
            fork.Process(target=announce, args=[news.producer(), wait]).start()
        inp = news.consumer()
        for _ in range(4):
            inp.get()
        print("ready", flush=True)
        inp.get()
    """
    before = segments()
    with job(code) as leader:
        os.killpg(leader.pid, signal.SIGINT)
        _, errors = leader.communicate(timeout=SOON)
    assert errors.count("KeyboardInterrupt") == 5, errors
    assert segments() == before
