"""Replies that are objects, as arrays that the check can compare.

A reply has a form, which must stay exactly the same, and floats, which may be rounded otherwise.
"""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._records.convert import Array, is_tensor
from ..._records.field import Field

_FLOATS = 256  # of a reply that has more, so many are taken at even steps
_MAX_DEPTH = 16
_DIGITS = 4  # of the form's checksum, a byte each


class Summaries:
    def __init__(self, example_reply: Any) -> None:
        # Whole numbers make the check try more rows, which only a reply without floats needs.
        self._offset = 0.5 if _Parts(example_reply).floats else 0.0
        self.fields = [
            Field("", np.dtype(np.float64), (_DIGITS,)),
            Field("", np.dtype(np.float32), (_FLOATS,)),
        ]

    def of(self, replies: list[Any]) -> list[Array]:
        parts = [_Parts(reply) for reply in replies]
        checksums = np.array([each.checksum for each in parts], np.uint32)
        forms = checksums.view(np.uint8).reshape(-1, _DIGITS) + self._offset
        return [forms, np.stack([each.sample() for each in parts])]


class _Parts:
    def __init__(self, reply: Any) -> None:
        self.checksum = 0
        self.floats: list[Array] = []
        self._add(reply, 0)

    def sample(self) -> Array:
        floats = np.concatenate([*self.floats, np.zeros(0, np.float32)])
        if not floats.size:
            return np.full(_FLOATS, 0.5, np.float32)  # which does not look like a choice
        places = np.linspace(0, floats.size - 1, _FLOATS).round().astype(int)
        return np.take(floats, places)

    def _note(self, value: Any) -> None:
        data = value if isinstance(value, bytes) else ascii(value).encode()
        self.checksum = zlib.crc32(data, self.checksum)

    def _add(self, value: Any, depth: int) -> None:
        self._note(type(value).__name__)
        if isinstance(value, str | bytes | int | None):
            self._note(value)
        elif isinstance(value, float) or hasattr(value, "__array__"):
            self._add_array(value, depth)
        elif depth < _MAX_DEPTH:
            for child in _children(value):
                self._add(child, depth + 1)

    def _add_array(self, value: Any, depth: int) -> None:
        if is_tensor(value):
            value = (value.float() if value.is_floating_point() else value).numpy(force=True)
        array = np.asarray(value)
        self._note(array.shape)
        if array.dtype.kind in "fc":
            self.floats.append(array.real.astype(np.float32).ravel())
        elif array.dtype.hasobject:
            self._add(list(array.flat), depth + 1)
        else:
            self._note(array.tobytes())


def _children(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).items())
