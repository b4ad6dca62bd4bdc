"""What counts as the same reply, apart from rounding."""

import numpy as np

from ..._records.convert import Array

# The relative error that is put down to rounding where shapes differ, and so kernels do.
LEAST_TOLERANCE = 1e-4
# A value this large is taken to be a mask's stand-in for infinity, and sets no scale for others.
_HUGE = 1e4


def is_discrete(values: Array) -> bool:
    """Say whether these look like choices, which show a difference only now and then."""
    if values.dtype.kind not in "fc":
        return True
    return bool(values.any()) and np.array_equal(values, np.round(values))


def last_digits(values: Array) -> float:
    """Return the relative error of a few roundings in this dtype."""
    return 16 * float(np.finfo(values.dtype).eps) if values.dtype.kind in "fc" else 0.0


def visible_precision(values: Array) -> float:
    """Return the machine epsilon of the narrowest float type that holds all of these values."""
    if values.dtype.kind != "f" or is_discrete(values) or not values.any():
        return 0.0
    if not (values.astype(np.float32).view(np.uint32) & 0xFFFF).any():
        return 2.0**-7  # bfloat16
    if np.array_equal(values.astype(np.float16), values):
        return 2.0**-10
    return 0.0


def count_differences(expected: Array, actual: Array, tolerance: float, others: Array) -> int:
    """Count the elements that differ by more than the relative tolerance.

    An element near zero may be the sum of large terms, so the error allowed also grows with the
    usual size of the values in `others`, which are the same output for other rows.
    """
    if expected.dtype.kind not in "fc":
        return int(np.count_nonzero(expected != actual))
    if np.array_equal(expected, actual):
        return 0
    sizes = np.abs(others).astype(np.float64)
    sizes = sizes[sizes < _HUGE]
    usual = float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0
    close = np.isclose(actual, expected, rtol=tolerance, atol=tolerance * usual, equal_nan=True)
    return int(np.count_nonzero(~close))


def tolerance_for(values: Array, precision: float) -> float:
    """Return the relative error to allow between other kernels of this machine epsilon."""
    return max(last_digits(values), LEAST_TOLERANCE, 8 * precision)


def differ(expected: Array, actual: Array, precision: float) -> bool:
    return count_differences(expected, actual, tolerance_for(expected, precision), expected) > 0
