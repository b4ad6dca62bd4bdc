"""Objects that no slot has room for, when /dev/shm is small, or shared with weights, or damaged."""

import mmap
import os
import pickle
import threading

import numpy as np
import pytest

import shm_ring
from shm_ring import RemoteError, Timeout
from shm_ring._transport.segment import path_of
from shm_ring.serving.owner._update import Sender

from support import PATIENCE, python, run, unique_name, wait_until, with_dev_shm

MB = 1 << 20
FIRST_AREA = 1 << 43


class Echo:
    """It holds up a batch that has "wait" or "wait, then much" until it may go on."""

    def __init__(self):
        self.weights = {"w": np.zeros(MB, np.uint8)}
        self.waits, self.may_go_on = threading.Event(), threading.Event()

    def __call__(self, requests):
        if any(each in ("wait", "wait, then much") for each in requests):
            self.waits.set()
            self.may_go_on.wait(PATIENCE)
        return [bytes(8 * MB) if each == "wait, then much" else each for each in requests]

    def state_dict(self):
        return self.weights

    def load_state_dict(self, weights):
        self.weights = weights


def serve(model, **options):
    return shm_ring.serve(model, example=object, backend="numpy", in_process=True, **options)


def allocated(server):
    return os.stat(path_of(server.name)).st_blocks * 512


def from_another_pid_namespace(server):
    """Return a handle whose updates go behind the segment."""
    far = pickle.loads(pickle.dumps(server))
    far._sender = Sender(far._attached())
    far._sender._store.use_memfd(999)
    return far


def test_a_client_that_timed_out_and_asks_no_more_holds_no_large_object():
    model = Echo()
    with serve(model) as server, server.client() as client:
        for request in "wait, then much", bytes(8 * MB):
            with pytest.raises(Timeout):
                client(request, timeout=0.2)
        assert model.waits.is_set() and allocated(server) > 8 * MB
        model.may_go_on.set()
        wait_until(lambda: allocated(server) < MB)


def test_large_objects_take_turns_in_a_small_dev_shm_and_one_too_large_fails_alone():
    script = """
        import asyncio, threading, pytest, shm_ring
        MB = 1 << 20
        reading, may_go_on = threading.Event(), threading.Event()

        def read_slowly():
            reading.set()
            return may_go_on.wait(30)

        class SlowToRead:
            def __reduce__(self):
                return read_slowly, ()

        def model(requests):
            special = {b"s": SlowToRead(), b"l": bytes(42 * MB)}
            return [special.get(each[:1], len(each)) for each in requests]

        with shm_ring.serve(model, example=object, backend="numpy", in_process=True) as server:
            client, large = server.client(), bytes(21 * MB)
            assert {each.result() for each in [client.submit(large) for _ in range(4)]} == {21 * MB}
            for request in large * 2, b"l":
                with pytest.raises(shm_ring.RemoteError, match="no room in /dev/shm"):
                    client(request)
                with pytest.raises(shm_ring.RemoteError, match="no room in /dev/shm"):
                    asyncio.run(client.acall(request))
            # A request's memory is free even while its reply is being read.
            reader = threading.Thread(target=client, args=(b"s" + large,), daemon=True)
            reader.start()
            assert reading.wait(30) and client(large) == 21 * MB
            may_go_on.set()
            reader.join()
    """
    run([*with_dev_shm("40m"), *python(script)])


def test_an_object_with_a_hole_in_it_fails_its_call():
    """To read the hole would take memory, and in a full /dev/shm that is SIGBUS."""
    model = Echo()
    with serve(model) as server, server.client() as client, open(path_of(server.name), "r+b") as f:
        first = client.submit("wait")
        assert model.waits.wait(PATIENCE)
        damaged = client.submit(b"x" * MB)
        area = os.lseek(f.fileno(), FIRST_AREA, os.SEEK_DATA)
        with mmap.mmap(f.fileno(), MB // 4, offset=area + MB // 2) as part:
            part.madvise(mmap.MADV_REMOVE)
        model.may_go_on.set()
        with pytest.raises(RemoteError, match="damaged"):
            damaged.result(timeout=PATIENCE)
        assert first.result() == "wait"


def test_an_update_never_cuts_off_an_object_that_has_just_been_sent(monkeypatch):
    def ask_after_the_look_at_the_size(fd):
        monkeypatch.undo()
        facts = os.fstat(fd)
        pendings.append(client.submit(b"x" * MB))
        return facts

    model, pendings = Echo(), []
    with serve(model) as server, server.client() as client:
        store = from_another_pid_namespace(server)._sender._store
        first = client.submit("wait")
        assert model.waits.wait(PATIENCE)
        file = store._file(1)
        monkeypatch.setattr(os, "fstat", ask_after_the_look_at_the_size)
        file.weights()
        model.may_go_on.set()
        assert [first.result(), pendings[0].result()] == ["wait", b"x" * MB]


def test_an_update_of_a_replaced_server_leaves_its_successor_alone():
    model, name = Echo(), unique_name()
    with serve(model, name=name, replace=True) as old, old.client() as client:
        far = from_another_pid_namespace(old)
        last = client.submit("wait")  # which keeps the old server going
        assert model.waits.wait(PATIENCE)
        with serve(Echo(), name=name, replace=True, clients=128) as new:
            before = allocated(new)
            with pytest.raises((Timeout, shm_ring.Closed)):
                far.update({"w": np.ones(MB, np.uint8)}, timeout=0.05)
            after = allocated(new)
            model.may_go_on.set()
            assert last.result() == "wait" and after == before
