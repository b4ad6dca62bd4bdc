"""The rows that a model is checked on: made up from its example, or taken from real requests."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from ..._records.convert import Array
from ..._records.field import Field

# One value for each field. A ragged array has its own length, and a text is a str or bytes.
Row: TypeAlias = list[Any]

_LARGER = 30  # how much larger a neighbour is than the row that it stands beside
_MOST_DRAWS = 4099  # a larger field repeats its values, which is much faster than drawing them
_ATTEMPTS = 50

# The ways to vary a field, from the most telling to the one that a model is likeliest to accept.
_FLOAT_STYLES = ("signed", "between 0 and 1", "near the example")
_INTEGER_STYLES = ("wide", "below 5", "0 or 1", "example or next", "example or previous")
_TEXT_STYLES = ("words", "repeats")
_WORDS = ("the", "a", "red", "fox", "runs", "over", "seven", "old", "bridges", "at", "night")


class Refused(Exception):
    """These probes cannot tell anything, because the model rejects them or they do not differ."""


class Probes(Protocol):
    are_real: bool  # so that a NaN in their reply is no sign of a refusal

    def rows(self, count: int) -> list[Row]:
        """Return rows for one batch."""

    def other_than(self, row: Row) -> Row:
        """Return a row that differs from this one."""


def are_equal(one: Row, other: Row) -> bool:
    return all(map(_is_equal, one, other))


def _is_equal(one: Any, other: Any) -> bool:
    return one == other if isinstance(one, str | bytes) else np.array_equal(one, other)


class RealProbes:
    """Rows of real requests, of which at least two differ."""

    are_real = True

    def __init__(self, rows: Sequence[Row]) -> None:
        self._turns = itertools.cycle(rows)

    def rows(self, count: int) -> list[Row]:
        return list(itertools.islice(self._turns, count))

    def other_than(self, row: Row) -> Row:
        return next(other for other in self._turns if not are_equal(row, other))


class MadeUpProbes:
    """Seeded random rows in one style. Their ragged arrays have `length` items, or one fewer."""

    are_real = False

    def __init__(
        self,
        fields: Sequence[Field],
        example: Row,
        length: int,
        styles: dict[str, str],
        has_large_neighbours: bool,
    ) -> None:
        self._fields, self._example, self._length = fields, example, length
        self._styles, self._has_large_neighbours = styles, has_large_neighbours
        self._masks = _likely_masks(fields, example)
        self._random = np.random.default_rng(0)

    def rows(self, count: int) -> list[Row]:
        indices = range(len(self._fields))
        return [[self._value(i, self._length, False) for i in indices] for _ in range(count)]

    def other_than(self, row: Row) -> Row:
        length = max(self._length - 1, 1)
        return [self._other_value(index, value, length) for index, value in enumerate(row)]

    def _other_value(self, index: int, old: Any, length: int) -> Any:
        field = self._fields[index]
        is_fixed = index in self._masks or 0 in field.shape
        for _ in range(_ATTEMPTS):
            value = self._value(index, length, self._has_large_neighbours)
            if is_fixed or not _is_equal(value, old):
                return value
        raise Refused

    def _value(self, index: int, length: int, is_large: bool) -> Any:
        field, example = self._fields[index], self._example[index]
        if field.is_text:
            return self._text(field, example, is_large)
        shape = (length, *field.shape) if field.ragged else field.shape
        around = np.broadcast_to(example, shape)
        if index in self._masks or not around.size:
            return around
        if field.dtype.kind in "fc":
            return self._floats(around, is_large)
        if field.dtype.kind == "b":
            return self._booleans(around)
        values = self._integers(around, is_large)
        if field.ragged:  # a model may take the pad value for padding, wherever it stands
            values[values == field.pad] = int(field.pad) ^ 1
        return values

    def _noise(self, shape: tuple[int, ...], kind: str, *bounds: float) -> Array:
        count = min(int(np.prod(shape)), _MOST_DRAWS)
        return np.resize(getattr(self._random, kind)(*bounds, size=count), shape)

    def _floats(self, example: Array, is_large: bool) -> Array:
        style, scale = self._styles["float"], _LARGER if is_large else 1
        if style == "signed":
            values = self._noise(example.shape, "normal", 0, scale)
        elif style == "between 0 and 1":
            values = self._noise(example.shape, "uniform", 0.1 * scale, 0.9 * scale)
        else:
            shift = self._noise(example.shape, "uniform", 0.01, 0.02 * scale)
            values = example + shift * np.where(example == 0, 1, example)
        return np.asarray(values, example.dtype)

    def _booleans(self, example: Array) -> Array:
        values = self._noise(example.shape, "integers", 0, 2).astype(bool)
        if values.ndim and values.shape[-1] > 1:  # as a mask, it must allow and forbid something
            allowed, forbidden = self._random.choice(values.shape[-1], 2, replace=False)
            values[..., allowed], values[..., forbidden] = True, False
        return values

    def _integers(self, example: Array, is_large: bool) -> Array:
        style, shape = self._styles["integer"], example.shape
        if style == "wide":
            is_image = example.dtype == np.uint8
            bounds = (10, 256 if is_image else 100) if is_large else (1, 30 if is_image else 10)
            values = self._noise(shape, "integers", *bounds)
        elif style in ("below 5", "0 or 1"):
            values = self._noise(shape, "integers", 0, 5 if style == "below 5" else 2)
        else:
            steps = self._noise(shape, "integers", 0, 2).astype(example.dtype)
            values = example + steps if style == "example or next" else example - steps
        return np.array(values, example.dtype)

    def _text(self, field: Field, example: str | bytes, is_large: bool) -> str | bytes:
        count = int(self._random.integers(8, 12) if is_large else self._random.integers(1, 4))
        if self._styles["text"] == "repeats":
            return example * min(self._length + count - 1, field.max)
        words = " ".join(self._random.choice(_WORDS, count))[: field.max]
        return words if isinstance(example, str) else words.encode()


def _likely_masks(fields: Sequence[Field], example: Row) -> set[int]:
    """Return the ragged fields that seem to mark the padding. They keep the example's values."""
    ragged = [index for index, field in enumerate(fields) if field.ragged == "array"]
    masks = [
        index
        for index in ragged
        if fields[index].pad in (0, 1) and np.all(example[index] == 1 - int(fields[index].pad))
    ]
    return set(masks if len(masks) < len(ragged) else masks[1:])


def made_up_probes(fields: Sequence[Field], example: Row, length: int) -> Iterator[Probes]:
    """Yield probes in each style that bears on these fields, the most telling first."""
    kinds = {"text" if field.is_text else field.dtype.kind for field in fields}
    choices = {
        "float": _FLOAT_STYLES if kinds & {"f", "c"} else [""],
        "integer": _INTEGER_STYLES if kinds & {"i", "u"} else [""],
        "text": _TEXT_STYLES if "text" in kinds else [""],
    }
    for has_large_neighbours in True, False:
        for chosen in itertools.product(*choices.values()):
            styles = dict(zip(choices, chosen, strict=True))
            yield MadeUpProbes(fields, example, length, styles, has_large_neighbours)
