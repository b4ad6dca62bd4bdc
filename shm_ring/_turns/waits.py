"""What the greenlets of one thread wait for, and which of them may go on."""

import math
import time
from typing import Any, TypeAlias

from .. import _core
from .._errors import Error

# What keeps a futex word mapped, its address, and the value that the next ring changes.
Word: TypeAlias = tuple[object, int, int]


class Waits:
    """The extension calls `await_reply` and `await_ring`, and looks again when they return.

    So it does no harm to resume a greenlet early. A subclass says how one is suspended, and calls
    `find_ready` and `prepare_sleep` when all have had their turn.
    """

    def __init__(self) -> None:
        self._calls: dict[_core.ClientSeat, dict[Any, object]] = {}  # by seat, and then by waiter
        self._rings: dict[Word, dict[Any, None]] = {}
        self._deadlines: dict[Any, float] = {}
        self._next_deadline = math.inf  # or an earlier time
        self._next_tick = 0.0

    def _new_waiter(self) -> Any:
        """Return what stands for the current greenlet, or None if that cannot be suspended."""
        raise NotImplementedError

    def _suspend(self, waiter: Any) -> None:
        raise NotImplementedError

    def await_reply(self, seconds: float | None, seat: _core.ClientSeat, call: object) -> None:
        calls = self._calls.get(seat)
        if calls is None:
            calls = self._calls[seat] = {}
        self._wait_among(calls, call, seconds)

    def await_ring(self, seconds: float | None, word: Word | None) -> None:
        """With no word, only the time ends the wait."""
        waiters = self._rings.setdefault(word, {}) if word else {}
        self._wait_among(waiters, None, seconds)

    def _wait_among(self, waiters: dict[Any, Any], call: object, seconds: float | None) -> None:
        waiter = self._new_waiter()
        if waiter is None:  # as in a finalizer or a signal handler that the scheduler itself runs
            _core.sleep_on([], 0.0005)  # gevent may have replaced time.sleep
            return
        try:
            waiters[waiter] = call
            if seconds is not None:
                self._deadlines[waiter] = deadline = time.monotonic() + seconds
                self._next_deadline = min(self._next_deadline, deadline)
            self._suspend(waiter)
        finally:
            waiters.pop(waiter, None)
            if seconds is not None:
                self._deadlines.pop(waiter, None)

    def is_empty(self) -> bool:
        return not (self._calls or self._rings or self._deadlines)

    def find_ready(self) -> list[Any]:
        """Publish the calls of this turn, and return the waiters that should look again."""
        ready = []
        for seat, calls in list(self._calls.items()):
            try:
                seat._poll()
                ready += seat._ready(calls)
            except Error:  # each greenlet meets it again
                ready += calls
            if not calls:
                del self._calls[seat]

        # As with any sleep there is a bound, and that is how deaths are seen.
        now = time.monotonic()
        is_tick = now >= self._next_tick
        if is_tick:
            self._next_tick = now + _core.sleep_bound()
        for word, waiters in list(self._rings.items()):
            if not waiters:
                del self._rings[word]
            elif is_tick or _core.has_rung(word):
                ready += waiters

        if now >= self._next_deadline:
            deadlines = self._deadlines
            ready += [waiter for waiter, deadline in deadlines.items() if deadline <= now]
            ready = list(dict.fromkeys(ready))
            later = (deadline for deadline in deadlines.values() if deadline > now)
            self._next_deadline = min(later, default=math.inf)
        return ready

    def prepare_sleep(self) -> tuple[list[Word], float]:
        """Return the words to sleep on, and for how long. Call `find_ready` once more before."""
        announced = (seat._announce() for seat in self._calls)
        words = [word for word in announced if word]
        words += self._rings
        if len(words) > _core.WATCHER_PLACES:  # up to 32 seats have one word
            words = list({word[1:]: word for word in words}.values())
        seconds = min(self._next_tick, self._next_deadline) - time.monotonic()
        if len(words) > _core.WATCHER_PLACES:  # the rest are polled
            seconds = min(seconds, 0.002)
        return words[: _core.WATCHER_PLACES], max(seconds, 0)
