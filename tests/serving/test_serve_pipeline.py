"""The pipeline on a device whose copies finish late, and proof that these tests can fail."""

import itertools
import threading

import numpy as np
import pytest
from serving import actors
from serving.late_device import LateDevice
from serving.models import ROW, Stamped, count, threaded

import shm_ring
from shm_ring.serving.batcher._stage import Stage

from support import FORK, PATIENCE, succeeds, wait_until


@pytest.fixture
def device(monkeypatch):
    return LateDevice(monkeypatch)


def overlap(server, device):
    """Leave a batch on the device in each stage."""
    device.running.clear()
    first = server.client().submit(1.0)
    wait_until(lambda: device.in_flight == 1)
    second = server.client().submit(2.0)
    wait_until(lambda: device.in_flight == 2)
    return first, second


def three_replies(device, **options):
    with threaded(lambda x: 10 * x, example=0.0, **options) as server:
        flights = [*overlap(server, device), server.client().submit(3.0)]
        device.running.set()
        return [pending.result(timeout=PATIENCE) for pending in flights]


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_two_batches_overlap_and_a_third_waits_for_a_buffer(device, cuda_graphs):
    assert three_replies(device, cuda_graphs=cuda_graphs) == [10, 20, 30]
    assert device.most_in_flight == 2


def test_reusing_a_buffer_early_would_be_caught(device, monkeypatch):
    # A stage takes three buffers here: requests, positions and replies. Both get the same first.
    allocate, calls, kept = device.host_buffer, itertools.count(), {}

    def shared(shape, dtype):
        fresh = allocate(shape, dtype)
        return fresh if next(calls) % 3 else kept.setdefault("requests", fresh)

    monkeypatch.setattr(device, "host_buffer", shared)
    assert np.isnan(three_replies(device)[0])


def test_reading_replies_early_would_be_caught(device, monkeypatch):
    monkeypatch.setattr(Stage, "replies", lambda stage: (stage._replies[0].numpy(), 0))
    with threaded(lambda x: 10 * x, example=0.0) as server:
        assert np.isnan(server.client()(1.0, timeout=PATIENCE))


def test_no_reply_leaves_before_its_copy_is_done(device):
    with threaded(lambda x: 10 * x, example=0.0) as server:
        flights = overlap(server, device)
        for pending in flights:
            with pytest.raises(shm_ring.Timeout):
                pending.result(timeout=0.05)
        device.running.set()
        assert [pending.result(timeout=PATIENCE) for pending in flights] == [10, 20]


def test_many_actors_keep_both_stages_busy(device):
    device.delay = 0.002
    with threaded(Stamped(size=1), max_batch=3) as server:
        target = actors.ask_own_questions
        crowd = [FORK.Process(target=target, args=(server.client(), me)) for me in range(8)]
        for actor in crowd:
            actor.start()
        assert [succeeds(actor) for actor in crowd] == [True] * 8
        assert device.most_in_flight == 2
        assert server.stats()["copy_time"] >= device.delay


def test_an_update_waits_for_the_batches_on_the_device(device):
    with threaded(Stamped(), example=0.0) as server:
        device.running.clear()
        policy = server.client()
        pending = policy.submit(1.0)
        wait_until(lambda: device.in_flight)
        sender = threading.Thread(target=server.update, args=(Stamped(1),))
        sender.start()
        sender.join(0.2)
        assert sender.is_alive()
        device.running.set()
        assert (*pending.result()["stamps"], policy.version) == (0, 0, 0)
        sender.join()
        assert (*policy(1.0)["stamps"], policy.version) == (1, 1, 1)


def test_an_error_in_one_batch_spares_the_one_on_the_device(device):
    def picky(x, state):
        assert (x >= 0).all(), "negative"
        return count(x, state)

    with threaded(picky, example=0.0, state=0.0) as server:
        device.running.clear()
        good, bad = server.client(), server.client()
        pending = good.submit(1.0)
        wait_until(lambda: device.in_flight)
        with pytest.raises(shm_ring.RemoteError, match="negative"):
            bad(-1.0, timeout=PATIENCE)
        device.running.set()
        assert (pending.result(), good(2.0), bad(5.0)) == (1, 3, 5)


@pytest.mark.parametrize("batches", [1, 2])
def test_a_ruined_device_fails_its_clients_and_ends_the_batcher(device, batches, monkeypatch):
    crashes = []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    with threaded(Stamped(), example=0.0) as server:
        device.running.clear()
        flights = overlap(server, device) if batches == 2 else [server.client().submit(1.0)]
        wait_until(lambda: device.in_flight == batches)
        device.is_ruined = True
        device.running.set()
        for pending in flights:
            with pytest.raises(shm_ring.RemoteError, match="device-side assert"):
                pending.result(timeout=PATIENCE)
        with pytest.raises(shm_ring.PeerDied, match="batcher"):
            server.client()(ROW[0], timeout=PATIENCE)
        with pytest.raises(shm_ring.PeerDied):
            server.update(Stamped(1))
        assert "device-side assert" in str(wait_until(lambda: crashes)[0].exc_value)
