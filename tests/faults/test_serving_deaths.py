"""A server whose batcher, owner, actors or senders are killed, stopped or interrupted.

"Within a second" is checked as `SOON`, which leaves room for a loaded machine.
"""

import contextlib
import fcntl
import os
import signal
import struct
import subprocess
import textwrap
import time

import psutil
import pytest
from serving import actors
from serving.models import ROW, Gate, Stamped, batchers, count, threaded

import shm_ring
from shm_ring.serving.backends import _torch
from shm_ring.serving.owner._update import Sender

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

# An owner with three forked actors, which wait with no timeout on a model that hangs.
JOB = """
    import multiprocessing, os, sys, time
    import shm_ring

    def model(x):
        time.sleep(1000 * bool(x.any()))
        return x

    def actor(policy):
        try:
            policy(1)
        except (shm_ring.Error, KeyboardInterrupt) as error:
            os.write(1, f"{type(error).__name__}\\n".encode())

    in_process = sys.argv[2] == "thread"
    with shm_ring.serve(
        model, example=0, device="cpu", name=sys.argv[1], max_batch=1, in_process=in_process
    ) as server:
        fork = multiprocessing.get_context("fork")
        for _ in range(3):
            fork.Process(target=actor, args=(server.client(),)).start()
        while server.stats()["clients_attached"] < 3 or not server.stats()["batches"]:
            time.sleep(0.01)
        time.sleep(0.1)
        print("waiting", flush=True)
        time.sleep(1000)
"""


@contextlib.contextmanager
def job(script, *args):
    """Yield an owner in a process group of its own once it prints a line, and its descendants."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell's background job inherits an ignored SIGINT.
    prologue = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command, family = python(prologue + textwrap.dedent(script), *args), []
    with subprocess.Popen(command, process_group=0, **pipes) as owner:
        try:
            assert owner.stdout.readline() == "waiting\n", owner.stderr.read()
            family = psutil.Process(owner.pid).children(recursive=True)
            yield owner, family
        finally:
            owner.kill()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def ends_soon(owner, family):
    """Return the job's last words."""
    pids = [process.pid for process in family]
    wait_until(lambda: owner.poll() is not None and not any(map(is_running, pids)), SOON)
    return owner.stdout.read().split()


def expect_peer_died(policy):
    with pytest.raises(shm_ring.PeerDied, match="batcher"):
        policy(ROW)


def test_the_batcher_is_killed_while_actors_wait():
    with shm_ring.serve(Stamped(), example=ROW, device="cpu") as server:
        (batcher,) = batchers()
        batcher.suspend()
        crowd = [FORK.Process(target=expect_peer_died, args=(server.client(),)) for _ in range(4)]
        for actor in crowd:
            actor.start()
        wait_until(lambda: server.stats()["clients_attached"] == 4)
        batcher.kill()
        assert [succeeds(actor, SOON) for actor in crowd] == [True] * 4
        expect_peer_died(server.client())
        with pytest.raises(shm_ring.PeerDied):
            server.update(Stamped(1))
    assert not batcher.is_running()


def test_the_batcher_is_killed_while_it_starts():
    with pytest.raises(shm_ring.PeerDied, match=r"while starting.*Killed"):
        shm_ring.serve(lambda x: os.kill(os.getpid(), signal.SIGKILL), example=0, device="cpu")


def test_the_owner_is_killed_while_actors_wait():
    name = unique_name()
    with job(JOB, name, "process") as (owner, family):
        assert len(family) == 4
        owner.kill()
        words = ends_soon(owner, family)
    assert len(words) == 3 and set(words) <= {"PeerDied", "Closed"}
    assert f"shm_ring.{name}" not in segments()


def test_the_segment_goes_though_the_owners_lock_outlives_it():
    name = unique_name()
    creators_lock = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 1, 1, 0)
    with job(JOB, name, "process") as (owner, family):
        with open(f"/dev/shm/shm_ring.{name}", "r+b") as file:
            owner.kill()
            fcntl.fcntl(file, fcntl.F_OFD_SETLKW, creators_lock)
            time.sleep(0.3)
        ends_soon(owner, family)
    assert f"shm_ring.{name}" not in segments()


@pytest.mark.parametrize("batcher", ["process", "thread"])
def test_ctrl_c_reaches_the_process_group_during_waits(batcher):
    with job(JOB, unique_name(), batcher) as (owner, family):
        os.killpg(owner.pid, signal.SIGINT)
        words = ends_soon(owner, family)
        assert len(words) == 3 and set(words) <= {"KeyboardInterrupt", "Closed"}
        assert owner.returncode == -signal.SIGINT
        assert owner.stderr.read().count("Traceback") == 1


def test_ctrl_c_while_the_server_starts():
    script = """
        import time, shm_ring
        def factory(device):
            print("waiting", flush=True)
            time.sleep(1000)
        shm_ring.serve(factory=factory, example=0, device="cpu")
    """
    with job(script) as (owner, family):
        os.killpg(owner.pid, signal.SIGINT)
        assert len(family) == 1 and ends_soon(owner, family) == []


def serve_until_killed(name):
    server = threaded(abs, example=0, name=name)
    assert server.client()(-1) == 1
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_whole_job_is_killed_20_times_then_restarted_under_the_same_name():
    name = unique_name()
    with threaded(count, example=0, state=0) as neighbour, neighbour.client() as policy:
        before = segments()
        for kills in range(1, 21):
            with running(serve_until_killed, name) as owner:
                owner.join(PATIENCE)
                assert owner.exitcode == -signal.SIGKILL
            assert segments() - before == {f"shm_ring.{name}"}
            assert policy(1) == kills
        with threaded(abs, example=0, name=name) as server:
            assert server.client()(-2) == 2


def ask_once(policy, request, expected):
    assert policy(request) == expected


def test_one_actor_is_killed_and_another_stopped_then_continued():
    gate = Gate(count)
    with threaded(gate, example=0, state=100, clients=3) as server, server.client() as policy:
        with contextlib.ExitStack() as stack:
            with gate.holding(policy, 1) as pending:
                killed = stack.enter_context(running(ask_once, server.client(), 2, 102))
                stopped = stack.enter_context(running(ask_once, server.client(), 3, 103))
                wait_until(lambda: server.stats()["clients_attached"] == 3)
                time.sleep(0.2)  # for their requests to follow their seats
                os.kill(stopped.pid, signal.SIGSTOP)
                killed.kill()
                killed.join()
            assert pending.result() == 101
            wait_until(lambda: server.stats()["clients_lost"])
            time.sleep(0.5)
            assert policy(1) == 102
            assert (server.stats()["clients_attached"], server.stats()["clients_lost"]) == (2, 1)
            with server.client() as successor:
                assert successor(5) == 105
            os.kill(stopped.pid, signal.SIGCONT)
            assert succeeds(stopped)
        assert server.stats()["clients_lost"] == 1


def die_during_update(server, copies):
    """Die after this many tensors are in shared memory, or with None, once the update is posted."""
    copy, is_idle, done = _torch.copy_in, Sender._is_idle, []

    def counted(*arguments):
        done.append(copy(*arguments))
        if len(done) == copies:
            os.kill(os.getpid(), signal.SIGKILL)

    def awaited(sender):
        return os.kill(os.getpid(), signal.SIGKILL) if done else is_idle(sender)

    _torch.copy_in, Sender._is_idle = counted, awaited
    server.update(Stamped(7, size=100))


@pytest.mark.parametrize("copies", [1, 2, 3, None])
def test_a_process_is_killed_during_update(copies):
    with threaded(Stamped(size=100), device=["cpu", "cpu"]) as server:
        policies = server.client(), server.client()
        with running(die_during_update, server, copies) as sender:
            sender.join(PATIENCE)
            assert sender.exitcode == -signal.SIGKILL
        posted = copies is None
        # What the dead sender left in shared memory must not ride along with a later update.
        assert server.update({}, strict=False) == 1 + posted
        for policy in policies:
            assert policy(ROW)["stamps"].tolist() == [7 * posted] * 2
        assert server.update(Stamped(9, size=100)) == 2 + posted
        for policy in policies:
            assert policy(ROW)["stamps"].tolist() == [9, 9]
            actors.ask_own_questions(policy, 1, steps=2)
