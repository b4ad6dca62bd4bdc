"""The answering end of a channel.

`for batch in batcher` and a server's loop stand on one private interface. A *stage* (0 or 1) is a
set of buffers with the batch that is in it, and a *method* is 0 for the plain call, or from 1 on
in the order of `Segment.methods`:

    batcher._inherit()                                  only a successor, once
    batcher._bind(stage, buffers, positions, flags, method)     for each of `Segment.calls`
    rows, needed = batcher._gather(stage, timeout)
    method, length, texts = batcher._gathered(stage)
    batcher._scatter(stage, replies)                    or _scatter_fields, _fail or _split
    if needed: _next_control, _answer_control, _adopt

A buffer has room for `_max_batch` rows, of `Spec.max_length` items if the field is a ragged array.
Gather fills it from its start as a contiguous `(rows, length, *item)`. `_core.pyi` has each call.
"""

import os
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import numpy as np

from .. import _core
from .._errors import Closed, Misuse
from .._objects.errors import describe
from .._records.convert import Array
from .._records.ragged import check_room
from .handle import Endpoint
from .segment import Segment

# What the requests and replies of one batch may take by default.
_BATCH_BUDGET = 64 << 20


class Batcher(Endpoint, _core.Batcher):
    """Yields each `Batch` of a channel, until the channel ends; see `Channel.batcher`.

    ```
    for batch in channel.batcher():
        batch.reply(f(batch.inputs))
    ```
    """

    _max_batch: int
    _buffers: list[Array | None]
    _builds_inputs = False  # with Args or Ragged, they are put together here and not in C

    def _terms(self, segment: Segment) -> tuple[Any, ...]:
        index, max_batch, max_wait, round_lengths = (*self._settings, False)[:4]
        info = segment.info
        rows = max(info.rows, 1)
        if max_batch is None:
            pairs = map(segment.call_specs, segment.calls)
            row_bytes = max(request.nbytes + reply.nbytes for request, reply in pairs)
            # Where lengths are rounded, each size has a graph to capture, so there are no more.
            enough = max(positions(segment), 0 if round_lengths else info.slots * rows)
            max_batch = min(max(_BATCH_BUDGET // (row_bytes + 8), rows), enough)
        self._max_batch = min(max_batch, positions(segment) * info.slots)
        for call in segment.calls:
            for field in segment.call_specs(call)[0].fields:
                check_room(field, self._max_batch, "lower its max=, or max_batch=")
        wait = -1 if max_wait is None else int(min(max_wait, 1e6) * 1e9)
        return None, index, self._max_batch, wait, round_lengths

    def _finish_work(self, timeout: float) -> None:
        """A server's batcher that is a thread of its owner is closed before the server is."""
        segment = self._mapping
        if segment and segment.info.store_bytes and segment.info.creator_pid == os.getpid():
            segment.drain(timeout)

    def _bind(
        self, stage: int, inputs: Any, positions: Array, flags: Array, method: int = 0
    ) -> None:
        """`inputs` is a list with a buffer for each field, or None for a text; or those, nested."""
        if not isinstance(inputs, list):
            inputs = self._attached().call_specs(method)[0].flatten(inputs)
        self._bind_fields(stage, inputs, positions, flags, method)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> "Batch":
        was_open = not self._is_closed
        try:
            while not (gathered := self._next()):
                self._make_buffers()
        except Closed:
            if was_open:
                raise StopIteration from None
            raise
        serial, rows, inputs, lengths = gathered
        if self._builds_inputs:
            inputs = self._inputs(rows, inputs[1], iter(inputs[2]))
        return Batch(self, serial, rows, inputs, lengths)

    def _make_buffers(self) -> None:
        spec, size = self._attached().spec(_core.REQUEST), self._max_batch
        buffers = [
            None
            if field.is_text
            else np.empty(
                (size * (spec.max_length if field.ragged else 1), *field.shape), field.dtype
            )
            for field in spec.fields
        ]
        self._spec, self._buffers = spec, buffers
        self._builds_inputs = spec.takes_args or any(field.ragged for field in spec.fields)
        self._bind(0, buffers, np.empty(size, np.int64), np.empty(size, np.uint8))

    def _inputs(self, rows: int, length: int, texts: Iterator[list[Any]]) -> Any:
        return self._spec.unflatten(
            next(texts)
            if buffer is None
            else buffer[: rows * length].reshape(rows, length, *field.shape)
            if field.ragged
            else buffer[:rows]
            for field, buffer in zip(self._spec.fields, self._buffers, strict=True)
        )


class Batch:
    """Some clients' requests, to be answered once with `reply` or `fail`. `len` counts its rows.

    Attributes:
        inputs: The requests, batch-first. The next batch overwrites them, so copy what you keep.
    """

    __slots__ = ("_batcher", "_lengths", "_rows", "_serial", "inputs")

    def __init__(
        self, batcher: Batcher, serial: int, rows: int, inputs: Any, lengths: Array | None
    ) -> None:
        self.inputs = inputs
        self._lengths = lengths
        self._batcher: Batcher | None = batcher  # dropped when answered, so it keeps no seat taken
        self._serial = serial
        self._rows = rows

    @property
    def lengths(self) -> Array | None:
        """Each row's own length, if the request has `Ragged` arrays; or else None."""
        return self._lengths

    def __len__(self) -> int:
        return self._rows

    def reply(self, replies: Any) -> None:
        """Send each client its rows of `replies`. After a `SpecError` the batch is still open."""
        (self._batcher or _answered())._scatter(0, replies, 0, self._serial)
        self._batcher = None

    def fail(self, error: BaseException) -> None:
        """Raise `RemoteError`, with this exception's traceback, in each client of the batch."""
        (self._batcher or _answered())._fail(0, describe(error), self._serial)
        self._batcher = None


def _answered() -> NoReturn:
    raise Misuse("this batch has been answered")


def positions(segment: Segment) -> int:
    """Return how many rows one batcher's clients can have between them."""
    info = segment.info
    return -(-info.lanes // info.readers) * max(info.rows, 1)
