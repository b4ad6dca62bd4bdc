"""Which values may go into which field."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from .._checks import brief
from .._errors import SpecError
from .tree import MAX_DEPTH, where

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

NUMERIC = "biufc"

# Every float type holds every integer up to this.
_ALWAYS_EXACT = 2048

_UNMASKED = {int, float, bool, np.ndarray}
_FLAT = str, bytes, bytearray, memoryview, range


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def refuse_masked(name: str, value: Any) -> None:
    """Raise SpecError if the value, or one in its lists, has masked entries: no mask travels."""
    masked = sys.modules.get("numpy.ma")
    if masked and type(value) is not np.ndarray and _is_masked(masked, value, 0):
        raise SpecError(
            f"{where(name)}: some values are masked, and the mask would be lost: "
            "send filled() values, and the mask as a field of its own"
        )


def _is_masked(masked: Any, value: Any, depth: int) -> bool:
    if isinstance(value, masked.MaskedArray):
        return value.dtype.kind in NUMERIC and bool(masked.is_masked(value))
    if not isinstance(value, Sequence) or isinstance(value, _FLAT) or depth > MAX_DEPTH:
        return False
    if set(map(type, value)) <= _UNMASKED:
        return False
    return any(_is_masked(masked, item, depth + 1) for item in value)


def as_array(name: str, value: Any) -> Array:
    """Return the value as an array of numbers. Where no dtype holds them all, they are objects."""
    refuse_masked(name, value)
    try:
        plain = _without_tensors(name, value) if "torch" in sys.modules else value
        array = np.asarray(plain)
        if array.dtype.kind in "fc" and _may_have_rounded(plain, array):
            array = np.asarray(plain, object)
    except SpecError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        got = type(value).__name__
        raise SpecError(
            f"{where(name)}: expected an array of numbers, and this {got} is not one: {error}"
        ) from None
    if array.dtype.kind == "O" and not isinstance(value, np.ndarray):
        items = [item[()] if isinstance(item, np.ndarray) else item for item in array.flat]
        if all(isinstance(item, int | float | complex | np.number | np.bool_) for item in items):
            return np.array(items, object).reshape(array.shape)
    if array.dtype.kind not in NUMERIC:
        raise SpecError(f"{where(name)}: expected numbers, got {brief(value)}")
    return array


def _without_tensors(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        return [_without_tensors(name, item) for item in value]
    if not is_tensor(value):
        return value
    tensor: Any = value
    if tensor.device.type != "cpu":
        raise SpecError(f"{where(name)}: expected a CPU tensor, got one on {tensor.device}")
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy(force=True)


def _may_have_rounded(value: Any, array: Array) -> bool:
    """NumPy makes floats of a list's integers if it has a float, or uint64 beside a signed one."""
    if not isinstance(value, list | tuple):
        return False
    with np.errstate(all="ignore"):
        return bool((np.abs(array.real) > _ALWAYS_EXACT).any()) and _has_integer(value)


def _has_integer(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_integer, value))
    return not isinstance(value, float) and np.asarray(value).dtype.kind in "iu"


def convert(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    """Cast the array. Floats are rounded to narrower floats, and nothing else may change."""
    source = array.dtype.kind
    if source == "c" and dtype.kind != "c":
        raise SpecError(f"{where(name)}: expected {dtype}, got {array.dtype}")
    with np.errstate(all="ignore"):
        if source == "O":
            return _convert_objects(name, array, dtype)
        if source != "b" and array.dtype != dtype and not (source in "fc" and dtype.kind in "fc"):
            _check_values(name, array, dtype)
        return array.astype(dtype, copy=False)


def _convert_objects(name: str, array: Array, dtype: np.dtype[Any]) -> Array:
    flat, result = array.reshape(-1), np.empty(array.size, dtype)
    whole = np.array([isinstance(item, int | np.integer) for item in flat], bool)
    integers = np.array([int(item) for item in flat[whole]], object)
    _check_values(name, integers, dtype)
    # NumPy takes a Python integer to a complex long double by way of a double.
    result[whole] = integers.astype(result.real.dtype)
    result[~whole] = convert(name, np.array(flat[~whole].tolist()), dtype)
    return result.reshape(array.shape)


def _check_values(name: str, array: Array, dtype: np.dtype[Any]) -> None:
    lost = _lost_in_float(array, dtype) if dtype.kind in "fc" else _lost_in_int(array, dtype)
    if lost is not None:
        raise SpecError(f"{where(name)}: expected {dtype}, got {brief(lost)}, which it cannot hold")


def _lost_in_int(array: Array, dtype: np.dtype[Any]) -> Any:
    if array.dtype.kind == "f":
        fractions = array[~np.isfinite(array) | (array != np.trunc(array))]
        if fractions.size:
            return float(fractions.flat[0])
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    ends = (int(array.min()), int(array.max())) if array.size else ()
    return next((end for end in ends if not least <= end <= most), None)


def _lost_in_float(array: Array, dtype: np.dtype[Any]) -> Any:
    info = np.finfo(dtype)
    digits = info.nmant + 1
    if not array.size or -(2**digits) <= int(array.min()) <= int(array.max()) <= 2**digits:
        return None
    for number in map(int, np.unique(array)):
        size = abs(number)
        trailing_zeros = max((size & -size).bit_length() - 1, 0)
        if size.bit_length() > info.maxexp or size.bit_length() - trailing_zeros > digits:
            return number
    return None
