"""What a model returns: learning its layout, and checking each batch against that."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..._errors import SpecError
from ..._records.example import read_example
from ..._records.spec import Spec
from ..._records.tree import MAX_DEPTH, join, where
from ..backends._protocol import Backend


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping)


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if _is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return None


def _like(value: Any, children: dict[Any, Any]) -> Any:
    if not isinstance(value, tuple | list):
        return children
    return getattr(value, "_make", tuple)(children.values())


def map_outputs(function: Callable[..., Any], *values: Any) -> Any:
    """Call the function on the arrays that have the same place in each of the values."""
    first, *others = map(_children, values)
    if first is None:
        return None if values[0] is None else function(*values)
    if any(other is None or other.keys() != first.keys() for other in others):
        raise SpecError("how the model's output nests differs from one call to the next")
    children = [first, *(other or {} for other in others)]
    return _like(
        values[0], {key: map_outputs(function, *(each[key] for each in children)) for key in first}
    )


def without_dataclasses(value: Any) -> Any:
    children = _children(value)
    if children is None:
        return value
    return _like(value, {key: without_dataclasses(child) for key, child in children.items()})


def has_dataclass(value: Any) -> bool:
    return _is_dataclass(value) or any(map(has_dataclass, (_children(value) or {}).values()))


def spec_of(backend: Backend, output: Any) -> Spec:
    """Describe one row of a batch of outputs."""

    def blank(value: Any, path: str, depth: int) -> Any:
        if (children := _children(value)) is not None and depth <= MAX_DEPTH:
            rows = {key: blank(each, join(path, key), depth + 1) for key, each in children.items()}
            return _like(value, rows)
        if value is None and depth:
            return None
        try:
            column, dtype = backend.unwrap(value)
        except TypeError as error:
            what = "tensors" if backend.config.backend == "torch" else "numeric arrays"
            advice = " (a list is a tuple of outputs)" if np.isscalar(value) and depth else ""
            raise SpecError(
                f"the model must return {what}, or dicts, tuples and dataclasses of them, and "
                f"{f'output {path!r}' if path else 'its output'} is {error}{advice}. "
                "With returns=object it may return any object for each request"
            ) from None
        return np.broadcast_to(np.zeros((), dtype), tuple(column.shape[1:]))

    return read_example("the model's output", blank(output, "", 0), allow_none=True).spec


def with_lengths(short: Spec, long: Spec, lengths: tuple[int, int]) -> Spec:
    """Make ragged each field that followed a request's length through two dry runs."""
    if short.tree != long.tree:
        raise SpecError("how the model's output nests depends on the request's length")
    ragged = []
    for i, (one, other) in enumerate(zip(short.fields, long.fields, strict=True)):
        if one == other:
            continue
        follows = (*one.shape[:1], *other.shape[:1]) == lengths
        if not follows or (one.dtype, one.shape[1:]) != (other.dtype, other.shape[1:]):
            raise SpecError(
                f"the model's output: {where(one.name)} depends on the request's length other "
                f"than by its second axis: a row was {one.dtype} {one.shape}, and for a longer "
                f"request {other.dtype} {other.shape}"
            )
        ragged.append(i)
    return long.with_ragged(ragged, lengths[1]) if ragged else long


class OutputChecker:
    def __init__(self, backend: Backend, what: str, spec: Spec) -> None:
        self._unwrap, self._what, self._spec = backend.unwrap, what, spec

    def check(self, value: Any, rows: int, length: int) -> list[Any]:
        """Return its columns, or raise SpecError."""
        spec = self._spec
        try:
            columns = [value] if spec.tree is None else spec.flatten(value)
            for i, field in enumerate(spec.fields):
                try:
                    column, dtype = self._unwrap(columns[i])
                except TypeError as error:
                    raise SpecError(f"{where(field.name)}: expected numbers, got {error}") from None
                shape = (rows, length, *field.shape) if field.ragged else (rows, *field.shape)
                if column.shape != shape or dtype != field.dtype:
                    raise SpecError(
                        f"{where(field.name)}: expected {field.dtype} {shape}, batch-first, "
                        f"got {dtype} {tuple(column.shape)}"
                    )
                columns[i] = column
        except SpecError as error:
            cause = str(error).removeprefix(f"{where('')}: ")
            raise SpecError(f"the model's {self._what} for {rows} rows: {cause}") from None
        return columns
