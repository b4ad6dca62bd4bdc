"""The answering end of a channel."""

from typing import Any, Self

import numpy as np

from .. import _core
from .._errors import Closed, Misuse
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

    def _terms(self, segment: Segment) -> tuple[Any, ...]:
        index, max_batch, max_wait = self._settings
        rows = max(segment.info.rows, 1)
        if max_batch is None:
            row_bytes = segment.spec(_core.REQUEST).nbytes + segment.spec(_core.REPLY).nbytes
            max_batch = max(_BATCH_BUDGET // (row_bytes + 8), rows)
        self._max_batch = min(max_batch, positions(segment))
        return (
            None,
            index,
            self._max_batch,
            -1 if max_wait is None else int(min(max_wait, 1e6) * 1e9),
        )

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
        return Batch(self, *gathered)

    def _make_buffers(self) -> None:
        spec, size = self._attached().spec(_core.REQUEST), self._max_batch
        inputs = spec.unflatten(np.empty((size, *f.shape), f.dtype) for f in spec.fields)
        self._bind(0, inputs, np.empty(size, np.int64), np.empty(size, np.uint8))


class Batch:
    """Some clients' requests, to be answered once with `reply` or `fail`. `len` counts its rows.

    Attributes:
        inputs: The requests, batch-first. They are lent: the next batch overwrites them.
    """

    __slots__ = ("_batcher", "_rows", "_serial", "inputs")

    def __init__(self, batcher: Batcher, serial: int, rows: int, inputs: Any) -> None:
        self.inputs = inputs
        self._batcher: Batcher | None = batcher  # dropped when answered, so it keeps no seat taken
        self._serial = serial
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def reply(self, replies: Any) -> None:
        """Send each client its rows of `replies`. After a `SpecError` the batch is still open."""
        self._open_batcher()._scatter(0, replies, 0, self._serial)
        self._batcher = None

    def fail(self, error: BaseException) -> None:
        """Raise `RemoteError`, with this exception's traceback, in each client of the batch."""
        self._open_batcher()._fail(0, describe(error), self._serial)
        self._batcher = None

    def _open_batcher(self) -> Batcher:
        if self._batcher is None:
            raise Misuse("this batch has been answered")
        return self._batcher


def positions(segment: Segment) -> int:
    """Return how many rows one batcher's clients can have between them."""
    info = segment.info
    return -(-info.lanes // info.readers) * max(info.rows, 1)


def describe(error: BaseException) -> bytes:
    """Return the traceback, with its middle cut out if it is too long for a reply."""
    import traceback  # here, so that each actor is that much smaller

    if not isinstance(error, BaseException):
        raise TypeError(f"error must be an exception, got {type(error).__name__}")
    summary = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0][:500]
    text = f"{summary}\n\nIn the batcher:\n{''.join(traceback.format_exception(error)).rstrip()}"
    data = text.replace("\0", "\\0").encode(errors="backslashreplace")
    half = _core.ERROR_BYTES // 2 - 8
    return data if len(data) <= 2 * half else data[:half] + b"\n[...]\n" + data[-half:]
