"""Between the channel, whose requests and replies are bytes, and the pipeline's columns."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._records.convert import Array
from ..._transport.batcher import Batcher
from ..._transport.stats import Batching
from .. import _plan, _status
from .._plan import BYTE, HEAD_BYTES
from ._calls import PlanCall

_STAGES = 2


class Exchange:
    """The `BatchSource` of a pipeline whose calls are plans. It holds control messages."""

    def __init__(self, batcher: Batcher, most_bytes: int, due_at: Callable[[], float]) -> None:
        self._batcher, self._due_at, self._max_batch = batcher, due_at, batcher._max_batch
        self.calls: dict[int, PlanCall] = {}
        self.control: tuple[int, Array] | None = None
        self.gathered: PlanCall | None = None
        self._columns: dict[tuple[int, int], list[Any]] = {}
        self._under_way: dict[int, tuple[PlanCall, Array]] = {}
        self._views = functools.lru_cache(1024)(functools.partial(_views, self._columns))
        # Only the pages that a batch touches take memory.
        self._memory = [np.empty(self._max_batch * most_bytes, BYTE) for _ in range(_STAGES)]
        unused = np.empty(self._max_batch, np.int64), np.empty(self._max_batch, BYTE)
        for stage, memory in enumerate(self._memory):
            batcher._bind(stage, [memory], *unused, _plan.CALL)
            batcher._bind(stage, [memory], *unused, _plan.CONTROL)
        batcher._set_batching(_plan.CALL, Batching.EQUAL_LENGTHS)
        batcher._set_batching(_plan.CONTROL, Batching.ALONE)

    def _bind(self, stage: int, inputs: Any, positions: Array, flags: Array, method: int) -> None:
        self._columns[stage, method] = inputs

    def forget(self, call: PlanCall) -> None:
        del self.calls[call.number]
        for stage in range(_STAGES):
            self._columns.pop((stage, call.number), None)
        self._views.cache_clear()
        self.gathered = None

    def _gather(self, stage: int, timeout: float | None) -> tuple[int, bool]:
        patience = max(self._due_at() - time.monotonic(), 0)
        rows, _ = self._batcher._gather(stage, patience if timeout is None else timeout)
        is_needed = not patience
        if not rows:
            return 0, is_needed
        method, length, _ = self._batcher._gathered(stage)
        requests = self._memory[stage][: rows * length].reshape(rows, length)
        if method == _plan.CONTROL:
            self.control = stage, requests
            return 0, True
        call = self.calls.get(length)
        if call is None or requests[:, :HEAD_BYTES].tobytes() != call.head * rows:
            requests[:, :HEAD_BYTES] = 0
            self._batcher._scatter_fields(stage, [requests])
        elif rows > call.most_rows:
            self._batcher._split(stage)
        else:
            for span, column in self._views(stage, call, rows):
                column[:] = requests[:, span]
            call.used_at = time.monotonic_ns()
            self.gathered, self._under_way[stage] = call, (call, requests)
            return rows, is_needed
        return 0, is_needed

    def _gathered(self, stage: int) -> tuple[int, int, tuple[list[Any], ...]]:
        return self._under_way[stage][0].number, 0, ()

    def _scatter_fields(self, stage: int, fields: Any, copy_ns: int = 0) -> None:
        """Each reply is written over its request, whose head it keeps."""
        call, replies = self._under_way.pop(stage)
        rows, words = len(replies), call.model.status.words
        for span, column in zip(call.output_spans, fields, strict=True):
            if column.size:
                replies[:, span] = np.ascontiguousarray(column).reshape(rows, -1).view(BYTE)
        words[_status.REQUESTS] += rows
        words[_status.BATCHES] += 1
        words[_status.SIZES + rows] += 1
        words[_status.BUSY_NS] += time.monotonic_ns() - call.used_at
        self._batcher._scatter_fields(stage, [replies], copy_ns)

    def _restart_clock(self) -> None:
        self._batcher._restart_clock()

    def _next_control(self) -> tuple[int, bytes, Any] | None:
        """These are about a client's state, which no plan has."""
        return self._batcher._next_control()

    def _answer_control(self, state: Any, /) -> None:
        self._batcher._answer_control(state)

    def _split(self, stage: int) -> bool:
        return self._batcher._split(stage)

    def _fail(self, stage: int, text: bytes) -> None:
        call, requests = self._under_way.pop(stage)
        call.model.status.words[_status.ERRORS] += len(requests)
        self._batcher._fail(stage, text)

    def answer_control(self, answer: bytes) -> None:
        assert self.control
        (stage, reply), self.control = self.control, None
        reply[0, : len(answer)] = np.frombuffer(answer, BYTE)
        self._batcher._scatter_fields(stage, [reply])


def _views(
    columns: dict[tuple[int, int], list[Any]], stage: int, call: PlanCall, rows: int
) -> list[tuple[slice, Array]]:
    """Return where each input lies in a request, with the bytes of its column."""
    views = []
    for span, memory in zip(call.input_spans, columns[stage, call.number], strict=True):
        size = span.stop - span.start
        views.append((span, memory[: rows * size].reshape(rows, size)))
    return views
