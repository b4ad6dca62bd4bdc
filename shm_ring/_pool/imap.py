"""What a `Pool`'s `imap` and `imap_unordered` return."""

import multiprocessing
import queue
import threading
import time
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

from .._objects.references import Reference
from .._process.signals import uninterrupted
from .engine import Engine
from .ledger import Job
from .messages import Function
from .results import why_abandoned

_T = TypeVar("_T")

# The iterable is read only so far ahead of the results that have been consumed. But a program may
# also wait for the tasks in another way, or for one slow result. So the distance doubles each time
# that nothing has been consumed for this long.
_PATIENCE = 1.0
_PATIENCE_WHILE_AWAITED = 0.1

_END: Any = object()
_ABANDONED: Any = object()


class IMapIterator(Job, Generic[_T]):
    """`multiprocessing.pool.IMapIterator`. It has a thread that reads the iterable."""

    def __init__(self, pool: object, engine: Engine, *, is_ordered: bool) -> None:
        self._pool = pool  # which is terminated when nothing refers to it
        self._engine, self._is_ordered = engine, is_ordered
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._early: dict[int, tuple[bool, Any]] = {}  # by index, until it is their turn
        self._references: list[Reference] = []  # its function's
        self._length: int | None = None
        self._errors: list[BaseException] = []  # the iterable's, which comes last
        self._delivered = 0
        self._consumed = 0
        self._is_awaited = False
        self._resume_at = 0  # the count of consumed results for which the reader waits
        self._may_resume = threading.Event()

    def __iter__(self) -> Self:
        return self

    def next(self, timeout: float | None = None) -> _T:
        """Return the next result, or raise its error, or `multiprocessing.TimeoutError`."""
        self._is_awaited = True
        try:
            outcome = self._outcomes.get(True, timeout if timeout is None else max(timeout, 0))
        except queue.Empty:
            raise multiprocessing.TimeoutError from None
        finally:
            self._is_awaited = False
        if outcome is _END or outcome is _ABANDONED:
            self._outcomes.put(outcome)  # for the next call
            if outcome is _ABANDONED:
                raise why_abandoned(timeout)
            raise self._errors.pop() if self._errors else StopIteration
        self._consumed += 1
        if self._consumed == self._resume_at:
            self._may_resume.set()
        succeeded, value = outcome
        if not succeeded:
            raise value
        result: _T = value
        return result

    __next__ = next

    def _start(self, kind: int, function: Function, iterable: Iterable[Any]) -> None:
        arguments = kind, *function, iterable
        reader = threading.Thread(
            target=self._read, args=arguments, name="shm_ring imap", daemon=True
        )
        try:
            self._engine.feeders.add(self)
            uninterrupted(reader.start)
        except BaseException:
            if reader.ident is None:
                self._engine.feeders.discard(self)
            raise

    def _read(self, kind: int, form: int, function: Any, iterable: Iterable[Any]) -> None:
        engine, count, allowed = self._engine, 0, 0
        try:
            for item in iterable:
                engine.add((self, count, (kind, form, function, item)))
                del item
                count += 1
                if count >= allowed:
                    allowed = self._await_room(count)
                if engine.is_terminated:
                    self._abandon()
                    return
        except BaseException as error:
            self._errors.append(error)
        self._length = count
        self._end_if_complete()
        engine.feeders.discard(self)
        engine.wake()

    def _await_room(self, count: int) -> int:
        """Wait until more may be read, and return the count at which to ask again."""
        engine = self._engine
        consumed, since = self._consumed, time.monotonic()
        while not engine.is_terminated:
            step = engine.most_ahead()
            # After `join` nothing is consumed, so only the tasks that are yet to end count.
            done = self._delivered + len(self._early) if engine.is_joined else self._consumed
            if count - done <= 2 * step:
                return count + max(step // 2, 1)
            self._may_resume.clear()
            self._resume_at = count - 2 * step
            if self._consumed < self._resume_at:
                self._may_resume.wait(0.002 if engine.is_joined else _PATIENCE_WHILE_AWAITED / 2)
            patience = _PATIENCE_WHILE_AWAITED if self._is_awaited else _PATIENCE
            if self._consumed != consumed:
                consumed, since = self._consumed, time.monotonic()
            elif time.monotonic() - since >= patience:
                is_held_up = count - self._delivered - len(self._early) < step
                if is_held_up:
                    return count + max(count - consumed, step)
        return count

    def _finish(self, index: int, succeeded: bool, value: Any) -> None:
        if self._is_ordered and index != self._delivered:
            self._early[index] = succeeded, value
            return
        self._outcomes.put((succeeded, value))
        self._delivered += 1
        while self._delivered in self._early:
            self._outcomes.put(self._early.pop(self._delivered))
            self._delivered += 1
        if self._length is not None:
            self._end_if_complete()

    def _end_if_complete(self) -> None:
        """Two threads may both find it so, which does no harm."""
        if self._delivered == self._length:
            self._let_go()
            self._outcomes.put(_END)
            self._pool = None

    def _abandon(self) -> None:
        if self._delivered != self._length:
            self._let_go()
            self._outcomes.put(_ABANDONED)

    def _let_go(self) -> None:
        for reference in self._references:  # each may be withdrawn twice
            reference.withdraw()
