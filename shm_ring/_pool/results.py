"""What a `Pool`'s `apply_async` and `map_async` return."""

import multiprocessing
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from .._errors import Closed
from .._objects.references import Reference, withdraw
from .ledger import Job

_T = TypeVar("_T")

Callback = Callable[[Any], object] | None


def why_abandoned(timeout: float | None) -> Exception:
    """Return the error for a result that will never come, where the standard pool would wait."""
    kind = Closed if timeout is None else multiprocessing.TimeoutError
    return kind("the pool was terminated before this task ended")


class AsyncResult(Job, Generic[_T]):
    """`multiprocessing.pool.AsyncResult`."""

    def __init__(self, pool: object, callback: Callback, error_callback: Callback) -> None:
        self._pool = pool  # which is terminated when nothing refers to it
        self._callback, self._error_callback = callback, error_callback
        self._is_over = threading.Event()
        self._was_abandoned = False
        self._success = True
        self._value: Any = None

    def ready(self) -> bool:
        """Say whether the call has ended."""
        return self._is_over.is_set() and not self._was_abandoned

    def successful(self) -> bool:
        """Say whether the call ended with no exception. Raises `ValueError` if it is not ready."""
        if not self.ready():
            raise ValueError(f"{self!r} not ready")
        return self._success

    def wait(self, timeout: float | None = None) -> None:
        """Wait until the result is there, or `timeout` has passed."""
        if not self._is_over.is_set():
            self._is_over.wait(timeout)

    def get(self, timeout: float | None = None) -> _T:
        """Return the result, or raise the call's error, or `multiprocessing.TimeoutError`."""
        self.wait(timeout)
        if self._was_abandoned:
            raise why_abandoned(timeout)
        if not self.ready():
            raise multiprocessing.TimeoutError
        if not self._success:
            raise self._value
        result: _T = self._value
        return result

    def _finish(self, index: int, succeeded: bool, value: Any) -> None:
        self._success, self._value = succeeded, value
        try:
            if callback := self._callback if succeeded else self._error_callback:
                callback(value)
        finally:
            self._is_over.set()
            self._pool = None

    def _abandon(self) -> None:
        if not self._is_over.is_set():
            self._was_abandoned = True
            self._is_over.set()


class MapResult(AsyncResult[list[_T]]):
    """It is ready when all its chunks have ended, and has the first error if there was one."""

    def _expect(self, length: int, chunks: int, may_be_split: bool) -> None:
        self._value = [None] * length
        self._references: list[Reference] = []  # its function's
        self._chunks_left, self._may_be_split = chunks, may_be_split
        if not chunks:
            self._is_over.set()
            self._pool = None

    def _expect_more(self, count: int) -> None:
        self._chunks_left += count

    def _finish(self, index: int, succeeded: bool, value: Any) -> None:
        if self._success and succeeded:
            self._value[index : index + len(value)] = value
        elif self._success:
            self._success, self._value = False, value
        self._chunks_left -= 1
        if not self._chunks_left:
            withdraw(self._references)
            super()._finish(0, self._success, self._value)

    def _abandon(self) -> None:
        withdraw(self._references)
        super()._abandon()
