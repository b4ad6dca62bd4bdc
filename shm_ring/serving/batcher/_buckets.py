"""`cuda_graphs=True`: every batch is padded to one of a few sizes, each with its own graph."""

import functools

import torch

from ..backends._devices import Device
from ..backends._tensors import repeated
from ._forward import Forward


def bucket(rows: int, max_batch: int) -> int:
    return min(1 << (rows - 1).bit_length(), max_batch)


class Bucketed:
    """Calls a `Forward` on fixed buffers, as a captured graph needs."""

    def __init__(self, forward: Forward, device: Device, max_batch: int) -> None:
        self._max_batch = max_batch
        self._forward, self._filler = forward, forward.filler
        self._buffers = [repeated(row, max_batch) for row in self._filler]
        self._replays = {}
        # The largest first, so that the others fit into the memory that it leaves in their pool.
        for power in reversed(range((max_batch - 1).bit_length() + 1)):
            size = bucket(1 << power, max_batch)
            self._replays[size] = device.capture(
                functools.partial(self._run, size), functools.partial(self._pad, 0, size)
            )

    def _run(self, size: int) -> list[torch.Tensor]:
        # New tensors each time, or a gradient or a reshape in place would reach the next batch.
        return self._forward([buffer[:size] for buffer in self._buffers])

    def _pad(self, rows: int, size: int) -> None:
        for buffer, row in zip(self._buffers, self._filler, strict=True):
            buffer[rows:size].copy_(row)
        self._forward.restore_filler()

    def __call__(self, columns: list[torch.Tensor]) -> list[torch.Tensor]:
        rows = columns[0].shape[0]
        size = bucket(rows, self._max_batch)
        for buffer, column in zip(self._buffers, columns, strict=True):
            buffer[:rows].copy_(column)
        if rows < size:
            self._pad(rows, size)
        return [reply[:rows] for reply in self._replays[size]()]
