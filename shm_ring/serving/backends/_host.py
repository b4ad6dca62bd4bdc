"""A batch in the host's memory: its shapes and padding, and the stage of a model on the CPU."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._records.convert import Array
from ..._records.spec import Field
from ._protocol import Backend, Call, Stage


def bucket(count: int, most: int) -> int:
    return min(1 << (count - 1).bit_length(), most)


def buckets(most: int) -> list[int]:
    """The largest first, so that the others fit into the memory that it leaves behind."""
    return [bucket(1 << power, most) for power in range((most - 1).bit_length(), -1, -1)]


def shape_of(field: Field, rows: int, length: int) -> tuple[int, ...]:
    return (rows, length, *field.shape) if field.ragged else (rows, *field.shape)


def room_for(field: Field, rows: int) -> int:
    return field.dtype.itemsize * math.prod(shape_of(field, rows, field.max))


def head(memory: Array, field: Field, rows: int, length: int) -> Array:
    """Return the start of flat memory as a batch of the field."""
    return np.ndarray(shape_of(field, rows, length), field.dtype, memory)


def max_length(call: Call) -> int:
    return min((field.max for field in call.inputs if field.ragged == "array"), default=0)


def padded_shapes(call: Call, max_batch: int) -> Iterator[tuple[int, int]]:
    for length in buckets(longest) if (longest := max_length(call)) else [0]:
        for rows in buckets(max_batch):
            yield rows, length


def rehearse(stage: Stage, call: Call, rows: int, length: int) -> None:
    """Start a batch of the example's values, as if it had been gathered."""
    texts = []
    for field, memory, value in zip(call.inputs, stage.columns(call), call.filler, strict=True):
        if memory is None:
            texts.append([value] * rows)
        else:
            head(memory, field, rows, length)[...] = value
    stage.upload(call, rows, length, texts)
    stage.start()


class HostStage:
    """The model works on the gathered buffers themselves, and is done when `start` returns."""

    is_serial = False
    copy_ns = 0

    def __init__(self, calls: list[Call], max_batch: int, pads: bool) -> None:
        self._max_batch, self._pads = max_batch, pads
        self._memory: dict[Call, list[Array | None]] = {}
        self._heads = functools.lru_cache(1024)(functools.partial(_heads, self._memory))
        self.add(calls, max_batch)

    def add(self, calls: list[Call], max_batch: int) -> None:
        for call in calls:
            self._memory[call] = [
                None if field.is_text else np.empty(room_for(field, max_batch), np.uint8)
                for field in call.inputs
            ]

    def remove(self, call: Call) -> None:
        del self._memory[call]
        self._heads.cache_clear()
        vars(self).pop("_batch", None)

    def columns(self, call: Call) -> list[Array | None]:
        return self._memory[call]

    def in_place(self, call: Call) -> Callable[[int], Callable[[], list[Array]]] | None:
        heads = self._heads
        bind = functools.lru_cache(1024)(
            lambda rows: functools.partial(call.__call__, heads(call, rows, 0), rows, 0)
        )
        return None if self._pads else bind

    def upload(self, call: Call, rows: int, length: int, texts: Sequence[Any]) -> None:
        size = bucket(rows, self._max_batch) if self._pads else rows
        columns = self._heads(call, size, length)
        if texts:
            remaining = iter(texts)
            columns = [next(remaining) if column is None else column for column in columns]
        if rows < size:
            for column, value in zip(columns, call.filler, strict=True):
                column[rows:] = value
        self._batch = call, columns, rows, size, length

    def start(self) -> list[Array]:
        call, columns, rows, size, length = self._batch
        replies = call(columns, size, length)
        return replies if rows == size else [reply[:rows] for reply in replies]

    def done(self) -> bool:
        return True

    def replies(self) -> list[Array]:
        raise AssertionError("start() has returned them")


class BlockingStage(HostStage):
    """For a device, where replies are objects: a batch goes there and back before the next."""

    def __init__(self, backend: Backend, calls: list[Call], max_batch: int) -> None:
        super().__init__(calls, max_batch, pads=False)
        self._backend = backend

    def in_place(self, call: Call) -> None:
        return None

    def start(self) -> list[Any]:
        call, columns, rows, _, length = self._batch
        uploaded = [each if type(each) is list else self._backend.column(each) for each in columns]
        return [
            each if isinstance(each, list | np.ndarray) else self._backend.to_host(each)
            for each in call(uploaded, rows, length)
        ]


def _heads(memory: dict[Call, list[Array | None]], call: Call, rows: int, length: int) -> list[Any]:
    return [
        None if flat is None else head(flat, field, rows, length)
        for flat, field in zip(memory[call], call.inputs, strict=True)
    ]
