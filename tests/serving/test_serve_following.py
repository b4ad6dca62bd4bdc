"""A model in shared memory is followed, and never written to."""

import copy
import io
import math
import os
import pickle

import numpy as np
import pytest
import torch
from models import CUDA, DEVICES, ROW, assert_close, local, mlp, threaded
from torch import nn

import shm_ring
from shm_ring.serving.backends._torch_following import Follower
from shm_ring.serving.backends._torch_shared import describe

from support import python, run, running, succeeds, wait_until

X = np.array([1, -2, 3, 0.5], np.float32)


def step(model):
    model(torch.tensor(X)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def write_through_data(model):
    for parameter in model.parameters():
        parameter.data.mul_(1.5)


def write_in_another_process(model):
    with running(write_through_data, model) as process:
        assert succeeds(process)


CHANGES = step, lambda model: model.load_state_dict(mlp(1).state_dict()), write_through_data


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True, "max_batch": 2}], ids=str)
def test_each_change_is_in_the_next_reply(device, options):
    model = mlp().share_memory()
    with threaded(model, device=device, **options) as server, server.client() as client:
        for change in CHANGES * 2:
            change(model)
            assert_close(client(X), local(model, X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_batcher_process_follows_a_closure_a_scripted_module_and_their_successor():
    plain, scripted = mlp().share_memory(), torch.jit.script(mlp(2)).share_memory()

    def both(x):
        return plain(x) + scripted(x)

    with shm_ring.serve(both, example=ROW, device="cpu", restart=True) as server:
        for model in plain, scripted:
            write_in_another_process(model)
            assert_close(server.client()(X), local(both, X))
        os.kill(server.pids[0], 9)
        step(plain)
        assert_close(server.client()(X), local(both, X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_thread_follows_a_scripted_module():
    model = torch.jit.script(mlp()).share_memory()
    with threaded(model) as server:
        step(model)
        assert_close(server.client()(X), local(model, X))


def test_weights_that_are_shared_by_name_are_followed():
    script = """
        import torch, shm_ring
        torch.multiprocessing.set_sharing_strategy("file_system")
        model = torch.nn.Linear(1, 1).share_memory()
        with shm_ring.serve(model, example=torch.zeros(1), device="cpu", in_process=True) as server:
            model.weight.data.fill_(3), model.bias.data.fill_(1)
            print(server.client()([2]))
    """
    assert run(python(script)).stdout == "[7.]\n"


def test_a_model_that_is_only_partly_shared_is_copied():
    model = mlp()
    model[0].share_memory()
    with threaded(model) as server:
        step(model)
        assert_close(server.client()(X), local(mlp(), X))


class Clipping(nn.Linear):
    """Writes to its own weights and counts its calls."""

    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.weight.data.clamp_(-0.01, 0.01)
        return super().forward(x)


def test_what_the_model_writes_stays_in_the_batcher_and_hides_no_later_change():
    model = Clipping().share_memory()
    before = copy.deepcopy(model.state_dict())
    with threaded(model) as server, server.client() as client:
        assert_close(client(X), local(copy.deepcopy(model), X))
        assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
        model.weight.data.neg_()
        assert_close(client(X), local(copy.deepcopy(model), X))


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_update_that_goes_through_ends_the_following(device):
    model = mlp().share_memory()
    with threaded(model, device=device) as server, server.client() as client:
        with pytest.raises(shm_ring.SpecError):
            server.update({"0.bias": torch.zeros(3)})
        step(model)
        expected, before = copy.deepcopy(model), copy.deepcopy(model)
        expected[2].bias.data.fill_(5)
        assert_close(client(X), local(model, X))
        server.update({"2.bias": expected[2].bias}, strict=False)
        assert_close(local(model, X), local(before, X))
        step(model)
        assert_close(client(X), local(expected, X))


def test_a_model_is_checked_again_as_it_changes():
    model = nn.Sequential(nn.Softmax(0), nn.Linear(4, 2)).share_memory()
    nn.init.zeros_(model[1].weight)
    with threaded(model, max_wait=0.05) as server, server.client() as client:
        assert server.stats()["batching"] == {"": "any"}
        nn.init.normal_(model[1].weight)
        pendings = [client.submit(X * number) for number in range(8)]
        for number, pending in enumerate(pendings):
            assert_close(pending.result(), local(model, X * number))
        assert server.stats()["batching"] == {"": "alone"}


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_one_row_of_a_large_table_is_seen_after_a_load_and_soon_after_any_write(device):
    table = nn.Embedding(100_000, 2).share_memory()
    with threaded(table, example=0, device=device) as server, server.client() as client:
        state = copy.deepcopy(table.state_dict())
        state["weight"][12_345] = 1
        table.load_state_dict(state)
        assert client(12_345).tolist() == [1, 1]
        table.weight.data[12_345] = 2
        wait_until(lambda: client(12_345).tolist() == [2, 2], 0 if device == "cpu" else 30)
        torch.save(table, saved := io.BytesIO())
        assert b"shm_ring" not in saved.getvalue() + pickle.dumps(table)
    assert not table._load_state_dict_post_hooks


def test_a_load_is_seen_while_the_copying_of_rapid_steps_rests():
    weight, loads = torch.zeros(8).share_memory_(), torch.zeros(1).long().share_memory_()
    follower = Follower()
    follower.add(describe(weight), False, False)
    follower.start(torch.device("cpu"), describe(loads))
    follower._resting_until = follower._sweep_at = math.inf
    weight += 1
    assert not follower.is_behind()
    loads += 1
    assert follower.is_behind()
