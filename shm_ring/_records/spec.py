"""The plain description of a record: its fields, and how they nest."""

from collections.abc import Collection, Iterable
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from .._errors import SpecError
from . import tree as _tree
from .convert import as_array, convert, is_tensor, refuse_masked
from .field import Field
from .ragged import as_items, as_text, as_texts

__all__ = ["NO_ARGUMENTS", "OBJECT_REPLY", "OBJECT_REQUEST", "Field", "Slot", "Spec"]


class Spec(NamedTuple):
    tree: _tree.Tree
    fields: tuple[Field, ...]

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    @property
    def max_length(self) -> int:
        """The most items that its ragged arrays can have, or 0 if there are none."""
        return min((field.max for field in self.fields if field.ragged == "array"), default=0)

    @property
    def positional(self) -> int | None:
        """How many positional arguments its example has, if that is an Args."""
        return self.tree.positional if self.tree else None

    @property
    def takes_args(self) -> bool:
        return self.positional is not None

    @property
    def takes_nothing(self) -> bool:
        """Whether its example is `Args()`."""
        return self.tree == NO_ARGUMENTS.tree

    @property
    def is_object(self) -> bool:
        return self.fields[0].ragged == "object"

    @property
    def keywords(self) -> tuple[str, ...]:
        return _tree.keywords(self.tree)

    def with_ragged(self, indices: Collection[int], most: int) -> "Spec":
        """Return the spec in which these fields' first axis is a length of up to `most`."""
        fields = (
            field._replace(shape=field.shape[1:], ragged="array", max=most)
            if i in indices
            else field
            for i, field in enumerate(self.fields)
        )
        return Spec(self.tree, tuple(fields))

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
        checked. The codec knows an Args as a dict.
        """
        if batched and not out and self._lists_records(value):
            records = [self.flatten(self.conform(record, False, False)) for record in value]
            leaves: list[Any] = [[record[i] for record in records] for i in range(len(self.fields))]
        else:
            leaves = _tree.flatten(self.tree, value, in_order=out)
        sizes: dict[str, int] = {}
        pairs = zip(self.fields, leaves, strict=True)
        fitted = [self._fit(field, leaf, batched, out, sizes) for field, leaf in pairs]
        tree = self.tree._replace(positional=None) if self.tree and self.takes_args else self.tree
        return _tree.unflatten(tree, iter(fitted))

    def _fit(self, field: Field, leaf: Any, batched: bool, out: bool, sizes: dict[str, int]) -> Any:
        """`sizes` has the rows and the length, as the first field to show each of them had it."""
        if field.is_text:
            return _fit_texts(field, leaf, sizes) if batched else as_text(field, leaf)
        if field.ragged:
            array = as_items(field, leaf, batched, self.max_length)
        elif batched and isinstance(leaf, list) and not leaf and not out:
            array = np.empty((0, *field.shape), field.dtype)
        else:
            array = _as_target(field, leaf, batched) if out else as_array(field.name, leaf)
        axes = ["n"] * batched + ["length"] * bool(field.ragged)
        if array.ndim == len(axes) + len(field.shape):
            for axis, size in zip(axes, array.shape, strict=False):
                sizes.setdefault(axis, size)
        shape = (*(sizes.get(axis, axis) for axis in axes), *field.shape)
        if array.shape != shape or (out and array.dtype != field.dtype):
            expected = str(shape).replace("'", "")
            if field.ragged and "length" in sizes:
                note = ": all ragged arrays have one length"
            elif not batched and array.ndim and array.shape[1:] == shape:
                note = ": leave out the batch axis"
            else:
                note = ""
            raise SpecError(
                f"{'out= ' if out else ''}{_tree.where(field.name)}: expected {field.dtype} "
                f"{expected}, got {array.dtype} {array.shape}{note}"
            )
        if out:
            return array if is_tensor(leaf) else leaf
        return convert(field.name, array, field.dtype)

    def _lists_records(self, value: Any) -> bool:
        """A list may stand for a tuple too, but then its items are columns, and no records."""
        if self.tree is None or not isinstance(value, list):
            return False
        return self.tree.keys is not None or not value or isinstance(value[0], tuple | list)


# The spec of `Args()`. A record without fields would mean that there is no such call, so it has one
# of no bytes, which is not in its tree.
NO_ARGUMENTS = Spec(_tree.Branch((), keys=(), positional=0), (Field("", np.dtype(np.uint8), (0,)),))

# An object may have any size, and `max` is how much of it a slot holds. A client allocates that for
# each reply before it asks, and for a request only what it sends.
OBJECT_REQUEST = Spec(None, (Field("", np.dtype(np.uint8), (), "object", 128 << 10),))
OBJECT_REPLY = Spec(None, (Field("", np.dtype(np.uint8), (), "object", 16 << 10),))


def _fit_texts(field: Field, leaf: Any, sizes: dict[str, int]) -> list[str | bytes]:
    texts = as_texts(field, leaf)
    if sizes.setdefault("n", len(texts)) != len(texts):
        raise SpecError(f"{_tree.where(field.name)}: expected {sizes['n']} rows, got {len(texts)}")
    return texts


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
