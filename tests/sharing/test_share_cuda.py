"""A shared model whose batcher is on a GPU, and one that lives on a GPU itself."""

import copy
import multiprocessing

import pytest
import torch
from sharing_support import Net, assert_same, call_together, in_actor, mlp, noise
from torch import nn
from torch.distributions import Categorical

import shm_ring

from support import PATIENCE, wait_until

pytestmark = pytest.mark.cuda
X = noise(1, 4)


def infer(model, x=X):
    with torch.no_grad():
        return model(x)


def written_for_the_cpu(m, x, state):
    hidden, state = m.core((x + torch.ones(len(x), 4))[None].to("cpu"), state)
    logits = m.head(hidden[0]).cpu() * m.scale
    return Categorical(logits=logits).entropy(), state


def follow_writes(model, table):
    """Return what is served after each kind of write, and what the weights then give here."""
    pairs = []

    def note():
        pairs.append((infer(model), infer(copy.deepcopy(model))))
        row = torch.tensor([12_345])
        pairs.append((infer(table, row), table.weight.detach()[row]))

    note()
    model[0].weight.data.mul_(2)
    with torch.no_grad():
        table.weight[12_345] = 1
    note()
    model.load_state_dict(mlp().state_dict())
    state = copy.deepcopy(table.state_dict())
    state["weight"][12_345] = 2
    table.load_state_dict(state)
    note()
    table.weight.data[12_345] = 3
    wait_until(lambda: infer(table, torch.tensor([12_345])).tolist() == [[3, 3]])
    assert not torch.cuda.is_initialized()
    return pairs


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_calls_are_batched_on_the_gpu_and_follow_the_weights(cuda_graphs):
    def share(model):
        return shm_ring.share(model, device="cuda", cuda_graphs=cuda_graphs)

    agent = share(Net(written_for_the_cpu, core=nn.GRU(4, 3), head=nn.Linear(3, 2), scale=noise(2)))
    calls = [(noise(1, 4, seed=seed), noise(1, 1, 3, seed=seed)) for seed in range(5)]
    with torch.no_grad():
        assert_same(in_actor(call_together, agent, calls), [agent(*each) for each in calls])
    assert max(shm_ring.stats(agent)["batch_sizes"]) == 5

    model, table = share(mlp()), share(nn.Embedding(100_000, 2))
    del agent  # its plan is dropped while the others go on
    for served, expected in in_actor(follow_writes, model, table):
        assert_same(served, expected)
    assert shm_ring.stats(model)["requests"] == 3 and shm_ring.stats(table)["unserved"] == {}


def answer(model, orders, results):
    for order in iter(orders.get, None):
        try:
            if order == "data":
                model[0].weight.data.add_(1)
            elif order == "write":
                with torch.no_grad():
                    model[0].bias[3] = 1
            elif order == "backward":
                model(X).sum().backward()
            results.put((infer(model), model[0].weight.is_cpu))
        except shm_ring.Misuse as error:
            results.put(str(error))


def test_a_model_on_the_gpu_trains_there_and_its_stand_ins_cannot_write():
    model = shm_ring.share(mlp().cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(X.cuda()).sum().backward()
        optimizer.step()

    for method, misuse in ("fork", "data"), ("fork", "backward"), ("spawn", "write"):
        orders, results = shm_ring.Queue(), shm_ring.Queue()
        context = multiprocessing.get_context(method)
        process = context.Process(target=answer, args=(model, orders, results), daemon=True)
        process.start()

        def is_followed(orders=orders, results=results):
            orders.put("infer")
            result, is_on_cpu = results.get(timeout=PATIENCE)
            return is_on_cpu and torch.allclose(result, infer(model, X.cuda()).cpu(), atol=1e-4)

        assert is_followed()
        model.load_state_dict(mlp().state_dict())
        assert is_followed()
        for change in step, lambda: model[2].bias.data.add_(1):
            change()
            wait_until(is_followed)
        before = copy.deepcopy(model)
        orders.put(misuse)
        assert "lives on its owner's GPU" in results.get(timeout=PATIENCE)
        orders.put(None)
        process.join()
        assert_same(infer(model, X.cuda()).cpu(), infer(before, X.cuda()).cpu())
    assert model[0].weight.is_cuda and shm_ring.stats(model)["requests"] >= 12
