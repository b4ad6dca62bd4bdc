"""`connect`, `replace=True` and `server.wait()`."""

import asyncio
import contextlib
import errno
import os
import pickle
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shm_ring
from shm_ring import (
    Closed,
    Misuse,
    PeerDied,
    RemoteError,
    SegmentError,
    SpecError,
    Timeout,
    connect,
)
from shm_ring._transport import segment

from support import PATIENCE, python, running, segments, succeeds, unique_name, wait_until


class Adder:
    def __init__(self, amount, seconds=0.0):
        self.amount, self.seconds = amount, seconds

    def __call__(self, x):
        time.sleep(self.seconds)
        return x + self.amount

    def twice(self, x):
        return 2 * self(x)


@pytest.fixture
def name():
    return unique_name()


@pytest.fixture
def deploy(name):
    def deploy(model, **options):
        usual = {"example": 0, "backend": "numpy", "in_process": True, "check_batching": False}
        server = shm_ring.serve(model, name=name, replace=True, **usual | options)
        return stack.enter_context(server)

    with contextlib.ExitStack() as stack:
        yield deploy


def test_takeovers_under_load_fail_no_call_of_any_kind(name, deploy):
    def submit(i):
        request = np.array(i)
        pending = client.submit(request)
        request[...] = -1
        return pending.result()

    def work(ask):
        answered_by = []
        while not answered_by or answered_by[-1] != last:
            answered_by.append(ask(len(answered_by)) - len(answered_by))
        return answered_by

    ways = [
        lambda i: client(i, timeout=PATIENCE),
        lambda i: asyncio.run(client.acall(i, timeout=PATIENCE)),
        lambda i: asyncio.run(client.methods.twice.acall(i)) // 2,
        lambda i: client.methods.twice(i) // 2,
        submit,
    ]
    last, servers = 20, [deploy(Adder(0, 0.002), methods={"twice": 0})]
    with ThreadPoolExecutor(len(ways)) as pool, connect(name) as client:
        futures = [pool.submit(work, ask) for ask in ways]
        servers += [deploy(Adder(n, 0.002), methods={"twice": 0}) for n in range(1, last + 1)]
        for future in futures:
            answered_by = future.result(PATIENCE)
            assert answered_by == sorted(answered_by) and answered_by[0] >= 0
    wait_until(lambda: not any(server.pids for server in servers[:-1]))


def test_the_old_server_answers_what_it_had_and_its_close_spares_the_new_one(name, deploy):
    old = deploy(Adder(1, 0.05), max_batch=1)
    client = old.client()
    pendings = [client.submit(i) for i in range(5)]
    assert deploy(Adder(100)).name == name
    with pytest.raises(Closed):
        client(0)
    old.wait()
    assert [pending.result() for pending in pendings] == [1, 2, 3, 4, 5]
    assert connect(name)(0) == 100


def test_a_start_that_fails_leaves_the_name_where_it_was(name, deploy):
    deploy(Adder(1))
    before = segments()
    with pytest.raises(RemoteError):
        deploy(lambda x: 1 / 0)
    assert connect(name)(0) == 1 and segments() == before


def test_only_a_server_can_be_replaced(name, deploy):
    with shm_ring.Ring(bytes, name=name), pytest.raises(SegmentError) as caught:
        deploy(Adder(1))
    assert caught.value.errno == errno.EEXIST
    with pytest.raises(TypeError, match="name="):
        shm_ring.serve(Adder(1), example=0, backend="numpy", replace=True)


def test_calls_wait_while_no_server_has_the_name(name, deploy):
    with pytest.raises(SegmentError, match="no server"):
        connect(name, timeout=0.01)
    server = deploy(Adder(1, 0.2), max_batch=1)
    client = connect(name)
    unanswered = [client.submit(i) for i in range(3)][-1]
    server.close(timeout=0)
    copy = pickle.loads(pickle.dumps(client))
    assert not unanswered.done()
    with pytest.raises(Timeout, match="no server"):
        client(0, timeout=0.02)
    with pytest.raises(Timeout, match="no server"):
        asyncio.run(client.acall(0, timeout=0.02))
    later = threading.Timer(0.05, deploy, [Adder(10)])
    later.start()
    assert (client(0), copy(1), unanswered.result()) == (10, 11, 12)
    later.join()
    client.close()
    with pytest.raises(Closed):
        client(0)


def test_a_successor_with_another_layout_is_refused_until_one_fits(name, deploy):
    deploy(Adder(1))
    client = connect(name)
    deploy(Adder(0.5))
    with pytest.raises(SpecError, match="connect"):
        client(0)
    deploy(Adder(2))
    assert client(0) == 2


def test_params_follow_a_takeover_and_lost_state_is_never_silent(name, deploy):
    def model(x, state, params):
        return state + x * params, state + x * params

    deploy(model, state=0, params=1)
    client = connect(name)
    client.set_params(10)
    assert [client(1), client(1)] == [10, 20]
    deploy(model, state=0, params=1)
    with pytest.raises(Misuse, match=r"reset\(\)"):
        client(1)
    client.reset()
    assert client(1) == 10


def test_connect_finds_a_server_though_the_name_changes_hands_as_it_looks(
    name, deploy, monkeypatch
):
    attach = segment.attach

    def attach_and_deploy(*args):
        monkeypatch.undo()
        found = attach(*args)
        deploy(Adder(2))
        return found

    deploy(Adder(1))
    monkeypatch.setattr(segment, "attach", attach_and_deploy)
    assert connect(name)(0) == 2


def test_all_who_await_one_request_get_the_successors_reply(name, deploy):
    async def reply_to(pending):
        return await pending

    async def await_thrice(pending):
        tasks = [asyncio.create_task(reply_to(pending)) for _ in range(3)]
        await asyncio.sleep(0.01)
        old.close(timeout=0)
        await asyncio.sleep(0.05)
        new = deploy(Adder(10))
        return await asyncio.gather(*tasks), new.stats()["requests"]

    old, client = deploy(Adder(1, 0.2), max_batch=1), connect(name)
    unanswered = [client.submit(i) for i in range(3)][-1]
    assert asyncio.run(await_thrice(unanswered)) == ([12, 12, 12], 1)


def test_the_version_of_a_reply_outlasts_another_threads_move_to_the_successor(name, deploy):
    deploy(Adder(1))
    client = connect(name)
    assert client.version is None and client(0) == 1
    deploy(Adder(2))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(client, 0).result() == 2
    assert client.version == 0


def test_a_client_with_no_state_yet_has_none_to_lose(name, deploy):
    def model(x, state):
        time.sleep(0.3 * (x == -1).any())
        return state + x, state + x

    old, client, idle = deploy(model, state=0, max_batch=1), connect(name), connect(name)
    idle.reset()
    old.client().submit(-1)
    time.sleep(0.05)
    unanswered = client.submit(5)
    old.close(timeout=0)
    idle.reset()
    deploy(model, state=0)
    assert (unanswered.result(), client(1), idle(1)) == (5, 6, 1)


def test_a_replaced_server_whose_batcher_dies_leaves_its_calls_to_the_successor(name, deploy):
    old = deploy(lambda x: time.sleep(x.max()) or x, in_process=False, restart=True)
    pending = connect(name).submit(1000)
    deploy(Adder(1))
    os.kill(old.pids[0], signal.SIGKILL)
    assert pending.result() == 1001
    old.wait()


def test_a_fork_follows_the_name_apart_from_its_parent(name, deploy):
    def child():
        while client(0) != 2:
            time.sleep(0.005)
        client.close()

    deploy(Adder(1, 0.01))
    client = connect(name)
    pending = client.submit(0)
    with running(child) as process:
        deploy(Adder(2))
        assert succeeds(process)
    assert (pending.result(), client(0)) == (1, 2)


MODEL_PROCESS = """
    import sys, time, shm_ring
    model = lambda x: time.sleep(x.max() / 10) or x + 1
    server = shm_ring.serve(
        model, example=0, backend="numpy", name=sys.argv[1], replace=True, check_batching=False
    )
    server.wait()
"""


def is_waiting(process):
    with open(f"/proc/{process.pid}/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt"))
    return int(caught.split()[1], 16) >> (signal.SIGTERM - 1) & 1


@contextlib.contextmanager
def model_process(name):
    with subprocess.Popen(
        python(MODEL_PROCESS, name), stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(lambda: is_waiting(process))
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_wait_ends_at_a_signal_after_the_replies(name, number):
    with model_process(name) as process:
        pending = connect(name).submit(2)
        process.send_signal(number)
        assert pending.result() == 3
        assert process.wait(PATIENCE) == 0


def test_a_death_fails_only_the_open_calls_and_leaves_no_name(name, deploy):
    before = segments()
    with model_process(name) as process:
        client, idle = connect(name), connect(name)
        assert idle(0) == 1
        pending = client.submit(1000)
        process.kill()
        with pytest.raises(PeerDied):
            pending.result()
        process.wait()
    wait_until(lambda: segments() == before)
    deploy(Adder(5))
    assert client(0) == idle(0) == 5


def test_wait_raises_when_the_server_dies(deploy):
    def model(x):
        if x.any():
            signal.raise_signal(signal.SIGKILL)
        return x

    server, handler = deploy(model, in_process=False), signal.getsignal(signal.SIGTERM)
    server.client().submit(1)
    with pytest.raises(PeerDied, match="SIGKILL"):
        server.wait()
    assert signal.getsignal(signal.SIGTERM) == handler
