"""Large linear layers on oneDNN: the same results, and torch's own way for all that is unusual."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

import shm_ring
from shm_ring.serving.backends import _torch_linear

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
    pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN"),
]
STOCK = nn.Linear.forward
X = torch.randn(32, 512, generator=torch.Generator().manual_seed(0))


def wide(seed=0, **options):
    torch.manual_seed(seed)
    return nn.Linear(512, 384, **options)


@pytest.fixture
def calls(monkeypatch):
    """Act as a batcher on such a CPU, and list the calls that reach oneDNN."""
    seen, operator = [], _torch_linear._on_onednn
    monkeypatch.setattr(nn.Linear, "forward", STOCK)
    monkeypatch.setattr(_torch_linear, "is_mkl_slow", lambda: True)
    _torch_linear.speed_up(wide())
    monkeypatch.setattr(_torch_linear, "_on_onednn", lambda *all: seen.append(1) or operator(*all))
    return seen


def assert_as_stock(use, layer):
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        got = use(layer)
        patch.setattr(nn.Linear, "forward", STOCK)
        torch.testing.assert_close(got, use(layer), equal_nan=True)


def inside(context):
    def use(layer):
        with context():
            return layer(X)

    return use


def after_a_write(layer):
    layer.weight.data.numpy()[0] = 3  # torch cannot see this
    return layer(X / 100)


PLAIN = {
    "rows": lambda layer: layer(X),
    "padded rows": lambda layer: layer(X[:27].view(3, 9, 512)),
    "by keyword": lambda layer: layer(input=X),
    "more axes": lambda layer: layer(X.view(2, 4, 4, 512)),
    "strided": lambda layer: layer(X.t().contiguous().t()),
    "expanded": lambda layer: layer(X[0].expand(32, 512)),
    "not finite": lambda layer: layer(X.where(X < 3, torch.nan)),
    "a copy": lambda layer: copy.deepcopy(layer)(X),
    "parametrized": lambda layer: parametrizations.weight_norm(wide())(X),
    "no bias": lambda layer: wide(bias=False)(X),
    "inference mode": inside(torch.inference_mode),
    "after a write": after_a_write,
}


@pytest.mark.parametrize("use", PLAIN.values(), ids=PLAIN)
def test_a_plain_call_takes_it_and_gives_the_same(calls, use):
    assert_as_stock(use, wide())
    assert len(calls) == 1


def gradient(layer):
    with torch.enable_grad():
        return torch.autograd.grad(layer(x := X.clone().requires_grad_()).sum(), x)


def tangent(layer):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(X, X))).tangent


def flops(layer):
    with FlopCounterMode(display=False) as counter:
        layer(X)
    return counter.get_total_flops()


def with_weights(**weights):
    return lambda layer: torch.func.functional_call(layer, weights, X)


class Marked(torch.Tensor): ...


UNUSUAL = {
    "one row": lambda layer: layer(X[0]),
    "no rows": lambda layer: layer(X[:0]),
    "a gradient": gradient,
    "a tangent": tangent,
    "vmap": lambda layer: torch.vmap(layer)(X.expand(2, 32, 512)),
    "autocast": inside(lambda: torch.autocast("cpu")),
    "switched off": inside(lambda: torch.backends.mkldnn.flags(enabled=False)),
    "a function mode": inside(lambda: torch.device("cpu")),
    "a dispatch mode": flops,
    "float64": lambda layer: wide(dtype=torch.float64)(X.double()),
    "sparse": lambda layer: layer(X.to_sparse()),
    "nested": lambda layer: layer(torch.nested.nested_tensor([X, X[:9]])).unbind(),
    "a subclass": lambda layer: layer(X.as_subclass(Marked)),
    "a bias that broadcasts": with_weights(bias=torch.ones(1)),
    "a transposed weight": with_weights(weight=torch.eye(512, 384).t()),
    "scripted": lambda layer: torch.jit.script(layer)(X),
    "traced": lambda layer: torch.jit.trace(layer, X, check_trace=False)(X),
    "compiled": lambda layer: torch.compile(layer, backend="eager", fullgraph=True)(X),
}


@pytest.mark.parametrize("use", UNUSUAL.values(), ids=UNUSUAL)
def test_any_other_call_is_left_to_torch(calls, use):
    assert_as_stock(use, wide())
    assert not calls


def test_ragged_batches_make_few_kernels(monkeypatch):
    def operator(matrix, *_):
        sizes.append(len(matrix))
        return matrix

    sizes = []
    monkeypatch.setattr(torch.ops.mkldnn._linear_pointwise, "default", operator)
    for rows in range(1, 4097):
        assert len(_torch_linear._on_onednn(torch.ones(rows, 1), None, None)) == rows
        assert rows <= sizes[-1] <= 1.125 * rows
    assert len(set(sizes)) == 80


def test_a_wrong_width_gets_torchs_own_error(calls):
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
        wide()(X.view(16, 1024))


@pytest.mark.parametrize("case", ["small", "another CPU", "the user's patch", "a thread"])
def test_where_it_would_not_help_or_is_not_ours_to_change_nothing_is_changed(case, monkeypatch):
    own = (lambda self, x: x) if case == "the user's patch" else STOCK
    monkeypatch.setattr(nn.Linear, "forward", own)
    monkeypatch.setattr(_torch_linear, "is_mkl_slow", lambda: case != "another CPU")
    if case == "a thread":
        shm_ring.serve(wide(), example=X[0], device="cpu", in_process=True).close()
    else:
        _torch_linear.speed_up(nn.Linear(512, 8) if case == "small" else wide())
    assert nn.Linear.forward is own


def test_a_batcher_process_uses_it_and_serves_each_update():
    def factory(device):
        class Telling(nn.Linear):
            def forward(self, x):
                is_ours = nn.Linear.forward is _torch_linear.forward
                return super().forward(x), torch.full([len(x)], is_ours)

        _torch_linear.is_mkl_slow = lambda: True
        return Telling(512, 384)

    with shm_ring.serve(factory=factory, example=X[0], rows=32, device="cpu") as server:
        for layer in map(wide, range(2)):
            server.update(layer)
            with server.client() as client:
                got, is_ours = client(X)
            np.testing.assert_allclose(got, layer(X).detach(), atol=1e-5)
            assert is_ours.all()
