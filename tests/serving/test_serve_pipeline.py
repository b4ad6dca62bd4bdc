"""What the simulator alone can show: the order and number of the CUDA back end's calls."""

import contextlib
import math
import re
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from serving.models import ROW, Stamped, assert_close, count, local, mlp, threaded

import shm_ring
from shm_ring.serving.backends import _cuda, _cuda_graphs, _cuda_stage
from shm_ring.serving.batcher import _pipeline

from support import PATIENCE, wait_until

pytestmark = pytest.mark.simulator
both_ways = pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "graphs"])


def on_gpu(model, **options):
    return threaded(model, **{"example": 0.0, "device": "cuda", "max_batch": 2, **options})


def overlap(server, machine):
    """Leave a batch in each stage, on a device that stands still."""
    machine.running.clear()
    flights = []
    for number in 1, 2:
        flights.append(server.client().submit(number))
        wait_until(lambda: len(machine.pending["uploads"]) == len(flights))
    return flights


@both_ways
def test_a_batch_is_uploaded_while_another_runs_and_a_third_waits(machine, cuda_graphs):
    with on_gpu(lambda x: 10 * x, cuda_graphs=cuda_graphs) as server:
        flights = [*overlap(server, machine), server.client().submit(3)]
        for pending in flights:
            with pytest.raises(shm_ring.Timeout):
                pending.result(timeout=0.05)
        assert len(machine.pending["uploads"]) == 2
        machine.running.set()
        assert [pending.result(timeout=PATIENCE) for pending in flights] == [10, 20, 30]


def test_with_graphs_a_batch_makes_three_calls_whatever_its_records(machine):
    def model(obs, state, params):
        total = state["sum"] + obs["image"].sum((1, 2)) * params + obs["more"][0]
        return {"total": total, "same": (obs["more"][1],)}, {"sum": total, "n": state["n"] + 1}

    example = {"image": np.ones((3, 3), np.uint8), "more": (0.5, ROW)}
    options = {"state": {"sum": 0.0, "n": 0}, "params": 2.0, "rows": 3, "max_batch": 4}
    with on_gpu(model, example=example, cuda_graphs=True, **options) as server:
        clients = [server.client() for _ in range(4)]
        machine.calls.clear()
        for step in range(1, 31):
            flights = [client.submit([example] * 3) for client in clients]
            for client, pending in zip(clients, flights, strict=True):
                assert_close(pending.result()["total"], [18.5 * (2 - step % 2)] * 3)
                client.reset([step % 2 == 0] * 3)
        batches = server.stats()["batches"]
        assert sorted(machine.calls) == sorted(["copy", "replay", "query"] * batches)


@both_ways
def test_it_spins_for_a_batch_that_is_due_and_otherwise_sleeps(machine, cuda_graphs, monkeypatch):
    asked, is_done = [], machine.is_done
    monkeypatch.setattr(
        machine, "is_done", lambda *a: asked.append(time.monotonic()) or is_done(*a)
    )
    with on_gpu(torch.neg, cuda_graphs=cuda_graphs) as server, server.client() as policy:
        machine.running.clear()
        pending = policy.submit(1)
        wait_until(lambda: asked and asked[-1] > asked[0] + 0.5)
        machine.running.set()
        assert pending.result() == -1
        late = [moment for moment in asked if moment > asked[0] + 0.1]
        assert len(late) < 200  # a spin would ask some 100,000 times
        asked.clear()
        time.sleep(0.1)
        assert not asked


def test_where_sleeps_are_slow_it_takes_none_that_would_outlast_the_batch(machine, monkeypatch):
    slow = types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda t: time.sleep(t + 0.02))
    monkeypatch.setattr(_pipeline, "time", slow)
    pauses, patience = [], _pipeline.Pipeline._patience

    def recorded(pipeline):
        pauses.append(patience(pipeline))
        return pauses[-1]

    monkeypatch.setattr(_pipeline.Pipeline, "_patience", recorded)
    machine.delay = 0.003
    with on_gpu(torch.neg) as server, server.client() as policy:
        assert [policy(number) for number in range(20)] == [-number for number in range(20)]
    assert pauses and not [pause for pause in pauses if 0 < pause < 0.01]


@both_ways
def test_an_update_waits_for_the_batches_on_the_device(machine, cuda_graphs):
    with on_gpu(Stamped(size=9), cuda_graphs=cuda_graphs) as server:
        flights = overlap(server, machine)
        sender = threading.Thread(target=server.update, args=(Stamped(1, size=9),))
        sender.start()
        sender.join(0.2)
        assert sender.is_alive()
        machine.running.set()
        assert [pending.result()["stamps"].tolist() for pending in flights] == [[0, 0]] * 2
        sender.join()
        with server.client() as policy:
            assert (*policy(1.0)["stamps"], policy.version) == (1, 1, 1)


def test_an_error_in_one_batch_spares_the_one_on_the_device(machine):
    failing = threading.Event()

    def picky(x, state):
        assert not failing.is_set(), "not now"
        return count(x, state)

    with on_gpu(picky, state=0.0) as server:
        machine.running.clear()
        good, bad = server.client(), server.client()
        pending = good.submit(1.0)
        wait_until(lambda: machine.pending["downloads"])
        failing.set()
        refused = bad.submit(7.0)
        wait_until(lambda: len(machine.pending["uploads"]) == 2)
        machine.running.set()
        with pytest.raises(shm_ring.RemoteError, match="not now"):
            refused.result()
        failing.clear()
        assert (pending.result(), good(2.0), bad(5.0)) == (1, 3, 5)


@both_ways
def test_a_ruined_device_fails_both_batches_and_ends_the_server(machine, cuda_graphs, monkeypatch):
    crashes = []
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    with on_gpu(Stamped(size=9), cuda_graphs=cuda_graphs) as server:
        flights = overlap(server, machine)
        machine.is_ruined = True
        machine.running.set()
        for pending in flights:
            with pytest.raises(shm_ring.RemoteError, match="device-side assert"):
                pending.result(timeout=PATIENCE)
        wait_until(lambda: crashes)
        for call in lambda: server.client()(0), lambda: server.update(Stamped(1, size=9)):
            with pytest.raises(shm_ring.PeerDied, match="device-side assert"):
                call()


@both_ways
def test_close_waits_for_the_device(machine, cuda_graphs):
    threads = threading.active_count()
    server = on_gpu(torch.neg, cuda_graphs=cuda_graphs)
    machine.delay = math.inf  # no query finds the batch done, so only a wait can end it
    server.client().submit(1)
    wait_until(lambda: machine.pending["downloads"])
    server.close(timeout=0)
    wait_until(lambda: threading.active_count() <= threads)
    assert not any(machine.pending.values())


def is_all_well(machine):
    """Go through every ordering that the back end depends on."""
    replies, expected = [], []
    with contextlib.suppress(shm_ring.Error, AssertionError):
        for cuda_graphs in False, True:
            with on_gpu(mlp(0).to("cuda"), example=ROW, cuda_graphs=cuda_graphs) as server:
                for seed in range(3):
                    machine.running.clear()
                    flights = []
                    for value in range(3):
                        flights.append(server.client().submit(ROW + value))
                        time.sleep(0.03)
                    machine.running.set()
                    replies += [pending.result(timeout=PATIENCE) for pending in flights]
                    expected += [local(mlp(seed), ROW + value) for value in range(3)]
                    server.update(mlp(seed + 1))
        assert_close(replies, expected)
        return not machine.races()
    machine.races()
    return False


WAITS = [
    pytest.param((str(file), number), id=f"{file.stem}{match[0][:-1]}")
    for file in sorted(Path(_cuda.__file__).parent.glob("*.py"))
    for number, line in enumerate(file.read_text().splitlines(), 1)
    if (match := re.search(r"(?<!self)\.(wait_event|wait_stream|query|synchronize)\(", line))
]


def test_all_is_well_with_every_wait_in_place(machine):
    assert len(WAITS) >= 5 and is_all_well(machine)


@pytest.mark.parametrize("wait", WAITS)
def test_without_any_one_wait_it_is_not(machine, wait):
    machine.skipped_wait = wait
    assert not is_all_well(machine)


def test_nor_if_a_graph_is_replayed_before_the_last_is_done(machine, monkeypatch):
    monkeypatch.setattr(_cuda_graphs.GraphStage, "is_serial", False)
    assert not is_all_well(machine)


def test_nor_if_both_stages_have_the_same_pinned_memory(machine, monkeypatch):
    made, pinned = {}, _cuda_stage._pinned
    monkeypatch.setattr(_cuda_stage, "_pinned", lambda size: made.setdefault(size, pinned(size)))
    assert not is_all_well(machine)
