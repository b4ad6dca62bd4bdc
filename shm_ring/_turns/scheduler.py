"""Running the tasks of a pool's worker as greenlets."""

import collections
import contextvars
import functools
import time
from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet

from .. import _core
from . import torch_modes
from .waits import Waits

# New tasks go on being started for this long, and then those that waited get their turn.
_LONGEST_TURN = 0.002


class Scheduler(Waits):
    """`run(first)` calls `first`, which may `start` others, and returns when all have returned.

    Each begins with the context variables and torch's modes that there were at `run`. An exception
    that one lets out is raised by `run`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._main = getcurrent()
        self._context = contextvars.copy_context()
        self._modes = torch_modes.set_aside()
        # Each takes itself off when it runs, so that a signal handler's exception loses none.
        self._this_turn: collections.deque[Any] = collections.deque()
        self._next_turn: list[Any] = []
        self._turn_began = 0.0
        self._awaiting_an_end: list[Any] = []
        self.count = 0  # of those that have been started and have not returned

    def run(self, first: Callable[[], None]) -> None:
        self._next_turn.append(self._new_greenlet(first))
        _core.set_scheduler(self)
        try:
            while self.count:
                self._take_turn()
        finally:
            _core.set_scheduler(None)

    def start(self, function: Callable[[], None]) -> None:
        """Run a function until its first wait, and then return."""
        self._this_turn.appendleft(self._new_greenlet(function))
        is_early = time.monotonic() - self._turn_began < _LONGEST_TURN
        (self._this_turn if is_early else self._next_turn).append(getcurrent())
        self._suspend(None)

    def await_an_end(self) -> None:
        """Wait until one of the others returns."""
        self._awaiting_an_end.append(getcurrent())
        self._suspend(None)

    def _new_greenlet(self, function: Callable[[], None]) -> Any:
        new: Any = greenlet(functools.partial(self._call, function), self._main)
        new.gr_context = self._context.copy()
        self.count += 1
        return new

    def _call(self, function: Callable[[], None]) -> None:
        self._this_turn.popleft()
        torch_modes.call_in(self._modes, function)
        self.count -= 1
        self._this_turn += self._awaiting_an_end
        self._awaiting_an_end.clear()

    def _take_turn(self) -> None:
        turn = self._this_turn
        turn += self.find_ready()
        turn += self._next_turn
        self._next_turn.clear()
        if not turn:
            words, seconds = self.prepare_sleep()
            turn += self.find_ready()
            if not turn:
                _core.sleep_on(words, seconds)
        self._turn_began = time.monotonic()
        while turn:
            if turn[0].dead:
                turn.popleft()
            else:
                turn[0].switch()

    def await_reply(self, seconds: float | None, seat: _core.ClientSeat, call: object) -> None:
        """This is the base's, made short for the wait that every step of an actor has."""
        calls, current = self._calls.get(seat), getcurrent()
        if calls is None or seconds is not None or current is self._main:
            return super().await_reply(seconds, seat, call)
        try:
            calls[current] = call
            self._suspend(current)
        finally:
            del calls[current]

    def _new_waiter(self) -> Any:
        current = getcurrent()
        return None if current is self._main else current

    def _suspend(self, waiter: Any) -> None:
        """It goes straight to the next, which saves a switch."""
        modes = torch_modes.set_aside()
        (self._this_turn[0] if self._this_turn else self._main).switch()
        self._this_turn.popleft()
        torch_modes.restore(modes)
