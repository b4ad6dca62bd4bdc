"""`example=object` and `returns=object`: requests and replies that are any objects."""

import asyncio
import dataclasses
import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import shm_ring
from shm_ring import Ragged, RemoteError, SpecError, Timeout, serve

from support import PATIENCE, running, succeeds, unique_name, wait_until

MB = 1 << 20


@dataclasses.dataclass
class Box:
    label: str
    corners: np.ndarray


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def obey(requests):
    """Echoes, apart from a few words."""
    if "hang" in [each for each in requests if isinstance(each, str)]:
        time.sleep(0.3)
    return list(map(answer, requests))


def answer(request):
    if not isinstance(request, str):
        return request
    if request == "raise":
        raise ValueError("as asked")
    if request == "large":
        return bytes(8 * MB)
    return {"lock": threading.Lock(), "unloadable": Unloadable()}.get(request, request)


@contextmanager
def echo(**options):
    with serve(obey, example=object, backend="numpy", **options) as server:
        yield server


def allocated(server):
    return os.stat(f"/dev/shm/shm_ring.{server.name}").st_blocks * 512


def outcomes(client, requests):
    """The requests wait behind a slow one, and so share a batch."""
    slow = client.submit("hang")
    time.sleep(0.05)
    found = []
    for pending in [client.submit(each) for each in requests]:
        try:
            found.append(pending.result(timeout=PATIENCE))
        except RemoteError as error:
            found.append(error)
    assert slow.result() == "hang"
    return found


def test_any_object_comes_back_as_it_went():
    with echo() as server, server.client() as client:
        for value in None, 3, "text", b"", (1, [2.5, {"a": None}]), {1, 2}, ValueError, 10**30:
            assert client(value) == value
        box = client(Box("cat", np.arange(4.0)))
        assert (box.label, box.corners.tolist()) == ("cat", [0, 1, 2, 3])
        assert box.corners.flags.writeable
        assert asyncio.run(client.acall({"a": 1})) == {"a": 1}
        assert server.stats()["batching"] == {"": "any"}


def test_sizes_on_both_sides_of_a_slots_room_arrive_whole_and_give_their_memory_back():
    generator = random.Random(0)
    sizes = [room + more for room in (16 << 10, 128 << 10) for more in range(-24, 3)]
    requests = [generator.randbytes(size) for size in [*sizes, MB, 20 * MB, 0]]
    with echo(in_process=True) as server, server.client() as client:
        assert all(client(each) == each for each in requests)
        assert allocated(server) < 2 * MB
        requests *= 4
        generator.shuffle(requests)
        assert [each.result() for each in list(map(client.submit, requests))] == requests
        assert allocated(server) < 20 * MB


def test_an_object_that_cannot_cross_fails_only_its_own_call():
    with echo(in_process=True) as server, server.client() as client:
        with pytest.raises(TypeError, match="pickle"):
            client(threading.Lock())
        found = outcomes(client, [1, Unloadable(), 2, "lock", "unloadable", 3])
        assert server.stats()["batches"] == 2
        assert [found[0], found[2], found[5]] == [1, 2, 3]
        assert "the request cannot be unpickled" in str(found[1])
        assert "the reply cannot be pickled" in str(found[3])
        assert "the reply cannot be unpickled" in str(found[4])
        *good, bad = outcomes(client, [1, bytes(MB), 3, "raise"])
        assert good == [1, bytes(MB), 3] and "as asked" in str(bad)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda requests: requests * 2, "it got 1 and returned 2"),
        (lambda requests: None, "got NoneType"),
        (lambda requests: {"boxes": requests}, "got dict"),
        (lambda requests: "a", "got str"),
    ],
)
def test_the_wrong_number_of_replies_is_named(model, message):
    server = serve(model, example=object, backend="numpy", in_process=True)
    with server, pytest.raises(RemoteError, match=message):
        server.client()("a")


@pytest.mark.parametrize("container", [tuple, iter, np.array])
def test_the_replies_may_be_in_any_sequence(container):
    with serve(container, example=object, backend="numpy", in_process=True) as server:
        assert server.client()(7) == 7


def test_a_typed_request_gets_an_object():
    def spell(texts):
        return [{"words": text.split()} for text in texts]

    options = {"returns": object, "backend": "numpy", "in_process": True}
    with serve(spell, example=Ragged(str, max=64), **options) as server:
        assert server.client()("a b") == {"words": ["a", "b"]}
        assert server.stats()["batching"] == {"": "any"}
        with pytest.raises(SpecError):
            server.client()(3)
    with pytest.raises((RemoteError, SpecError), match="one reply for each request"):
        serve(lambda x: [1], example=0.0, **options)


def test_objects_that_depend_on_the_batch_are_computed_alone():
    def shares(x):
        return [{"share": float(each)} for each in x / (1 + abs(x).sum())]

    with serve(shares, example=0.0, returns=object, backend="numpy", in_process=True) as server:
        assert server.stats()["batching"] == {"": "alone"}
        pendings = list(map(server.client().submit, [1, 3]))
        assert [each.result()["share"] for each in pendings] == [0.5, 0.75]


def test_methods_may_mix_objects_and_arrays():
    class Model:
        def __call__(self, x):
            return 2 * x

        def lengths(self, requests):
            return list(map(len, requests))

    with serve(Model(), example=0.0, methods={"lengths": object}, backend="numpy") as server:
        client = server.client()
        assert client(2) == 4 and client.methods.lengths({1: 2}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": 2}, "no rows="),
        ({"state": 0.0}, "state= needs"),
        ({"params": 0.0}, "params= needs"),
        ({"batch_sizes": [2]}, "batch_sizes= needs"),
        ({"returns": list}, "returns must be"),
    ],
)
def test_options_that_objects_cannot_have_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message), echo(**options):
        pass


@pytest.mark.cuda
def test_tensors_go_by_value_and_replies_come_on_the_cpu():
    import torch

    class Detector(torch.nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            return [{"scores": row, "best": int(row.argmax())} for row in scores]

        def on_the_device(self, requests):
            return [each.add_(1).to(self.weight.device) for each in requests]

    model, x = Detector(3, 2), torch.arange(3.0)
    options = {"returns": object, "methods": {"on_the_device": object}, "device": "cuda"}
    with serve(model, example=x, **options) as server:
        client = server.client()
        reply = client(x)
        torch.testing.assert_close(reply["scores"], model(x[None])[0]["scores"].detach())
        for request in torch.ones(2).share_memory_(), torch.ones(2, requires_grad=True) * 1:
            reply = client.methods.on_the_device(request)
            assert reply.is_cpu and reply.tolist() == [2, 2] and request.tolist() == [1, 1]


def test_a_queue_in_a_request_works_even_if_its_batch_is_run_again():
    def stream(requests):
        if "raise" in requests:
            raise ValueError
        for each in requests:
            time.sleep(0.3) if each == "hang" else each.put("token")
        return [each if each == "hang" else None for each in requests]

    with serve(stream, example=object, backend="numpy") as server, server.client() as client:
        tokens = shm_ring.Queue()
        assert outcomes(client, [tokens, "raise"])[0] is None
        assert tokens.get(timeout=PATIENCE) == "token"


def test_a_request_that_never_runs_keeps_no_descriptor():
    here, there = multiprocessing.Pipe()
    with here, there, echo() as server, server.client() as client:
        client(there).close()
        wait_until(lambda: not multiprocessing.resource_sharer._resource_sharer._cache)
        time.sleep(0.05)
        before = psutil.Process().num_fds()
        slow = client.submit("hang")
        time.sleep(0.05)
        for _ in range(5):
            with pytest.raises(Timeout):
                client(there, timeout=0.005)
        slow.result()
        assert psutil.Process().num_fds() <= before


def ask_for_much_and_die(client):
    client.submit("hang")
    pendings = [client.submit(each) for each in (bytes(8 * MB), "large")]
    assert not pendings[0].done()
    os.kill(os.getpid(), signal.SIGKILL)


def test_large_objects_that_nobody_waits_for_are_freed():
    with echo() as server, server.client() as client:
        with running(ask_for_much_and_die, client) as process:
            process.join(PATIENCE)
        wait_until(lambda: server.stats()["requests"] == 3)
        wait_until(lambda: allocated(server) < 2 * MB)
        for request in "large", bytes(8 * MB):
            client.submit(request)  # and dropped
        wait_until(lambda: server.stats()["requests"] == 5)
        assert client(1) == 1
        assert allocated(server) < 2 * MB


def echo_many(client, seed):
    generator = random.Random(seed)
    for _ in range(150):
        request = generator.randbytes(generator.choice([10, 50_000, 400_000]))
        assert client(request, timeout=PATIENCE) == request


def test_a_killed_batcher_loses_no_object():
    with echo(restart=True) as server:
        client = server.client()
        with running(echo_many, client, 1) as one, running(echo_many, client, 2) as other:
            wait_until(lambda: server.stats()["requests"] > 20)
            os.kill(server.pids[0], signal.SIGKILL)
            assert succeeds(one) and succeeds(other)
        wait_until(lambda: allocated(server) < 2 * MB)


def test_a_takeover_loses_no_object():
    name = unique_name()
    with (
        echo(name=name, replace=True) as old,
        running(echo_many, shm_ring.connect(name), 1) as process,
    ):
        wait_until(lambda: old.stats()["requests"] > 5)
        with echo(name=name, replace=True, in_process=True):
            assert succeeds(process)
