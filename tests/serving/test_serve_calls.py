"""Arguments, methods, ragged fields, many calls and bad requests, on each back end."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from serving.models import CUDA, Gate

import shm_ring
from shm_ring import Args, Ragged

BACKENDS = {
    "numpy": {"backend": "numpy"},
    "cpu": {"device": "cpu"},
    "padded": {"device": "cpu", "cuda_graphs": True, "max_batch": 4},
    "cuda": {"device": "cuda"},
    "graphs": {"device": "cuda", "cuda_graphs": True, "max_batch": 4},
}
EAGER = ["numpy", "cpu", CUDA]


@pytest.fixture(params=[*EAGER, "padded", pytest.param("graphs", marks=pytest.mark.cuda)])
def backend(request):
    return request.param


def serve(backend, model, **options):
    return shm_ring.serve(model, **{"in_process": True, **BACKENDS[backend], **options})


class Network:
    """Works on arrays and tensors alike."""

    def __call__(self, obs, *, legal):
        return obs * legal

    def value(self, obs):
        return obs.sum(1)

    def expand(self, hidden, action):
        return {"hidden": hidden + action[:, None], "reward": -action}


def test_arguments_and_methods(backend):
    obs = np.arange(3.0)
    methods = {"value": obs, "expand": Args(obs, 0)}
    with serve(backend, Network(), example=Args(obs, legal=obs > 0), methods=methods) as server:
        client = server.client()
        network = pickle.loads(pickle.dumps(client.methods))
        flights = [
            (client.submit(obs + i, legal=[0, 1, 1]), network.expand.submit(obs, i))
            for i in range(9)
        ]
        for i, (plain, expanded) in enumerate(flights):
            assert plain.result().tolist() == [0, 1 + i, 2 + i]
            np.testing.assert_equal(expanded.result(), {"hidden": obs + i, "reward": -i})
        assert (network.value(obs), network(obs, legal=[1, 0, 1]).sum()) == (3, 2)


def test_state_belongs_to_the_plain_call(backend):
    class Counter:
        def __call__(self, step, *, gain, state):
            return state + step * gain, state + step * gain

        def double(self, x):
            return 2 * x

    with serve(
        backend, Counter(), example=Args(0, gain=1), state=0, methods={"double": 0}
    ) as server:
        client = server.client()
        assert [client(1, gain=5), client.methods.double(4), client(2, gain=1)] == [5, 8, 7]


def test_methods_share_one_copy_of_the_weights():
    class Twofold(torch.nn.Linear):
        def negated(self, x):
            return -self(x)

    options = {"methods": {"forward": [0.0], "negated": [0.0]}, "device": "cpu"}
    with shm_ring.serve(Twofold(1, 1, bias=False).double(), **options) as server:
        server.update({"weight": np.array([[3.0]])})
        served = server.client().methods
        assert (served.forward([2]), served.negated([2])) == (6, -6)


@pytest.mark.parametrize(
    ("methods", "message"),
    [({"policy": 0}, "a Network, has no method 'policy'"), ({"value": 0}, r"methods\['value'\]")],
)
def test_a_method_that_cannot_be_served_is_named(methods, message):
    with pytest.raises(shm_ring.RemoteError, match=message):
        serve("numpy", Network(), methods=methods)


def test_ragged_requests_are_padded_and_their_replies_trimmed(backend):
    def model(ids, mask):
        return {
            "each": 2 * ids,
            "total": (ids * mask).sum(1),
            "width": mask[:, 0] * 0 + ids.shape[1],
        }

    example = Args(Ragged(np.int64(3), max=11, pad=-7), mask=Ragged(np.int64(1), max=11))
    with serve(backend, model, example=example, check_batching=False) as server:
        client, lengths = server.client(), [0, 11, 1, 5, 3, 9, 2]
        flights = [client.submit(list(range(n)), mask=[1] * n) for n in lengths]
        for length, pending in zip(lengths, flights, strict=True):
            reply = pending.result()
            assert reply["each"].tolist() == list(range(0, 2 * length, 2))
            assert reply["total"] == sum(range(length))
            assert max(length, 1) <= reply["width"] <= 11
            assert reply["width"] in (1, 2, 4, 8, 11) or not BACKENDS[backend].get("cuda_graphs")
        with pytest.raises(shm_ring.SpecError, match="11"):
            client([0] * 12, mask=[1] * 12)


@pytest.mark.parametrize(
    "output",
    [lambda x: x[:, :, None] * x[:, None], lambda x: x[:, 1:], lambda x: np.stack([x, x], 1)],
    ids=["attention", "shifted", "third axis"],
)
def test_any_other_dependence_on_the_length_is_refused_by_its_path(output):
    with pytest.raises(shm_ring.RemoteError, match=r"'odd\.0' depends on the request's length"):
        serve("numpy", lambda x: {"fine": x, "odd": (output(x),)}, example=Ragged(0.0, max=8))


@pytest.mark.parametrize("width", [5, 8])
def test_a_width_that_happens_to_be_a_dry_runs_length_is_not_trimmed(width):
    with serve("numpy", lambda x: np.ones((len(x), width)), example=Ragged(0, max=8)) as server:
        assert server.client()([1, 2]).shape == (width,)


@pytest.mark.parametrize("backend", EAGER)
def test_text_reaches_the_model_as_a_list(backend):
    def model(texts, blobs, scale):
        assert type(texts) is type(blobs) is list
        sums = [sum(map(ord, text)) + sum(blob) for text, blob in zip(texts, blobs, strict=True)]
        return np.array(sums), 2 * scale

    example = Args(Ragged(str, max=64), Ragged(bytes, max=4), 1.0)
    with serve(backend, model, example=example) as server:
        for text in "", "naïve\0", "\ud800\N{SNOWMAN}":
            assert server.client()(text, b"\0\xff", 4) == (sum(map(ord, text)) + 255, 8)


def test_threads_and_tasks_share_one_client(backend):
    async def ask(client):
        return await asyncio.gather(*(client.acall(i) for i in range(300)))

    with serve(backend, lambda x: 3 * x, example=0, clients=1) as server, server.client() as client:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(client, range(300))) == list(range(0, 900, 3))
        assert asyncio.run(ask(client)) == list(range(0, 900, 3))


@pytest.mark.parametrize("backend", EAGER)
def test_bad_requests_fail_alone_and_the_others_step_once(backend):
    def model(x, state, params):
        is_bad = bool((x < 0).any())
        x *= params  # so that a rerun which did not gather afresh would show
        state += x
        params += 1
        assert not is_bad, "negative"
        return state, state

    gate, requests = Gate(model), [[1, 2], [3], [4, -5], [6], [-7], [8, 9], [10]]
    with serve(backend, gate, example=0, state=100, params=2, rows=2) as server:
        clients = [server.client() for _ in requests]
        with gate.holding(server.client(), [0]):
            flights = [client.submit(rows) for client, rows in zip(clients, requests, strict=True)]
        for client, rows, pending in zip(clients, requests, flights, strict=True):
            expected = [100] * len(rows)
            if min(rows) < 0:
                with pytest.raises(shm_ring.RemoteError, match="negative"):
                    pending.result()
            else:
                expected = [100 + 2 * row for row in rows]
                assert pending.result().tolist() == expected
            assert client.get_state().tolist()[: len(rows)] == expected
        assert (server.stats()["requests"], server.stats()["errors"]) == (8, 2)
        assert 10 in gate.sizes


def test_a_model_that_needs_a_least_length_is_served_and_a_shorter_request_fails():
    def loudest(wave):
        return np.lib.stride_tricks.sliding_window_view(wave, 40, axis=1).sum(2).max(1)

    with serve("numpy", loudest, example=Ragged(0.0, max=1000)) as server:
        assert server.client()(np.ones(70)) == 40
        with pytest.raises(shm_ring.RemoteError, match="window"):
            server.client()(np.ones(7))
