"""`serve`'s arguments, and the `Server` that it returns."""

import errno
import gc
import os
import pickle
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from serving.models import ROW, Gate, mlp, threaded

import shm_ring

from support import PATIENCE, python, run, segments, unique_name, wait_until

BAD_ARGUMENTS = [
    ({"model": None}, TypeError, "model or factory="),
    ({"factory": mlp}, TypeError, "model or factory="),
    ({"model": "net.pt"}, TypeError, "model must be callable"),
    ({"model": None, "factory": 3}, TypeError, "factory must be callable"),
    ({"device": "cuda:99"}, ValueError, "'cuda:99' is not there"),
    ({"device": ["cpu", "cuda:99"]}, ValueError, "'cuda:99' is not there"),
    ({"device": "gpu"}, ValueError, "device"),
    ({"device": "meta"}, ValueError, "device"),
    ({"device": None}, ValueError, "device"),
    ({"device": []}, ValueError, "device"),
    ({"clients": 0}, ValueError, "clients"),
    ({"clients": 10**9}, ValueError, "clients"),
    ({"rows": 0}, ValueError, "rows"),
    ({"rows": 1.5}, TypeError, "rows"),
    ({"rows": 8, "max_batch": 4}, ValueError, "max_batch"),
    ({"max_wait": -1}, ValueError, "max_wait"),
    ({"name": "a/b"}, ValueError, "name"),
    ({"seed": -1}, ValueError, "seed"),
    ({"seed": "one"}, TypeError, "seed"),
    ({"threads": 0}, ValueError, "threads"),
    ({"example": np.zeros(2, object)}, shm_ring.SpecError, "example"),
    ({"example": np.zeros(2, np.longdouble)}, shm_ring.SpecError, "example"),
    ({"state": {}}, shm_ring.SpecError, "state"),
    ({"example": None}, TypeError, "example=.*methods="),
    ({"backend": "jax"}, ValueError, "backend must be"),
    ({"backend": "numpy", "device": "cuda"}, ValueError, "backend='numpy', device"),
    ({"backend": "numpy", "cuda_graphs": True}, ValueError, "cuda_graphs"),
    ({"restart": True, "in_process": True}, ValueError, "restart=True.*in_process"),
    ({"methods": ["value"]}, TypeError, "methods must map"),
    ({"example": None, "methods": {"abs": 0}, "state": 0}, TypeError, "state=.*example="),
    ({"example": shm_ring.Args(0, state=0), "state": 0}, shm_ring.SpecError, "'state' is taken"),
    ({"example": shm_ring.Args(0, timeout=0)}, shm_ring.SpecError, "timeout"),
    ({"example": shm_ring.Ragged(str, max=9), "cuda_graphs": True}, ValueError, "text"),
    ({"model": torch.nn.Sequential(torch.nn.LazyLinear(2))}, shm_ring.SpecError, "'0.weight'"),
    ({"model": torch.nn.Linear(4, 2, device="meta")}, shm_ring.SpecError, "'weight'.*meta"),
    ({"params": "theta"}, shm_ring.SpecError, "params"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_ARGUMENTS)
def test_a_bad_argument_is_refused_by_name_before_anything_starts(
    arguments, error, message, monkeypatch
):
    monkeypatch.delattr("shm_ring.serving.owner._group.WorkerGroup.start")
    with pytest.raises(error, match=message):
        shm_ring.serve(**{"model": torch.neg, "example": ROW, **arguments})


def test_only_serve_makes_a_server():
    with pytest.raises(TypeError, match="serve"):
        shm_ring.Server()


def test_serve_is_imported_without_torch_and_asks_for_it():
    script = """
        import sys
        from shm_ring import Server, serve
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            serve(abs, example=0)
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "pip install torch" in run(python(script)).stdout


def test_auto_is_cuda_if_there_is_one():
    with threaded(lambda x: torch.full_like(x, x.is_cuda), example=0, device="auto") as server:
        assert server.client()(0) == torch.cuda.is_available()


def test_servers_live_side_by_side_and_keep_their_names():
    name = unique_name()
    with threaded(torch.neg, example=0, name=name) as first:
        with threaded(torch.square, example=0, device=torch.device("cpu")) as second:
            assert (first.client()(3), second.client()(3)) == (-3, 9)
        with pytest.raises(shm_ring.SegmentError) as caught:
            threaded(torch.square, example=0, name=name)
        assert caught.value.errno == errno.EEXIST
        assert (first.name, first.client()(3)) == (name, -3)


def test_clients_limits_the_seats():
    with (
        threaded(lambda x, params: -x, clients=1, params=0.0) as server,
        server.client(),
        pytest.raises(shm_ring.NoSeat, match="clients="),
    ):
        server.client()(ROW)


def test_after_close_everything_raises_closed():
    server = threaded(mlp())
    policy, copy = server.client(), pickle.loads(pickle.dumps(server))
    policy(ROW)
    server.close()
    server.close()
    for use in server.client, server.stats, server.__enter__:
        with pytest.raises(shm_ring.Closed):
            use()
    for use, argument in (policy, ROW), (server.update, mlp()), (copy.update, mlp()):
        with pytest.raises(shm_ring.Closed):
            use(argument)


def test_close_wakes_a_waiting_client():
    gate = Gate(torch.neg)
    with threaded(gate) as server, gate.holding(server.client(), ROW) as pending:
        server.close()
        with pytest.raises(shm_ring.Closed):
            pending.result(timeout=PATIENCE)


def test_a_closed_server_leaves_no_thread_descriptor_mapping_or_model():
    def factory(device):
        model = mlp()
        models.append(weakref.ref(model))
        return model

    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            mappings = sum("/dev/shm/" in line for line in maps)
        return np.array([len(os.listdir("/proc/self/fd")), mappings, threading.active_count()])

    models, before = [], held()
    for _ in range(3):
        with threaded(factory=factory) as server, server.client() as policy:
            policy(ROW)
            server.update(mlp())
    wait_until(lambda: (held() <= before).all() and not any(ref() for ref in models))


def test_a_dropped_server_lasts_as_long_as_its_clients():
    before = segments()
    policy = threaded(torch.neg, example=0).client()
    gc.collect()
    assert policy(1) == -1
    del policy
    gc.collect()
    assert segments() == before


def test_stats():
    def slow(x):
        time.sleep(0.01)
        return x

    gate = Gate(slow)
    with threaded(gate, example=0, rows=2) as server:
        assert [key for key, value in server.stats().items() if value] == ["batching"]
        clients = [server.client() for _ in range(4)]
        with gate.holding(clients[0], [1]):
            flights = [client.submit([1, 2]) for client in clients[1:]]
        for pending in flights:
            pending.result()
        clients.pop().close()
        stats = server.stats()
    times = [stats.pop(key) for key in ("queue_time", "copy_time", "forward_time")]
    assert 0.01 <= stats.pop("latency_p50") <= stats.pop("latency_p99") < PATIENCE
    assert stats == {
        "requests": 4,
        "rows": 7,
        "batches": 2,
        "mean_batch": 3.5,
        "batch_sizes": {1: 1, 6: 1},
        "clients_attached": 1,
        "clients_lost": 0,
        "version": 0,
        "errors": 0,
        "restarts": 0,
        "batching": {"": "any"},
    }
    assert times[0] > 0.005 and times[1] > 0 and 0.01 <= times[2] < PATIENCE
