"""A batch of calls with no arguments: the method runs for each, and its outputs become rows."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._records.convert import is_tensor
from ._outputs import map_outputs


def call_for_each_row(method: Callable[[], Any], rows: int) -> Any:
    """No two callers share an output, since the method may draw random numbers or count."""
    outputs = [map_outputs(_copy, method()) for _ in range(rows)]
    return map_outputs(_stack, *outputs)


def _copy(output: Any) -> Any:
    """The next call may change what this one returned."""
    return output.clone() if is_tensor(output) else np.array(output)


def _stack(*rows: Any) -> Any:
    return sys.modules["torch"].stack(rows) if is_tensor(rows[0]) else np.stack(rows)
