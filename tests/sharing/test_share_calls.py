"""Which calls are served, and that each gives what it gives under `share_memory()`."""

import collections
import copy
import dataclasses
import gc
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from sharing_support import Net, assert_same, call_together, compare, in_actor, mlp, noise
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F

import shm_ring

pytestmark = pytest.mark.usefixtures("cpu_batcher")

Pair = collections.namedtuple("Pair", "policy value")
SCALE = 2.0
HISTORY = []


@dataclasses.dataclass
class Decision:
    action: torch.Tensor
    note: str


def repeatedly(make_arguments):
    def program(model):
        with torch.no_grad():
            return [model(*make_arguments(seed)) for seed in range(4)]

    return program


def row(seed):
    return (noise(1, 4, seed=seed),)


def with_mlp(function, **parts):
    return Net(function, net=mlp(), **parts)


def state(*shape, seed):
    return noise(*shape, seed=seed + 10), noise(*shape, seed=seed + 20)


SERVED = {
    "one row": lambda: (mlp(), row),
    "several rows": lambda: (mlp(), lambda s: (noise(5, 4, seed=s),)),
    "no batch axis": lambda: (mlp(), lambda s: (noise(4, seed=s),)),
    "not contiguous": lambda: (mlp(), lambda s: (noise(4, 3, seed=s).T,)),
    "bfloat16": lambda: (mlp().bfloat16(), lambda s: (noise(1, 4, seed=s).bfloat16(),)),
    "an LSTM's axis 1": lambda: (
        nn.LSTM(4, 3, 2),
        lambda s: (noise(5, 1, 4, seed=s), state(2, 1, 3, seed=s)),
    ),
    "one step of an LSTM": lambda: (
        nn.LSTM(4, 3, batch_first=True),
        lambda s: (noise(1, 1, 4, seed=s), state(1, 1, 3, seed=s)),
    ),
    "an unbatched LSTM": lambda: (
        nn.LSTM(4, 3),
        lambda s: (noise(5, 4, seed=s), state(1, 3, seed=s)),
    ),
    "a GRU with no state": lambda: (nn.GRU(4, 3), lambda s: (noise(1, 1, 4, seed=s),)),
    "an unbatched image": lambda: (nn.Conv2d(2, 3, 3), lambda s: (noise(2, 5, 5, seed=s),)),
    "attention": lambda: (
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(),
        lambda s: (noise(1, 3, 4, seed=s),),
    ),
    "tokens": lambda: (nn.Embedding(7, 3), lambda s: (torch.tensor(s),)),
    "containers": lambda: (
        with_mlp(
            lambda m, d, n: {"a": Pair(m.net(d["x"]), None), "b": [Decision(d["x"] * n, "!")]}
        ),
        lambda s: ({"x": noise(1, 4, seed=s), "unused": torch.ones(7)}, 3),
    ),
    "max and squeeze": lambda: (with_mlp(lambda m, x: (m.net(x).max(1), m.net(x) * 2)), row),
    "shapes in Python": lambda: (
        with_mlp(lambda m, x: m.net(x.view(x.size(0), -1)) + torch.ones(len(x), 2).to(x.device)),
        row,
    ),
    "a softmax over an unbatched input": lambda: (
        with_mlp(lambda m, x: m.net(x).softmax(-1)),
        lambda s: (noise(4, seed=s),),
    ),
    "a small constant": lambda: (with_mlp(lambda m, x: m.net(x) * m.w, w=noise(2)), row),
    "an output that is the same for all": lambda: (
        with_mlp(lambda m, x: (m.net(x), m.log_std.exp()), log_std=nn.Parameter(torch.zeros(2))),
        row,
    ),
    "a distribution inside": lambda: (
        with_mlp(lambda m, x: Categorical(logits=m.net(x)).entropy()),
        row,
    ),
    "a parametrization": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), row),
    "NumPy's constants": lambda: (with_mlp(lambda m, x: m.net(x) / np.sqrt(2) * np.pi), row),
}


@pytest.mark.parametrize("name", SERVED)
def test_a_call_that_is_served_whole(name):
    model, make_arguments = SERVED[name]()
    stats = compare(model, repeatedly(make_arguments))
    assert stats["unserved"] == {} and stats["requests"] == 4


@pytest.mark.parametrize("name", SERVED)
def test_a_batch_gives_each_call_its_own_result(name):
    model, make_arguments = SERVED[name]()
    shared = shm_ring.share(model, device="cpu")
    results = in_actor(call_together, shared, [make_arguments(seed) for seed in range(7)])
    with torch.no_grad():
        assert_same(results, [model(*make_arguments(seed)) for seed in range(7)])
    assert max(shm_ring.stats(shared)["batch_sizes"]) == 7


def count(m, x):
    m.calls += 1
    return m.net(x) + m.calls


def remember(m, x):
    HISTORY.append(len(HISTORY))
    return m.net(x) + len(HISTORY)


def overwrite(m, x):
    return m.net(x.mul_(2))


def note_size(m, x):
    m.size = x.numel()
    return m.net(x) * m.size


def tag_a_weight(m, x):
    m.net[0].bias.calls = getattr(m.net[0].bias, "calls", 0) + 1
    return m.net(x) * m.net[0].bias.calls


def python_noise(m, x):
    return m.net(x) + 0 * random.random()


UNSERVED = {
    "mixes the rows": lambda: with_mlp(lambda m, x: m.net(x) - m.net(x).mean()),
    "mixes the rows of": lambda: with_mlp(
        lambda m, x: (m.net(x) - 1e-3 * x.sum() + m.b).argmax(1), b=torch.tensor([99.0, 0])
    ),
    "mixes the rows of a": lambda: with_mlp(lambda m, x: m.net(x) * ~(x > 1e9).any()),
    "it writes to": lambda: with_mlp(tag_a_weight),
    "a Python value": lambda: with_mlp(lambda m, x: m.net(x) if x.sum() > 0 else -m.net(x)),
    "Python value": lambda: with_mlp(lambda m, x: m.net(x).argmax().item()),
    "depends on a tensor's values": lambda: with_mlp(lambda m, x: m.net(x)[m.net(x) > 0]),
    "writes to 'calls'": lambda: with_mlp(count, calls=0),
    "writes to 'size'": lambda: with_mlp(note_size, size=4),
    "writes to self or to a global": lambda: with_mlp(remember),
    "writes to an argument": lambda: with_mlp(overwrite),
    "the module random": lambda: with_mlp(python_noise),
    "numpy.random": lambda: with_mlp(lambda m, x: m.net(x) + 0 * np.random.rand()),
    "a Generator": lambda: with_mlp(
        lambda m, x: m.net(x) + 0 * m.g.random(), g=np.random.default_rng()
    ),
    "the module time": lambda: with_mlp(lambda m, x: m.net(x) + 0 * time.time()),
    "once for a whole batch": lambda: with_mlp(lambda m, x: m.net(x) + 0 * torch.randn(2)),
    "a view of an argument": lambda: with_mlp(lambda m, x: (m.net(x), x[0])),
    "share memory": lambda: with_mlp(lambda m, x: ((y := m.net(x)), y[:, 0])),
    "a large tensor": lambda: with_mlp(lambda m, x: m.net(x) + m.w[:2], w=noise(9999)),
    "uses print": lambda: with_mlp(lambda m, x: print(end="") or m.net(x)),
}


@pytest.mark.parametrize("reason", UNSERVED)
def test_a_call_that_runs_in_the_actor_has_its_inner_calls_served(reason):
    stats = compare(UNSERVED[reason](), repeatedly(row))
    assert list(stats["unserved"]) == ["forward"] and reason in stats["unserved"]["forward"]
    assert stats["batching"] == {"net.forward": "any"} and stats["requests"] >= 2


def test_what_the_garbage_collector_runs_is_not_taken_for_the_model():
    def note_the_time(phase, info):
        return time.time()

    thresholds = gc.get_threshold()
    gc.callbacks.append(note_the_time)
    gc.set_threshold(50)
    try:
        stats = compare(with_mlp(lambda m, x: m.net(x)), repeatedly(row))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note_the_time)
    assert not stats["unserved"] and gc.isenabled()


def test_a_distribution_is_returned_from_the_actor():
    def program(model):
        with torch.no_grad():
            return [model(*row(seed)).mean for seed in range(3)]

    stats = compare(with_mlp(lambda m, x: Normal(m.net(x), 1)), program)
    assert "Normal" in stats["unserved"]["forward"] and stats["requests"] == 2


def test_batch_norm_updates_its_shared_statistics_and_is_served_in_eval_mode():
    def program(model):
        with torch.no_grad():
            results = [model(noise(3, 4, seed=seed)) for seed in range(3)]
            results += [model.eval()(noise(3, 4, seed=seed)) for seed in range(3)]
        return results, model.running_mean.clone(), int(model.num_batches_tracked)

    assert compare(nn.BatchNorm1d(4), program)["requests"] == 3


def test_a_sampler_is_served_and_draws_for_each_call():
    def act(m, x):
        return Categorical(logits=m.net(x)).sample(), Normal(m.net(x), 1).sample(), m.drop(x)

    model = shm_ring.share(with_mlp(act, drop=nn.Dropout()), device="cpu")
    results = in_actor(call_together, model, [(torch.ones(1, 4),)] * 40)
    actions, normals, dropped = (torch.cat(column) for column in zip(*results, strict=True))
    assert set(actions.tolist()) == {0, 1} and len(normals.unique()) == 80
    assert len(dropped.unique(dim=0)) > 4 and shm_ring.stats(model)["unserved"] == {}


def scaled(m, x, offset=0):
    return F.relu(m.net(x)) * m.gain * m.options.gain * m.gains["a"][0] * m.w * SCALE + offset


def rebind_data(m):
    m.net[0].weight.data = m.net[0].weight.data * 2


CHANGES = {
    "an attribute": lambda m: setattr(m, "gain", 3.0),
    "an object's attribute": lambda m: setattr(m.options, "gain", 3.0),
    "an item": lambda m: m.gains["a"].__setitem__(0, 3.0),
    "a plain tensor": lambda m: m.w.mul_(2),
    "a global": lambda m: globals().update(SCALE=5.0),
    "a function of torch": lambda m: setattr(F, "relu", torch.sigmoid),
    "a class's method": lambda m: setattr(nn.Tanh, "forward", lambda self, x: x),
    "its own class's method": lambda m: setattr(Net, "forward", lambda self, x: -self.net(x)),
    "a parametrization": lambda m: nn.utils.parametrizations.weight_norm(m.net[0]),
    "an instance's method": lambda m: setattr(m.net[1], "forward", torch.cos),
    "a layer": lambda m: m.net.__setitem__(1, nn.Softplus()),
    "one more layer": lambda m: m.net.append(nn.Sigmoid()),
    "a hook": lambda m: m.net[0].register_forward_hook(lambda *given: -given[2]),
    "a hook with an effect": lambda m: m.net[2].register_forward_pre_hook(
        lambda *_: HISTORY.append(1)
    ),
    "a global hook": lambda m: nn.modules.module.register_module_forward_hook(lambda *a: a[2] + 1),
    "a write": lambda m: m.net[2].bias.add_(1),
    "a write through data": lambda m: m.net[2].bias.data.add_(1),
    "data rebound": rebind_data,
    "data transposed": lambda m: setattr(m.net[1:][1].bias, "data", m.net[2].bias.data[:1]),
    "a parameter": lambda m: setattr(m.net[2], "bias", nn.Parameter(torch.ones(2))),
    "a vector": lambda m: nn.utils.vector_to_parameters(noise(114), m.parameters()),
    "assign": lambda m: m.net.load_state_dict(mlp().state_dict(), assign=True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_call_sees_what_its_process_changed(name):
    def program(model):
        with torch.no_grad():
            results = [model(*row(seed)) for seed in range(2)]
            torch.manual_seed(1)
            CHANGES[name](model)
            results += [model(*row(seed)) for seed in range(4)]
            return results, copy.deepcopy(model)(*row(0)), list(HISTORY)

    options = types.SimpleNamespace(gain=1.0)
    model = with_mlp(scaled, gain=1.0, options=options, gains={"a": [1.0]}, w=torch.ones(2))
    model.net[2].bias.data += 2
    assert compare(model, program)["requests"] >= 2


def test_an_argument_that_changes_at_each_call_makes_few_plans():
    def program(model):
        with torch.no_grad():
            return [model(noise(1, 4), step / 7) for step in range(300)]

    stats = compare(with_mlp(lambda m, x, epsilon: m.net(x) * epsilon), program)
    assert "change too often" in stats["unserved"]["forward"] and stats["requests"] == 300


def test_gradients_transforms_and_tracers_work_as_before():
    def program(model):
        x = noise(1, 4)
        with torch.no_grad():
            results = [model(x), torch.jit.trace(model, x)(2 * x), torch.vmap(model)(x)]
            with torch.autocast("cpu", torch.bfloat16):
                results.append(model(x))
            zeros = {name: torch.zeros_like(each) for name, each in model.named_parameters()}
            results.append(torch.func.functional_call(model, zeros, x))
            results.append(torch.fx.symbolic_trace(model)(x))
        with torch.inference_mode():
            results.append(model(x).clone())
        for _ in range(2):
            model(x).sum().backward()
        hessian = torch.func.hessian(lambda x: model(x).sum())(x).detach()
        return results, model[0].weight.grad, hessian, torch.jit.script(model)(x).detach()

    assert "gradients" in " ".join(compare(mlp(), program)["unserved"].values())


class Methods(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    @torch.no_grad()
    def act(self, x, *, greedy=True):
        return self.net(x).argmax(1) if greedy else self.net(x)

    def from_numpy(self, array):
        return self.net(torch.from_numpy(array)).numpy()


def test_any_method_is_served_and_so_is_a_frozen_model_with_gradients_on():
    def program(model):
        results = [model.act(*row(0)), model.act(x=row(1)[0], greedy=False)]
        model.requires_grad_(False)
        return results, model.from_numpy(noise(1, 4).numpy()).tolist()

    stats = compare(Methods(), program)
    assert stats["requests"] == 3 and list(stats["unserved"]) == ["from_numpy"]


def test_a_call_with_a_transform_inside_runs_in_the_actor():
    stats = compare(with_mlp(lambda m, x: m.net(x) + torch.vmap(torch.sum)(x)), repeatedly(row))
    assert list(stats["unserved"]) == ["forward"]


def test_the_calls_inside_one_long_call_are_served():
    def episode(m, x):
        return [m.net(x * step).argmax().item() for step in range(50)]

    stats = compare(with_mlp(episode), torch.no_grad()(lambda model: model(noise(1, 4))))
    assert stats["requests"] == 49


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripted_and_compiled_models_run_in_the_actor():
    def program(model):
        compiled = torch.compile(model.net, backend="eager")
        with torch.no_grad():
            return [each(*row(seed)) for seed in range(3) for each in (model, compiled)]

    model = with_mlp(lambda m, x: m.scripted(x) + m.net(x), scripted=torch.jit.script(mlp()))
    assert "scripted" in compare(model, program)["unserved"]["forward"]
    compare(torch.jit.script(mlp()), repeatedly(row))


def test_an_error_is_the_models_own():
    def program(model):
        errors = []
        for token in 1, 2, 9, -1, 0:
            try:
                with torch.no_grad():
                    errors.append(model(torch.tensor([token])))
            except (IndexError, ValueError) as error:
                errors.append((type(error).__name__, str(error)))
        return errors

    table = nn.Embedding.from_pretrained(torch.tensor([[1.0, 1], [1, 2], [-1, 2], [3, 1], [1, 1]]))
    compare(Net(lambda m, t: Categorical(m.table(t)).entropy(), table=table), program)


def test_results_are_tensors_of_the_callers_own():
    def program(model):
        with torch.no_grad():
            x = noise(1, 4)
            first, same = model(x)
            second, _ = model(x)
        first.zero_().resize_(9)
        return second, same is x, second.untyped_storage().nbytes()

    assert compare(with_mlp(lambda m, x: (m.net(x), x)), program)["requests"] == 2


def test_an_import_at_the_first_call_is_not_reported_as_unserved():
    def forward(self, x):
        import tabnanny  # noqa: F401

        return self.net(x)

    @torch.no_grad()
    def program(model):
        assert "tabnanny" not in sys.modules
        return model(*row(0))

    assert compare(with_mlp(forward), program)["unserved"] == {}
