"""What the check of batching needs to know of torch."""

# mypy: allow-untyped-calls
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._objects import reachable
from ._torch_private import OperatorMode, named_arguments, operator_name

_TF32_EPSILON = 2.0**-10


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Return the tensors among an operator's arguments or results."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled functions as their Python, so that a mode sees each of their operators."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield


class _Precision(OperatorMode):
    """Notes the narrowest float type that any operator computes in."""

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.epsilon = 0.0
        self._cudnn_is_coarse = settings.get("backends.cudnn.allow_tf32", True)
        self._matmul_is_coarse = settings.get("get_float32_matmul_precision") != "highest"

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result, name = operator(*args, **kwargs), operator_name(operator)
        for tensor in tensors_in(result):
            if tensor.is_floating_point():
                self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)
            is_cudnn = tensor.is_cuda and ("convolution" in name or "cudnn" in name)
            if (is_cudnn and self._cudnn_is_coarse) or ("mm" in name and self._matmul_is_coarse):
                self.epsilon = max(self.epsilon, _TF32_EPSILON)
        return result


def precision(run: Callable[[], object], settings: dict[str, Any]) -> float:
    with uncompiled(), _Precision(settings) as mode:
        run()
    return float(mode.epsilon)


class DeviceGuard(OperatorMode):
    """Raises an ordinary error where a GPU would assert, which would ruin the process for it."""

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        check = _CHECKS.get(operator_name(operator))
        if check:
            check(named_arguments(operator, args, kwargs))
        return operator(*args, **kwargs)


def _check_range(values: torch.Tensor, least: float, most: float) -> None:
    if not bool(((values >= least) & (values <= most)).all()):
        raise IndexError(f"a value is not from {least} to {most}")


def _check_embedding(given: dict[str, Any]) -> None:
    table = given["weight"] if "weight" in given else given["self"]
    _check_range(given["indices"], 0, len(table) - 1)


def _check_along_axis(given: dict[str, Any]) -> None:
    source = given["self"]
    _check_range(given["index"], 0, (source.shape[given["dim"]] if source.ndim else 1) - 1)


def _check_indices(given: dict[str, Any]) -> None:
    axis = 0
    for index in given["indices"]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            axis += index.ndim
            continue
        if index is not None:
            size = given["self"].shape[axis]
            _check_range(index, -size, size - 1)
        axis += 1


def _check_flat_index(given: dict[str, Any]) -> None:
    _check_range(given["index"], -given["self"].numel(), given["self"].numel() - 1)


def _check_weights(given: dict[str, Any]) -> None:
    _check_range(given["self"], 0, torch.finfo(given["self"].dtype).max)
    if not bool((given["self"].sum(-1) > 0).all()):
        raise ValueError("a row has no positive weight")


def _check_probabilities(given: dict[str, Any]) -> None:
    for name in ("p",) if "p" in given else ("self", "target"):
        if isinstance(given.get(name), torch.Tensor):
            _check_range(given[name], 0, 1)


def _check_classes(given: dict[str, Any]) -> None:
    scores, target = given["self"], given["target"]
    classes = scores.shape[1 if scores.ndim > 1 else 0]
    _check_range(target[target != given["ignore_index"]], 0, classes - 1)


def _check_not_negative(name: str) -> Callable[[dict[str, Any]], None]:
    def check(given: dict[str, Any]) -> None:
        if isinstance(given.get(name), torch.Tensor):
            _check_range(given[name], 0, float("inf"))

    return check


def _check_assertion(given: dict[str, Any]) -> None:
    if not bool(given["self"]):
        raise RuntimeError(given.get("assert_msg", "an assertion failed"))


_CHECKS: dict[str, Callable[[dict[str, Any]], None]] = {
    **dict.fromkeys(
        ("embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only"),
        _check_embedding,
    ),
    **dict.fromkeys(
        ("gather", "scatter", "scatter_add", "scatter_reduce", "index_select", "index_add"),
        _check_along_axis,
    ),
    **dict.fromkeys(("index_copy", "index_fill", "index_reduce"), _check_along_axis),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _check_indices),
    **dict.fromkeys(("take", "put"), _check_flat_index),
    **dict.fromkeys(("bernoulli", "binary_cross_entropy"), _check_probabilities),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _check_classes),
    "multinomial": _check_weights,
    "normal": _check_not_negative("std"),
    "poisson": _check_not_negative("self"),
    "repeat_interleave": _check_not_negative("repeats"),
    "_assert_async": _check_assertion,
}


def likely_cause_of_mixing(model: Any) -> str | None:
    """Name the first layer of a kind that is known to mix the rows of a batch."""
    for part, _ in reachable(model):
        name = type(part).__name__
        if isinstance(part, nn.Module) and ".dynamic" in type(part).__module__:
            return f"a dynamically quantized {name} takes its scale from the whole batch"
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and (
            part.training or part.running_mean is None
        ):
            return f"a {name} takes its statistics from the batch"
        if isinstance(part, nn.RNNBase | nn.MultiheadAttention):
            shape = "a 2-D input" if part.batch_first else "the first axis"
            return f"its {name} reads {shape} as one sequence"
        if isinstance(part, nn.Softmax | nn.LogSoftmax) and part.dim == 0:
            return f"a {name} has dim=0"
    return None
