"""The plain description of a record: its fields, and how they nest."""

import math
from collections.abc import Iterable
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from .._errors import SpecError
from . import tree as _tree
from .convert import as_array, convert, is_tensor, refuse_masked


class Field(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.name}{': ' if self.name else ''}{self.dtype} {self.shape}"


class Spec(NamedTuple):
    tree: _tree.Tree
    fields: tuple[Field, ...]

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    def flatten(self, value: Any) -> list[Any]:
        return _tree.flatten(self.tree, value)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return _tree.unflatten(self.tree, iter(leaves))

    def plan(self) -> list[Any]:
        """Return the tree as `_core.Codec` reads it."""
        dtypes = (field.dtype for field in self.fields)
        return [
            next(dtypes)
            if node is None
            else None
            if node.is_none
            else (len(node.children), _tree.class_of(node.named) if node.named else node.keys)
            for node in _tree.walk(self.tree)
        ]

    def conform(self, value: Any, batched: bool, out: bool) -> Any:
        """Return the value as arrays that fit exactly, or raise SpecError.

        The codec calls this for whatever it cannot copy as it is. With `batched` the value has a
        leading axis or is a list of records. With `out` it is to be written to, so it is only
        checked.
        """
        if batched and not out and self._lists_records(value):
            records = [self.flatten(self.conform(record, False, False)) for record in value]
            leaves: list[Any] = [[record[i] for record in records] for i in range(len(self.fields))]
        else:
            leaves = _tree.flatten(self.tree, value, in_order=out)
        arrays, rows = [], None
        for field, leaf in zip(self.fields, leaves, strict=True):
            array = _as_target(field, leaf, batched) if out else as_array(field.name, leaf)
            if batched and isinstance(leaf, list) and not leaf:
                array = np.empty((0, *field.shape), field.dtype)
            if batched and rows is None and array.ndim == len(field.shape) + 1:
                rows = len(array)
            shape = (rows, *field.shape) if batched else field.shape
            if array.shape != shape or (out and array.dtype != field.dtype):
                expected = str(shape).replace("None", "n")
                raise SpecError(
                    f"{'out= ' if out else ''}{_tree.where(field.name)}: expected {field.dtype} "
                    f"{expected}, got {array.dtype} {array.shape}"
                )
            if out:
                arrays.append(array if is_tensor(leaf) else leaf)
            else:
                arrays.append(convert(field.name, array, field.dtype))
        return self.unflatten(arrays)

    def _lists_records(self, value: Any) -> bool:
        """A list may stand for a tuple too, but then its items are columns, and no records."""
        if self.tree is None or not isinstance(value, list):
            return False
        return self.tree.keys is not None or not value or isinstance(value[0], tuple | list)


def _as_target(field: Field, leaf: Any, batched: bool) -> np.ndarray[Any, Any]:
    if not batched and not field.shape and isinstance(leaf, np.generic | int | float | complex):
        return np.empty((), field.dtype)
    if is_tensor(leaf):
        try:
            leaf = leaf.numpy()
        except (TypeError, RuntimeError) as error:
            raise SpecError(f"out= {_tree.where(field.name)}: {error}") from None
    if not isinstance(leaf, np.ndarray) or not (leaf.flags.writeable and leaf.flags.c_contiguous):
        raise SpecError(
            f"out= {_tree.where(field.name)}: expected a writable, C-contiguous array, "
            f"got {'another array' if isinstance(leaf, np.ndarray) else type(leaf).__name__}"
        )
    return leaf


class Slot(dict[_tree.Key, Any]):
    """A lent record's dict. Assigning to a key, or a whole record to `[...]`, writes through."""

    __slots__ = ()

    def __setitem__(self, key: _tree.Key | EllipsisType, value: Any) -> None:
        if isinstance(key, EllipsisType):
            self.update(value)
        else:
            _write_through(str(key), self[key], value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> "Slot":  # type: ignore[override,misc]
        self.update(other)
        return self


def _write_through(name: str, target: Any, value: Any) -> None:
    if isinstance(target, Slot):
        target.update(value)
    elif isinstance(target, tuple):
        for inner, item in zip(target, value, strict=True):
            _write_through(name, inner, item)
    elif target is not value:
        refuse_masked(name, value)
        target[...] = value
