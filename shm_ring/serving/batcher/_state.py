"""Recurrent state and params, kept on the device with one row for each client's row position."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import _core
from ..._records.convert import Array
from ..._records.example import Example
from ..._records.spec import Field
from ..backends._protocol import Backend


class Table:
    """One record per position, then one that holds the defaults, and one that nobody reads.

    A position that has been reset reads the defaults, so a reset costs the device nothing.
    """

    def __init__(self, backend: Backend, name: str, example: Example, positions: int) -> None:
        self.name, self.example, self.spec, self._backend = name, example, example.spec, backend
        self.default, self.scratch = positions, positions + 1
        self.source = np.full(positions, self.default)
        self._columns = [
            backend.column(np.repeat(value[None], positions + 2, axis=0))
            for value in example.values
        ]

    def take(self, rows: Any) -> Any:
        take, wrap = self._backend.take, self._backend.wrap
        return self.spec.unflatten([wrap(take(column, rows)) for column in self._columns])

    def put(self, rows: Any, values: Sequence[Any]) -> None:
        for column, value in zip(self._columns, values, strict=True):
            self._backend.put(column, rows, value)

    def read(self, positions: Array) -> Any:
        backend = self._backend
        rows = backend.column(self.source[positions])
        return self.spec.unflatten(backend.to_host(backend.take(c, rows)) for c in self._columns)

    def write(self, positions: Array, records: Any) -> None:
        self.put(self._backend.column(positions), self.spec.flatten(records))
        self.source[positions] = positions


class ClientState:
    """The tables of a server that has `state=` or `params=`.

    It adds columns to each batch: the rows of params to read, and of state to read and to write.
    """

    def __init__(self, backend: Backend) -> None:
        config = backend.config
        self.state = config.state and Table(backend, "state", config.state, config.positions)
        self.params = config.params and Table(backend, "params", config.params, config.positions)
        self.tables = [table for table in (self.params, self.state) if table]
        self.filler = [self.params.default] if self.params else []
        self.filler += [self.state.default, self.state.scratch] if self.state else []
        self.fields = tuple(Field("rows", np.dtype(np.int64), ()) for _ in self.filler)

    def locate(self, positions: Array, flags: Array, columns: Sequence[Array]) -> None:
        """Fill in a batch's added columns."""
        self._apply_resets(positions, flags)
        rows = len(positions)
        if self.params:
            columns[0][:rows] = self.params.source[positions]
        if self.state:
            columns[-2][:rows] = self.state.source[positions]
            columns[-1][:rows] = positions

    def commit(self, positions: Array) -> None:
        """Note that a batch has written its state."""
        if self.state:
            self.state.source[positions] = positions

    def _apply_resets(self, positions: Array, flags: Array) -> None:
        """Doing so twice is harmless."""
        if not np.count_nonzero(flags):
            return
        for table, flag in (self.state, _core.ROW_RESET), (self.params, _core.ROW_DEFAULT_PARAMS):
            if table:
                table.source[positions[(flags & flag) != 0]] = table.default

    def run_control(self, first: int, flags: bytes, params: Any) -> Any:
        """Set a client's params, or if it sent none, return its state."""
        positions = np.arange(first, first + len(flags))
        self._apply_resets(positions, np.frombuffer(flags, np.uint8))
        if params is None:
            assert self.state
            return self.state.read(positions)
        assert self.params
        self.params.write(positions, params)
        return None
