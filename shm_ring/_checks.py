"""Checks of arguments, which refuse each bad one by name."""

import math
import numbers
import operator
import re
import reprlib
from typing import Any

from . import _core


def brief(value: Any) -> str:
    """Return a short repr, for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return f"a huge {type(value).__name__}"


def count(name: str, value: Any, most: int, least: int = 1) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise TypeError(f"{name} must be an integer, got {brief(value)}")
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most:,}, got {brief(number)}")
    return number


def seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be None or a number of seconds, got {brief(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not 0 <= number < math.inf:
        raise ValueError(
            f"{name} must be None, or 0 or more seconds and finite, got {brief(value)}"
        )
    return number


def segment_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {brief(name)}")
    if len(name) > _core.MAX_NAME or not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise ValueError(
            f"name must be 1 to {_core.MAX_NAME} letters, digits, '_', '.' or '-', "
            f"got {brief(name)}"
        )
    return name


def seats(clients: Any, rows: Any) -> tuple[int, int]:
    """Return a channel's clients and rows, with 0 rows for no leading axis."""
    return (
        count("clients", clients, _core.MAX_LANES),
        0 if rows is None else count("rows", rows, _core.MAX_ROWS),
    )


def max_batch(value: Any, rows: int) -> int | None:
    if value is None:
        return None
    number = count("max_batch", value, _core.MAX_LANES * _core.MAX_ROWS)
    if number < rows:
        raise ValueError(f"max_batch={number} is less than rows={rows}: a request is never split")
    return number


def method_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a method's name must be a string, got {brief(name)}")
    is_path = all(
        part.isdecimal() or (part.isidentifier() and not part.startswith("__"))
        for part in name.split(".")
    )
    if not is_path or len(name) > _core.MAX_FIELD_NAME:
        raise ValueError(
            "a method's name must be an identifier with no leading '__', or a dotted name such as "
            f"'layers.0.forward', got {brief(name)}"
        )
    return name
