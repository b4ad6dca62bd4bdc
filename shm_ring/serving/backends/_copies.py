"""Copying weights into and out of shared memory, as fast as memory allows."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ... import _core
from ..._records.convert import Array

_LARGE_BYTES = 1 << 20
_SERIAL_ITEMS = 1 << 14  # torch works on so few in the calling thread


def copy_in(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Copy to the CPU without torch's thread pool, which a forked sender lacks."""
    if not source.is_cpu:
        destination.copy_(source.detach())
    elif source.dtype != destination.dtype:
        plain = source.detach()
        if not plain.is_contiguous():
            copy_in(plain := torch.empty(source.shape, dtype=source.dtype, device="cpu"), source)
        pieces = (
            tensor.view(-1).chunk(plain.numel() // _SERIAL_ITEMS + 1)
            for tensor in (destination, plain)
        )
        for piece, values in zip(*pieces, strict=True):
            piece.copy_(values)
    elif not _stream(destination, source):
        np.copyto(_bits(destination), _bits(source))


class StreamingCopies(TorchFunctionMode):
    """Speeds up the large `copy_` calls of `load_state_dict`, which still runs its hooks."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.copy_ and len(args) == 2 and _stream(*args):
            torch.autograd.graph.increment_version(args[0])
            return args[0]
        return func(*args, **kwargs or {})


def _stream(destination: torch.Tensor, source: Any) -> bool:
    """Copy, if both are large blocks of the same plain bytes. Say whether it did."""
    alike = (
        all(map(_is_plain, (destination, source)))
        and (destination.dtype, destination.shape) == (source.dtype, source.shape)
        and is_large(source)
        and abs(destination.data_ptr() - source.data_ptr()) >= source.nbytes
    )
    if alike:
        _core.copy_uncached(_bits(destination), _bits(source))
    return bool(alike)


def is_large(value: Any) -> bool:
    return _is_plain(value) and value.nbytes >= _LARGE_BYTES


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
    )


def _bits(tensor: torch.Tensor) -> Array:
    """Return a view of raw items. `numpy()` lacks bfloat16, and fixes a storage's size for good."""
    plain, size = tensor.detach().resolve_conj().resolve_neg(), tensor.element_size()
    if not plain.numel():
        return np.empty(plain.shape, f"V{size}")
    interface = {
        "version": 3,
        "data": (plain.data_ptr(), False),
        "shape": tuple(plain.shape),
        "strides": tuple(size * stride for stride in plain.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=plain))
