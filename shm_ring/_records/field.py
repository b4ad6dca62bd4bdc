"""One field of a record."""

import math
from typing import Any, NamedTuple

import numpy as np

# What `Field.ragged` can be, in the order of enum sr_ragged.
RAGGED_KINDS = (None, "array", "str", "bytes", "object")


class Field(NamedTuple):
    """Of a ragged array, the dtype and shape are one item's. A text's item is a byte."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    ragged: str | None = None
    max: int = 0
    pad: Any = 0

    @property
    def is_text(self) -> bool:
        """Whether a batch holds it as a list."""
        return self.ragged in ("str", "bytes", "object")

    @property
    def nbytes(self) -> int:
        """The most that one row takes."""
        return self.dtype.itemsize * math.prod(self.shape) * (self.max or 1)

    def __str__(self) -> str:
        if self.ragged == "object":
            return "object"
        item = self.ragged if self.is_text else f"{self.dtype} {self.shape}"
        form = f"Ragged({item}, max={self.max})" if self.ragged else item
        return f"{self.name}{': ' if self.name else ''}{form}"
