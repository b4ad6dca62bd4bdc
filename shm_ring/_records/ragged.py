"""Which values may go into a ragged field."""

from collections.abc import Sized
from typing import Any

import numpy as np

from .._errors import SpecError
from .convert import Array, as_array
from .field import Field
from .tree import where


def check_room(field: Field, rows: int, advice: str) -> None:
    """Refuse a ragged array of which a batch of so many rows, at its longest, cannot be allocated.

    The trial touches no memory, so it takes none.
    """
    if field.ragged != "array":
        return
    try:
        np.empty(rows * field.nbytes, np.uint8)
    except (MemoryError, ValueError):
        raise SpecError(
            f"{where(field.name)}: a batch of {rows} of {field._replace(name='')} takes "
            f"{rows * field.nbytes:,} bytes, which this machine cannot allocate: {advice}"
        ) from None


def as_items(field: Field, value: Any, batched: bool, most: int) -> Array:
    """Return the value as an array. One that is too long is refused before it is converted."""
    first = value[0] if batched and isinstance(value, list | tuple) and value else value
    if isinstance(first, list | tuple | range) and (first is not value or not batched):
        check_length(field, first, most)
    array = as_array(field.name, value)
    if not array.size and array.ndim <= 1 + batched and isinstance(value, list | tuple):
        return np.empty((len(array),) * batched + (0, *field.shape), field.dtype)
    if array.ndim > batched:
        check_length(field, range(array.shape[batched]), most)
    return array


def check_length(field: Field, items: Sized, most: int, unit: str = "items") -> None:
    if len(items) > most:
        raise SpecError(
            f"{where(field.name)}: expected at most max={most} {unit}, got {len(items)}"
        )


def as_text(field: Field, value: Any) -> str | bytes:
    if field.ragged == "str" and isinstance(value, str):
        check_length(field, value, field.max, "bytes of UTF-8")
        check_length(field, value.encode(errors="surrogatepass"), field.max, "bytes of UTF-8")
        return value
    if field.ragged == "bytes" and isinstance(value, bytes | bytearray | memoryview):
        check_length(field, data := bytes(value), field.max, "bytes")
        return data
    advice = "; send one text for each call, or serve with rows=" * isinstance(value, list)
    got = type(value).__name__
    raise SpecError(f"{where(field.name)}: expected {field.ragged}, got {got}{advice}")


def as_texts(field: Field, value: Any) -> list[str | bytes]:
    if not (isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)):
        raise SpecError(
            f"{where(field.name)}: expected a list of {field.ragged}, one for each row, "
            f"got {type(value).__name__}"
        )
    return [as_text(field, text) for text in value]
