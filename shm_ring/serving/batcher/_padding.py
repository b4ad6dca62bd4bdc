"""`batch_sizes=`: a batch is filled up with copies of its last row, whose replies are dropped.

A real row is one that the model is sure to accept, as an example's need not be.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backends._protocol import Backend


class Padding:
    def __init__(self, backend: Backend, sizes: Sequence[int]) -> None:
        self._backend, self.sizes = backend, sizes

    def size_for(self, rows: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, rows)]

    def fill(self, columns: Sequence[Any], rows: int) -> tuple[Sequence[Any], int]:
        """Return the columns at the next of the sizes, and that size."""
        size = self.size_for(rows)
        if size == rows:
            return columns, size
        sources = self._backend.column(np.minimum(np.arange(size), rows - 1))
        filled = [
            column + column[-1:] * (size - rows)
            if isinstance(column, list)
            else self._backend.take(column, sources)
            for column in columns
        ]
        return filled, size
