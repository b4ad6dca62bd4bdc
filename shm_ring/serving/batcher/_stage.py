"""One set of buffers, and the batch that is passing through it."""

import functools
from typing import Any

import numpy as np
import torch

from ..._records.spec import Field
from ..._transport.batcher import Batcher
from ..backends._devices import Device
from ..backends._tensors import dtype_of
from ._forward import Forward

_POSITIONS = Field("positions", np.dtype(np.int64), ())


class Stage:
    """Gather fills the host buffers; `upload`, the model, `download` and `replies` follow."""

    def __init__(self, index: int, batcher: Batcher, device: Device, forward: Forward) -> None:
        size = batcher._max_batch

        def buffers(fields: tuple[Field, ...]) -> list[torch.Tensor]:
            return [device.host_buffer((size, *field.shape), dtype_of(field)) for field in fields]

        self.index = index
        self.launched_at = 0.0
        self._reply = forward.reply
        *inputs, positions = buffers((*forward.request.fields, _POSITIONS))
        self.positions, self.flags = positions.numpy(), np.zeros(size, np.uint8)
        arrays = forward.request.unflatten(tensor.numpy() for tensor in inputs)
        batcher._bind(index, arrays, self.positions, self.flags)
        inputs += [positions] if forward.memory else []

        self.copier = device.copier()
        self._host_inputs = _Heads(inputs)
        if self.copier:
            self._device_inputs = _Heads([torch.empty_like(t, device=device.where) for t in inputs])
            self._host_replies = _Heads(buffers(forward.reply.fields))
        self._replies: list[torch.Tensor] = []

    def upload(self, rows: int) -> list[torch.Tensor]:
        if not self.copier:
            return self._host_inputs(rows)
        columns = self._device_inputs(rows)
        self.copier.upload(list(zip(columns, self._host_inputs(rows), strict=True)))
        return columns

    def download(self, tensors: list[torch.Tensor], rows: int) -> None:
        self._replies = self._host_replies(rows) if self.copier else tensors
        if self.copier:
            self.copier.download(list(zip(self._replies, tensors, strict=True)))

    def done(self) -> bool:
        return not self.copier or self.copier.done()

    def replies(self) -> tuple[Any, int]:
        """Wait for the device, and return the replies with the nanoseconds of its copies."""
        copy_ns = self.copier.wait() if self.copier else 0
        tensors, self._replies = self._replies, []
        return self._reply.unflatten(map(_array, tensors)), copy_ns


def _array(tensor: torch.Tensor) -> Any:
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):  # it has a gradient, say; forcing always would cost more
        return tensor.numpy(force=True)


class _Heads:
    """The first rows of some buffers, as new tensors: a model may reshape its input in place."""

    def __init__(self, buffers: list[torch.Tensor]) -> None:
        self._slices = functools.lru_cache(1024)(lambda rows: [b[:rows] for b in buffers])

    def __call__(self, rows: int) -> list[torch.Tensor]:
        return [tensor.detach() for tensor in self._slices(rows)]
