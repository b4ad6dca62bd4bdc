"""Closing a client or a server first answers what was submitted."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import shm_ring
from shm_ring import Closed

from support import FORK, PATIENCE, python, run, running, succeeds, wait_until

MANY = 700  # more than a seat has slots


def slow_negative(numbers):
    time.sleep(0.01)
    return -numbers


def serve(model=slow_negative, **options):
    options = {"in_process": True, "max_batch": 100, **options}
    return shm_ring.serve(model, example=0, backend="numpy", **options)


@pytest.fixture
def gate():
    """A server's model waits while this is clear."""
    event = threading.Event()
    event.set()
    yield event
    event.set()


def serve_behind(gate):
    server = serve(factory=lambda device: lambda x: gate.wait(PATIENCE) * -x, model=None)
    gate.clear()
    return server


def test_a_client_s_pendings_keep_their_replies_and_its_dropped_ones_have_run():
    with serve() as server:
        with server.client() as client:
            pendings = [client.submit(i) for i in range(MANY)]
            del pendings[MANY // 2 :]
        assert server.stats()["requests"] == MANY
    assert [pending.result() for pending in pendings] == list(range(0, -MANY // 2, -1))


@pytest.mark.parametrize("closes", ["client", "server"])
def test_while_it_closes_it_takes_nothing_new_and_answers_a_waiting_thread(gate, closes):
    def is_refused():
        try:
            client.submit(0)
        except Closed:
            return True

    with serve_behind(gate) as server, ThreadPoolExecutor(2) as pool:
        client = server.client()
        waiting = pool.submit(client, 5)
        wait_until(lambda: server.stats()["requests"])
        closing = pool.submit({"client": client, "server": server}[closes].close, timeout=None)
        wait_until(is_refused)
        gate.set()
        assert (waiting.result(PATIENCE), closing.result(PATIENCE)) == (-5, None)


@pytest.mark.parametrize("timeout", [0, 0.05])
@pytest.mark.parametrize("closes", ["client", "server"])
def test_after_the_timeout_the_rest_raise_closed(gate, closes, timeout):
    with serve_behind(gate) as server:
        client = server.client()
        closer = {"client": client, "server": server}[closes]
        pendings = [client.submit(i) for i in range(MANY)]
        with pytest.raises(ValueError, match="timeout"):
            closer.close(timeout=-1)
        closer.close(timeout=timeout)
        for pending in pendings:
            with pytest.raises(Closed):
                pending.result()
        gate.set()


@pytest.mark.parametrize("closes", ["client", "server"])
def test_a_close_from_the_event_loop_answers_its_tasks(closes):
    async def main():
        tasks = [asyncio.ensure_future(client.acall(i)) for i in range(MANY)]
        await asyncio.sleep(0)
        {"client": client, "server": server}[closes].close(timeout=PATIENCE)
        return await asyncio.gather(*tasks)

    with serve() as server:
        client = server.client()
        assert asyncio.run(main()) == list(range(0, -MANY, -1))


def test_a_server_answers_what_waits_in_another_process_whatever_its_max_wait():
    def submit_and_wait(client):
        assert client(0) == 0
        pendings = [client.submit(i) for i in range(MANY)]
        submitted.set()
        assert closed.wait(PATIENCE)
        assert [pending.result() for pending in pendings] == list(range(0, -MANY, -1))

    submitted, closed = FORK.Event(), FORK.Event()
    with (
        serve(in_process=False, max_wait=1000) as server,
        running(submit_and_wait, server.client()) as child,
    ):
        assert submitted.wait(PATIENCE)
        server.close(timeout=None)
        closed.set()
        assert succeeds(child)


def test_a_server_waits_for_no_client_that_was_killed(gate):
    def submit_and_hang(client):
        for i in range(MANY):
            client.submit(i)
        submitted.set()
        time.sleep(PATIENCE)

    submitted = FORK.Event()
    with serve_behind(gate) as server:
        with running(submit_and_hang, server.client()):
            assert submitted.wait(PATIENCE)
        gate.set()
        server.close(timeout=None)


def test_a_process_that_ends_first_has_its_requests_answered():
    def submit_and_end(client):
        for i in range(MANY):
            client.submit(i)

    with serve() as server, running(submit_and_end, server.client()) as child:
        assert succeeds(child)
        assert server.stats()["requests"] == MANY


@pytest.mark.parametrize("in_process", [False, True])
def test_an_owner_that_ends_first_answers_other_processes(in_process):
    code = """
        import os, sys, time, shm_ring

        def model(numbers):
            time.sleep(0.02)
            return -numbers

        options = {"backend": "numpy", "max_batch": 100, "in_process": sys.argv[1] == "True"}
        server = shm_ring.serve(model, example=0, **options)
        reader, writer = os.pipe()
        if not os.fork():
            pendings = [server.client().submit(i) for i in range(700)]
            os.write(writer, b"x")
            print(sum(pending.result() for pending in pendings), flush=True)
            os._exit(0)
        os.read(reader, 1)
    """
    assert run(python(code, in_process)).stdout == f"{-sum(range(700))}\n"


def test_a_client_does_not_keep_a_closed_server_s_model():
    class Model:
        def __call__(self, numbers):
            return numbers

    def factory(device):
        built.append(weakref.ref(model := Model()))
        return model

    built = []
    with serve(None, factory=factory) as server:
        client = server.client()
        assert client(1) == 1
    wait_until(lambda: gc.collect() >= 0 and built[0]() is None)
    with pytest.raises(Closed):
        client(1)
