"""A bound on the time that goes into tracing, for calls that are never twice the same."""

import contextlib
import time
from collections.abc import Iterator

_REST = 20  # times as long as the work took


class Allowance:
    """The first so many uses are free. After those, they get about a twentieth of the time."""

    def __init__(self, *, free: int) -> None:
        self._free = free
        self._next_at = 0.0

    def is_available(self) -> bool:
        return self._free > 0 or time.monotonic() >= self._next_at

    @contextlib.contextmanager
    def used(self) -> Iterator[None]:
        began = time.monotonic()
        self._free -= 1
        try:
            yield
        finally:
            ended = time.monotonic()
            self._next_at = ended + _REST * (ended - began)
