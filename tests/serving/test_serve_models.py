"""What a model may be, what its dry runs catch, and the options that shape its batcher."""

import collections
import doctest
import os
import random
import threading

import numpy as np
import pytest
import torch
from serving.models import (
    DEVICES,
    ROW,
    Gate,
    assert_close,
    batchers,
    column,
    local,
    mlp,
    threaded,
    two_of,
)

import shm_ring

Step = collections.namedtuple("Step", "action value")


def test_the_docstring_example():
    names = {"serve": shm_ring.serve}
    (example,) = doctest.DocTestFinder().find(shm_ring.serve, "serve", globs=names)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


@pytest.mark.parametrize("device", DEVICES)
def test_nested_records_keep_their_dtypes_both_ways(device):
    def model(obs):
        assert obs["image"].dtype is torch.uint8 and obs["image"].device.type == device
        done, speed = obs["more"]
        return {"obs": obs, "step": Step(obs["image"].mT, speed.bfloat16()), "list": [~done]}

    example = {"image": np.zeros((2, 3), np.uint8), "more": (False, np.float16(0)), "none": ROW[:0]}
    image = np.arange(6).reshape(3, 2).T
    with threaded(model, example=example, device=device) as server:
        reply = server.client()({"none": [], "more": (True, 1.5), "image": image})
    np.testing.assert_array_equal(reply["obs"]["image"], image.astype(np.uint8), strict=True)
    np.testing.assert_array_equal(reply["step"].action, image.T)
    assert [type(each) for each in reply["obs"]["more"]] == [np.bool_, np.float16]
    assert reply["obs"]["none"].shape == (0,) and reply["list"] == (False,)
    assert type(reply["step"]) is Step
    assert (type(reply["step"].value), reply["step"].value) == (np.float32, 1.5)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_runs_without_gradients_and_may_take_them(device):
    def cubes(x):
        return (x**3).sum()

    def model(x):
        assert not torch.is_grad_enabled()
        with torch.enable_grad():
            leaf = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(cubes(leaf), leaf, create_graph=True)
        return slope, torch.func.vmap(torch.func.grad(cubes))(x)

    x = np.arange(8.0).reshape(2, 4)
    with threaded(model, rows=2, device=device) as server:
        assert_close(server.client()(x), [3 * x**2] * 2)


def explode(x):
    raise KeyError("no such layer")


FAILURES = {
    "raises": (explode, r"(?s)KeyError: 'no such layer'.*Traceback.*in explode"),
    "transposed": (lambda x: x.T, "batch-first"),
    "layers first": (lambda x: x.expand(2, -1, -1), "batch-first"),
    "reduced": (lambda x: x.sum(), "batch-first"),
    "squeezed": (lambda x: x[:, :1].squeeze(), "for 1 rows.*batch-first"),
    "pairwise": (lambda x: x @ x.T, "batch-first"),
    "one field": (lambda x: {"a": x, "b": x[:1]}, "field 'b'.*batch-first"),
    "strings": (lambda x: {"a": (x, x.numpy().astype(str))}, "output 'a.1' is an array of <U"),
    "numbers": (lambda x: x[:, 0].tolist(), "output '0' is float .a list is a tuple"),
    "nothing": (lambda x: None, "must return tensors.*NoneType"),
    "sparse": (lambda x: x.to_sparse(), "dense"),
    "exits": (lambda x: exit(3), "SystemExit"),
}


@pytest.mark.parametrize("case", FAILURES)
def test_a_failed_dry_run_says_why(case):
    model, message = FAILURES[case]
    with pytest.raises(shm_ring.RemoteError, match=message):
        threaded(model)


def test_a_failed_dry_run_names_the_example():
    with pytest.raises(shm_ring.RemoteError, match=r"dry run .* example=.*float64 \(4,\)"):
        shm_ring.serve(torch.nn.Linear(4, 2), example=np.zeros(4), in_process=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": lambda x, state: x, "state": ROW}, r"\(output, state\)"),
        ({"model": lambda x, state: (x, state.T), "state": ROW}, "state.*batch-first"),
        ({"model": torch.neg, "params": ROW}, "TypeError"),
        ({"factory": explode}, "in explode"),
        ({"factory": lambda device: 3}, "factory returned int"),
    ],
)
def test_other_failures_at_start_up(options, message):
    with pytest.raises(shm_ring.RemoteError, match=message):
        threaded(**options)


def test_a_batcher_process_reports_its_traceback_and_goes():
    with pytest.raises(shm_ring.RemoteError, match=r"(?s)ZeroDivisionError.*in <lambda>"):
        shm_ring.serve(lambda x: 1 / 0, example=ROW, device="cpu")
    assert not batchers()


def test_batchers_that_disagree_are_refused():
    widths = iter([2, 3])
    with pytest.raises(shm_ring.RemoteError, match="differ"):
        threaded(factory=lambda device: torch.nn.Linear(4, next(widths)), device=["cpu", "cpu"])


def test_an_unpicklable_model_names_the_ways_out_and_works_in_process():
    model = mlp()
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"factory=.*in_process=True"):
        shm_ring.serve(model, example=ROW, device="cpu")
    with threaded(model) as server:
        assert_close(server.client()(ROW), local(model, ROW))
        assert not batchers()


@pytest.mark.parametrize("device", DEVICES)
def test_a_function_brings_its_tensors_to_the_batchers_device(device):
    net = mlp()
    with shm_ring.serve(lambda x: net(x), example=ROW, device=device) as server:
        assert_close(server.client()(ROW + 1), local(net, ROW + 1))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [True, False], ids=["eval", "train"])
def test_eval_sets_the_mode_of_a_copy(mode, device):
    class Moody(torch.nn.BatchNorm1d):
        def forward(self, x):
            super().forward(x)
            return column(self.training, x), self.num_batches_tracked.expand(len(x))

    model = Moody(4).train(mode)
    with threaded(model, eval=mode, rows=2, device=device) as server:
        training, tracked = server.client()([ROW, ROW + 1])
    assert training[0] == (not mode)
    assert tracked[0] == (not mode), "the dry runs left a mark"
    assert model.training == mode and model.num_batches_tracked == 0 and model.weight.is_cpu


def introspect(device):
    built = (os.getpid(), random.random())

    def model(x):
        facts = {
            "built in": built[0],
            "built with": built[1],
            "pid": os.getpid(),
            "threads": torch.get_num_threads(),
            "tf32": torch.get_float32_matmul_precision() == "high",
            "draws": [torch.rand((), device=device).item(), np.random.rand(), random.random()],
        }
        return {key: column(value, x) for key, value in facts.items()}

    return model


def draws(seed, device):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        first = torch.rand((), device=device).item()
    return [first, np.random.RandomState(seed).rand(), random.Random(seed).random()]


@pytest.mark.parametrize("device", DEVICES)
def test_factory_seed_threads_and_precision_in_two_processes(device):
    torch.set_float32_matmul_precision("high")
    try:
        options = {"device": two_of(device), "seed": 5, "threads": 3}
        server = shm_ring.serve(factory=introspect, example=ROW, **options)
    finally:
        torch.set_float32_matmul_precision("highest")
    with server, server.client() as first, server.client() as second:
        for offset, reply in enumerate([first(ROW), second(ROW)]):
            assert reply["built in"] == reply["pid"] != os.getpid()
            assert (reply["threads"], reply["tf32"]) == (3, True)
            assert_close(reply["built with"], random.Random(5).random())
            assert_close(reply["draws"], draws(5 + offset, device))


def test_without_a_seed_batchers_build_alike_and_then_draw_apart():
    server = shm_ring.serve(factory=introspect, example=ROW, device=["cpu", "cpu"])
    with server, server.client() as first, server.client() as second:
        a, b = first(ROW), second(ROW)
    assert a["built with"] == b["built with"] and (a["draws"] != b["draws"]).all()
    assert a["threads"] == b["threads"] == 1


def test_in_process_leaves_the_callers_threads_and_generators_alone():
    def model(x):
        return column(torch.get_num_threads(), x)

    threads, generator, draw = torch.get_num_threads(), torch.get_rng_state(), random.getstate()
    with threaded(factory=lambda _: model, threads=threads + 1, device=["cpu"] * 2) as server:
        assert server.client()(ROW) == threads + 1
        assert torch.get_num_threads() == threads and torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), generator) and random.getstate() == draw


def test_a_batch_holds_whole_requests_up_to_max_batch():
    gate = Gate(torch.neg)
    with threaded(gate, example=0, rows=3, max_batch=5) as server:
        with gate.holding(server.client(), [0]):
            gate.sizes.clear()
            flights = [server.client().submit([i] * n) for i, n in enumerate([3, 2, 3, 3])]
        assert [p.result().tolist() for p in flights] == [[0] * 3, [-1] * 2, [-2] * 3, [-3] * 3]
        assert gate.sizes == [5, 3, 3]


def test_max_wait_holds_a_batch_for_a_client_that_was_active():
    with threaded(lambda x: column(len(x), x), max_wait=1000, check_batching=False) as server:
        first, second = server.client(), server.client()
        assert first(ROW) == 1
        pending = second.submit(ROW)
        with pytest.raises(shm_ring.Timeout):
            pending.result(timeout=0.1)
        assert (first(ROW), pending.result()) == (2, 2)
