"""Recurrent state and params, kept on the device with one row for each client's row position."""

from typing import Any

import numpy as np
import torch

from ... import _core
from ..._records.convert import Array
from ..._records.example import Example
from .._config import WorkerConfig
from ..backends._tensors import OutputChecker, repeated, tensors_of


class Table:
    """One record per position."""

    def __init__(self, example: Example, positions: int, device: torch.device) -> None:
        self.spec = example.spec
        self._device = device
        self._defaults = tensors_of(example, device)
        self._columns = [repeated(default, positions) for default in self._defaults]

    def take(self, positions: torch.Tensor) -> Any:
        return self.spec.unflatten(column.index_select(0, positions) for column in self._columns)

    def put(self, positions: torch.Tensor, tensors: list[torch.Tensor]) -> None:
        for column, tensor in zip(self._columns, tensors, strict=True):
            column.index_copy_(0, positions, tensor.to(self._device))

    def restore(self, positions: Array) -> None:
        if len(positions):
            index = torch.from_numpy(positions).to(self._device, non_blocking=True)
            self.put(index, [row.expand(len(index), *row.shape) for row in self._defaults])

    def restore_one(self, position: int) -> None:
        for column, default in zip(self._columns, self._defaults, strict=True):
            column[position].copy_(default)

    def read(self, first: int, rows: int) -> Any:
        return self.spec.unflatten(c[first : first + rows].numpy(force=True) for c in self._columns)

    def write(self, first: int, records: Any) -> None:
        for column, array in zip(self._columns, self.spec.flatten(records), strict=True):
            column[first : first + len(array)].copy_(torch.from_numpy(array))


class ClientState:
    """The tables of a server that has `state=` or `params=`."""

    def __init__(self, config: WorkerConfig, device: torch.device) -> None:
        # Dry runs, warm-ups and padding use one more position, which belongs to no client.
        self.scratch = config.positions
        self.state = config.state and Table(config.state, self.scratch + 1, device)
        self.params = config.params and Table(config.params, self.scratch + 1, device)
        self.state_layout = config.state and OutputChecker("state", config.state.spec)

    def apply_resets(self, positions: Array, flags: Array) -> None:
        """Restore the defaults that the rows' flags ask for. Doing so twice is harmless."""
        if not flags.any():
            return
        for table, flag in (self.state, _core.ROW_RESET), (self.params, _core.ROW_DEFAULT_PARAMS):
            if table:
                table.restore(positions[(flags & flag) != 0])

    def run_control(self, first: int, flags: bytes, params: Any) -> Any:
        """Set a client's params, or if it sent none, return its state."""
        self.apply_resets(np.arange(first, first + len(flags)), np.frombuffer(flags, np.uint8))
        if params is None:
            assert self.state
            return self.state.read(first, len(flags))
        assert self.params
        self.params.write(first, params)
        return None
