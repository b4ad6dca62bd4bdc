"""Dotted names in `methods=`, and methods with no arguments."""

import asyncio
import pickle

import numpy as np
import pytest
import torch

import shm_ring
from shm_ring import Args


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x

    def inverse(self, x):
        return x / self.factor


class Parts:
    def __init__(self):
        self.double, self.heads, self.by_name = Scale(2), [Scale(3), Scale(4)], {"five": Scale(5)}
        self.count = np.zeros(2, np.int64)

    def tick(self):
        self.count += 1
        return {"count": self.count, "size": 7, "nothing": None}


def serve(model, **options):
    return shm_ring.serve(model, backend="numpy", **options)


def test_dotted_names_are_reached_as_on_the_model():
    names = ["double", "double.inverse", "heads.1", "heads.0.inverse", "by_name.five"]
    with serve(Parts(), methods=dict.fromkeys(names, 0.0)) as server:
        model = pickle.loads(pickle.dumps(server.client().methods))
        assert (model.double(3), model.double.inverse(3)) == (6, 1.5)
        assert (model.heads[1](1), model.heads[0].inverse(6), model.by_name["five"](1)) == (4, 2, 5)
        assert pickle.loads(pickle.dumps(model.heads))[1].submit(2).result() == 8
        with pytest.raises(AttributeError, match=r"no method 'double\.forward'"):
            model.double.forward(1)
        with pytest.raises(TypeError, match=r"no method 'heads\.0'"):
            model.heads[0](1)


@pytest.mark.parametrize("name", ["double.missing", "heads.2", "missing.inverse", "double.factor"])
def test_a_dotted_name_that_leads_to_no_method_is_refused(name):
    with pytest.raises(shm_ring.RemoteError, match=f"has no method '{name}'"):
        serve(Parts(), methods={name: 0.0}, in_process=True)


@pytest.mark.parametrize("rows", [None, 3])
def test_a_method_with_no_arguments_runs_for_each_call(rows):
    with serve(Parts(), methods={"tick": Args()}, rows=rows, max_wait=0.05) as server:
        tick = server.client().methods.tick
        first = tick()
        assert (first["count"].shape, first["size"], first["nothing"]) == ((2,), 7, None)
        replies = [pending.result() for pending in [tick.submit() for _ in range(5)]]
        replies.append(asyncio.run(tick.acall(timeout=20)))
        assert [(reply["count"] - first["count"])[0] for reply in replies] == [1, 2, 3, 4, 5, 6]
        with pytest.raises(TypeError, match="expected 0 positional"):
            tick(1)


class Prior(torch.nn.Sequential):
    def sample(self):
        return self[0].weight + torch.randn(2, 4)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_torch_module_with_both(cuda_graphs):
    model, x = Prior(torch.nn.Linear(4, 2)), np.ones(4, np.float32)
    methods = {"0.forward": x, "sample": Args()}
    options = {"device": "cpu", "in_process": True, "cuda_graphs": cuda_graphs, "max_batch": 4}
    with shm_ring.serve(model, methods=methods, **options) as server:
        remote = server.client().methods
        np.testing.assert_allclose(remote[0].forward(x), model(torch.tensor(x)).detach(), atol=1e-6)
        samples = [pending.result() for pending in [remote.sample.submit() for _ in range(3)]]
        assert samples[0].shape == (2, 4) and len({sample.tobytes() for sample in samples}) == 3


def test_a_channel_may_have_no_arguments():
    with shm_ring.Channel(Args(), 0) as channel:
        pending = channel.client().submit()
        batch = next(channel.batcher())
        assert (len(batch), batch.inputs.args, batch.inputs.kwargs) == (1, (), {})
        batch.reply([5])
        assert pending.result() == 5
