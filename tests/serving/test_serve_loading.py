"""An update gives what `load_state_dict` would, and one that fails changes nothing."""

import signal

import numpy as np
import pytest
import torch
from serving.models import DEVICES, ROW, assert_close, local, mlp, threaded
from torch import nn

import shm_ring

from support import signal_at_each_point

X = np.array([2, -1, 0.5, 1], np.float32)


class Migrating(nn.Linear):
    """Version 1 called the bias "offset", and stored the weight negated."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[prefix + "weight"] = -state[prefix + "weight"]
            state[prefix + "bias"] = state.pop(prefix + "offset")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def migrating():
    return nn.Sequential(Migrating(4, 2))


def test_versions_travel_and_old_checkpoints_are_migrated():
    new, old = migrating(), {"0.weight": torch.ones(2, 4), "0.offset": torch.ones(2)}
    with threaded(migrating()) as server, server.client() as policy:
        for weights in new, torch.compile(new), nn.DataParallel(new).state_dict():
            server.update(weights)
            assert_close(policy(X), local(new, X))
        assert server.update(old) == 4
        assert_close(policy(X), [1 - X.sum()] * 2)
        for change, message in ({"more": X}, "'more'"), ({"0.offset": X}, "size mismatch"):
            with pytest.raises(shm_ring.SpecError, match=message):
                server.update({"0.weight": torch.zeros(2, 4), "0.offset": X[:2], **change})
        assert_close(policy(X), [1 - X.sum()] * 2)


@pytest.mark.parametrize("served", ["bare", "compiled"])
def test_wrappers_are_seen_through_at_any_depth(served):
    learner = nn.DataParallel(nn.Sequential(torch.compile(mlp(1))))
    model = nn.Sequential(mlp(0))
    with threaded(model if served == "bare" else torch.compile(model, backend="eager")) as server:
        server.update(torch.compile(learner).state_dict())
        assert_close(server.client()(X), local(mlp(1), X))


def test_two_keys_for_one_weight_are_refused():
    both = {**mlp(1).state_dict(), **mlp(2).state_dict(prefix="module.")}
    with threaded(mlp()) as server, pytest.raises(shm_ring.SpecError, match=r"'module\.0\.weight'"):
        server.update(both)


class Exploring(nn.Module):
    def __init__(self, epsilon):
        super().__init__()
        self.settings = {"epsilon": epsilon}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state
        assert state["epsilon"] <= 1, "no probability"

    def forward(self, x):
        return x + self.settings["epsilon"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_load_that_fails_half_way_is_undone(device):
    def build(seed, epsilon):
        return nn.Sequential(mlp(seed), Exploring(epsilon))

    with threaded(build(0, 0.5), device=device) as server, server.client() as policy:
        with pytest.raises(shm_ring.RemoteError, match=r"(?s)no probability.*set_extra_state"):
            server.update(build(1, 7))
        assert_close(policy(X), local(build(0, 0.5), X))
        assert (policy.version, server.update(build(2, 0.25))) == (0, 1)
        assert_close(policy(X), local(build(2, 0.25), X))


def test_a_load_that_fails_in_one_batcher_stays_in_none():
    limits = iter([9, 1])

    def factory(device):
        def check(module, keys, limit=next(limits)):  # noqa: B008
            assert module.bias.max() <= limit, "too large here"

        model = nn.Linear(4, 2)
        model.register_load_state_dict_post_hook(check)
        return model

    with threaded(factory=factory, device=["cpu", "cpu"]) as server:
        clients = server.client(), server.client()
        assert server.update({"bias": torch.ones(2)}, strict=False) == 1
        with pytest.raises(shm_ring.RemoteError, match="too large here"):
            server.update({"bias": torch.full((2,), 5.0)}, strict=False)
        assert [(client(ROW)[0], client.version) for client in clients] == [(1, 1)] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantized_model_takes_some_of_its_keys():
    model = torch.ao.quantization.quantize_dynamic(
        nn.Sequential(nn.LayerNorm(4), mlp()), {nn.Linear}
    )
    with threaded(model) as server:
        model[0].bias.data += 1
        server.update({"0.bias": model[0].bias}, strict=False)
        assert_close(server.client()(X), local(model, X))


class Half(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_cast_converts_between_floats_and_nothing_else(dtype):
    model, learner = Half(4, 9000, dtype=dtype), nn.Linear(4, 9000)
    state = {
        "weight": learner.weight.detach().T.contiguous().T,
        "bias": learner.bias.detach().numpy(),
    }
    with threaded(model) as server:
        with pytest.raises(shm_ring.SpecError, match="cast=True"):
            server.update(state)
        with pytest.raises(shm_ring.SpecError, match="int64"):
            server.update({**state, "bias": np.zeros(9000, int)}, cast=True)
        server.update(state, cast=True)
        model.load_state_dict(learner.state_dict())
        assert_close(server.client()(X), model(torch.tensor(X)[None])[0].detach().float())


def test_an_update_may_be_interrupted_anywhere():
    weights = [mlp(seed).state_dict() for seed in range(2)]
    replies = [local(mlp(seed), X).tolist() for seed in range(2)]
    with threaded(mlp(0)) as server, server.client() as policy:
        server.update(weights[0])
        kept = []  # as a prompt keeps its last exception, and so its frames
        for interrupt in signal_at_each_point(lambda: server.update(weights[1])):
            kept.append(interrupt)
            assert policy(X).tolist() in replies
            assert server.update(weights[0], timeout=10) == server.stats()["version"]
            assert policy(X).tolist() == replies[0]
    assert len(kept) > 100


def test_an_update_from_a_signal_handler_inside_another_works_or_says_why_not():
    def handler(*_):
        try:
            outcomes.add(bool(server.update(weights, timeout=10)))
        except shm_ring.Misuse as error:
            outcomes.add("signal handler" in str(error) and "refused")

    outcomes, weights = set(), nn.Linear(4, 2).state_dict()
    with threaded(nn.Linear(4, 2)) as server:
        server.update(weights)
        previous = signal.signal(signal.SIGINT, handler)
        try:
            assert not any(signal_at_each_point(lambda: server.update(weights)))
        finally:
            signal.signal(signal.SIGINT, previous)
    assert outcomes == {True, "refused"}


class Odd(nn.Linear):
    def __init__(self, value, spread):
        super().__init__(4, 4)
        self.register_buffer("links", (value * torch.eye(4)).to_sparse())
        self.register_buffer("level", torch.tensor([value]).expand(4) if spread else torch.zeros(4))

    def forward(self, x):
        return super().forward(x) @ self.links.to_dense() + self.level


def test_a_sparse_buffer_is_updated_and_one_that_takes_no_copy_changes_nothing():
    with torch.inference_mode():
        server = threaded(Odd(1.0, spread=False))
    with server:
        server.update(learner := Odd(2.0, spread=False))
        assert_close(server.client()(X), local(learner, X))
    with threaded(model := Odd(1.0, spread=True)) as server:
        with pytest.raises(shm_ring.SpecError, match="level"):
            server.update(learner)
        assert_close(server.client()(X), local(model, X))
