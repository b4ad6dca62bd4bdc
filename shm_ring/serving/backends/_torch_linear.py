"""Large `nn.Linear` layers on oneDNN, in a batcher process whose CPU the default serves badly.

torch gives them to MKL, which on AMD's CPUs with AVX-512 has half of oneDNN's speed. The weights
are read where they lie. A packed copy would be faster still on a few rows, but would double their
memory, and go stale whenever the model's own code wrote to them.
"""

# mypy: allow-untyped-calls, disable-error-code="attr-defined"
import contextlib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from .._objects import reachable

# Below these, oneDNN's cost per call outweighs its speed.
_LEAST_WIDTH = 256
_LEAST_ROWS = 4
_LEAST_PRODUCTS = 1 << 22


def is_mkl_slow() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )


def speed_up(model: Any) -> None:
    """Change `nn.Linear` for the whole process, so that the model itself stays as it is."""
    is_stock = (
        getattr(nn.Linear.forward, "__globals__", {}).get("__name__") == nn.Linear.__module__
        and functional.linear is torch._C._nn.linear
    )
    layers = (part for part, _ in reachable(model) if isinstance(part, nn.Linear))
    if is_stock and any(map(_is_wide, layers)) and is_mkl_slow() and _works():
        nn.Linear.forward = forward  # type: ignore[method-assign]


def forward(self, input: torch.Tensor) -> torch.Tensor:  # type: ignore[no-untyped-def]
    weight, bias = self.weight, self.bias
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test that stands alone)
        if _is_wide(self) and _is_plain_call() and _suits(input, weight, bias):
            return _on_onednn(input, weight, bias)
    return functional.linear(input, weight, bias)


def _on_onednn(input: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    """oneDNN keeps a kernel for each number of rows, and with ragged batches those would pin
    gigabytes of freed memory. So it sees only eight numbers in each doubling."""
    matrix = input.reshape(-1, input.shape[-1])
    rows = matrix.shape[0]
    if padding := -rows % (1 << max(rows.bit_length() - 4, 0)):
        matrix = functional.pad(matrix, (0, 0, 0, padding))
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        matrix, weight, bias, "none", [], ""
    )
    return (output[:rows] if padding else output).view(*input.shape[:-1], -1)


def _works() -> bool:
    """The operator and some of the checks are private, so any release of torch may lack them."""
    with contextlib.suppress(AttributeError, RuntimeError, TypeError), torch.no_grad():
        ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
        return _is_plain_call() and _on_onednn(ones, ones, ones[0]).tolist() == [[3, 3], [3, 3]]
    return False


def _is_wide(layer: nn.Linear) -> bool:
    """A subclass may never have set these."""
    return min(getattr(layer, "in_features", 0), getattr(layer, "out_features", 0)) >= _LEAST_WIDTH


def _is_plain_call() -> bool:
    """The operator has no derivative, batching rule or cast, and no tracer should record it."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or forward_ad._current_level >= 0
        or not torch.backends.mkldnn.enabled
    )


def _is_dense(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, nn.Parameter)
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or torch.overrides.has_torch_function_unary(tensor))
    )


def _suits(input: Any, weight: Any, bias: Any) -> bool:
    if not (_is_dense(input) and _is_dense(weight) and weight.dim() == 2):
        return False
    outputs, inputs = weight.shape
    return bool(
        input.numel() >= _LEAST_ROWS * inputs
        and input.numel() * outputs >= _LEAST_PRODUCTS
        and input.shape[-1] == inputs
        and weight.is_contiguous()
        and (
            bias is None or (_is_dense(bias) and bias.shape == (outputs,) and bias.is_contiguous())
        )
    )
