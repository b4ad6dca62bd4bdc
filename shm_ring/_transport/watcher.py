"""Waiting for doorbells in an event loop. This imports asyncio, so import it only in a coroutine.

An endpoint is tried with `timeout=0`. If it is not ready it announces a sleep, is tried once more,
and hands its futex word to the loop's `_core.Watcher`. As with any sleep there is a bound, after
which it is tried again, and that is how deaths are seen.
"""

import asyncio
import collections
import contextlib
import heapq
import itertools
import math
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from .. import _core
from .._errors import Error, NoSeat

_T = TypeVar("_T")

# The id of an endpoint, and its kind of watch: an id that is used again may be another kind's.
_Key: TypeAlias = tuple[int, type["Watch"]]

_PATIENT_TIME = 1.0  # a wait that has lasted this long is tried only at every eighth tick
_DYING_TIME = 0.4
_LONGEST_RUN = 32  # of calls that are ready at once, before other tasks get a turn


class Waitable(Protocol):
    def _announce(self) -> tuple[object, int, int] | None:
        """Return what keeps a futex word mapped, its address and its value; or None if unseated."""


class Watch:
    """The tasks of one loop that wait for one endpoint."""

    def __init__(self, watcher: "LoopWatcher", key: _Key) -> None:
        self.loop = watcher.loop
        self.key = key
        self.news_at = time.monotonic()
        self._core, self.place = watcher.take_place(key)

    def arm(self, endpoint: Waitable) -> None:
        """Have `wake` called at the next ring. Try the endpoint again after this."""
        if announced := endpoint._announce():
            self._core.arm(self.place, announced)

    def is_idle(self) -> bool:
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError


class LoopWatcher:
    """One loop's watches. Only the loop holds it, so its thread ends when the loop is closed, or
    soon after nothing is awaited any more."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.watches: dict[_Key, Any] = {}
        self._cores: dict[_core.Watcher, list[_Key | None]] = {}  # the key at each place
        self._ticks = 0
        self._schedule_tick()

    def take_place(self, key: _Key) -> tuple[_core.Watcher, int]:
        core = next((core for core, keys in self._cores.items() if None in keys), None)
        if core is None:
            core = _core.Watcher()
            self.loop.add_reader(core.fileno(), self._on_ring, core)
            self._cores[core] = [None] * _core.WATCHER_PLACES
        place = self._cores[core].index(None)
        self._cores[core][place] = key
        return core, place

    def _on_ring(self, core: _core.Watcher) -> None:
        for place in core.take_fired():
            if (key := self._cores[core][place]) in self.watches:
                self.watches[key].wake()

    def _schedule_tick(self) -> None:
        self.loop.call_later(_core.sleep_bound(), self._tick)

    def _tick(self) -> None:
        if not self.watches:
            _watchers.pop(id(self.loop), None)
            for core in self._cores:
                self.loop.remove_reader(core.fileno())
            return
        self._schedule_tick()
        self._ticks += 1
        recently = time.monotonic() - _PATIENT_TIME
        for watch in list(self.watches.values()):
            if watch.is_idle():
                del self.watches[watch.key]
                watch._core.arm(watch.place)
                self._cores[watch._core][watch.place] = None
                watch.place = -1
            elif watch.news_at > recently or self._ticks % 8 == 0:
                watch.wake()


_watchers: weakref.WeakValueDictionary[int, LoopWatcher] = weakref.WeakValueDictionary()

_calls = itertools.count(1)

_W = TypeVar("_W", bound=Watch)


def watch_of(endpoint: object, kind: type[_W]) -> _W:
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(id(loop))
    if watcher is None:
        watcher = _watchers[id(loop)] = LoopWatcher(loop)
    key = id(endpoint), kind
    watch: _W | None = watcher.watches.get(key)
    if watch is None:
        watch = watcher.watches[key] = kind(watcher, key)
    return watch


def resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


class Line(Watch):
    """Tasks take turns at the endpoint, and only the first is woken."""

    def __init__(self, watcher: LoopWatcher, key: _Key) -> None:
        super().__init__(watcher, key)
        self.turns: collections.OrderedDict[object, asyncio.Future[None]]
        self.turns = collections.OrderedDict()

    def is_idle(self) -> bool:
        return not self.turns

    def wake(self) -> None:
        if self.turns:
            resolve(next(iter(self.turns.values())))


def _is_waited_for(endpoint: object) -> bool:
    watcher = _watchers.get(id(asyncio.get_running_loop()))
    line = watcher and watcher.watches.get((id(endpoint), Line))
    return bool(line and line.turns)


async def retry(
    endpoint: Waitable, attempt: Callable[[], _T], late: type[Exception], timeout: float | None
) -> _T:
    """Return the first result of `attempt` that is not `late`, or raise that after `timeout`.

    Nothing is awaited after an attempt that succeeds, so a cancellation loses nothing.
    """
    seconds = _core.parse_timeout(timeout)
    if not seconds or (next(_calls) % _LONGEST_RUN and not _is_waited_for(endpoint)):
        try:
            return attempt()
        except late:
            if not seconds:
                raise
    return await _wait_in_line(endpoint, attempt, late, seconds)


async def _wait_in_line(
    endpoint: Waitable, attempt: Callable[[], _T], late: type[Exception], seconds: float
) -> _T:
    line, ticket, timer = watch_of(endpoint, Line), object(), None
    loop, turns, expired = line.loop, line.turns, False

    def expire() -> None:
        nonlocal expired
        expired = True
        if ticket in turns:
            resolve(turns[ticket])

    def pass_on() -> None:
        if ticket not in turns:
            line.wake()
            if timer:
                timer.cancel()

    try:
        line.news_at = time.monotonic()
        turns[ticket] = loop.create_future()
        if seconds < 1e9:
            timer = loop.call_later(seconds, expire)
        await asyncio.sleep(0)  # what it waits for may be another task's doing
        while True:
            turns[ticket] = loop.create_future()
            if expired or next(iter(turns)) is ticket:
                line.arm(endpoint)
                loop.call_soon(pass_on)  # now: a signal in a call after a success would lose it
                try:
                    result = attempt()
                    del turns[ticket]
                    return result
                except late:
                    if expired:
                        raise
            await turns[ticket]
    except BaseException:
        if ticket in turns:
            del turns[ticket]
        if not loop.is_closed():
            pass_on()
        raise


class Calls(Watch):
    """A seat's calls. One turn sends all that its tasks asked, and wakes the batcher once.

    A turn looks only at the calls that have had a slot, so its cost does not grow with the others.
    """

    def __init__(self, watcher: LoopWatcher, key: _Key) -> None:
        super().__init__(watcher, key)
        self.sent: dict[asyncio.Future[None], _core.Pending] = {}
        self.queued: dict[asyncio.Future[None], _core.Pending] = {}
        # Those that were queued, by when they were asked; and a heap of those times.
        self.queued_at: dict[int, asyncio.Future[None]] = {}
        self.times: list[int] = []
        self.seat: _core.ClientSeat | None = None  # while there is something to do for it
        self.closes_seen = 0
        self.is_due = False

    def is_idle(self) -> bool:
        return not self.sent and not self.queued and not self.is_due

    def add(self, seat: _core.ClientSeat, pending: _core.Pending) -> "asyncio.Future[None]":
        self.seat = seat
        if not self.is_due:
            self.news_at = time.monotonic()
            self.loop.call_soon(self.wake)
            self.is_due = True
        future: asyncio.Future[None] = asyncio.Future(loop=self.loop)
        if asked_at := pending._queued_at:
            while asked_at in self.queued_at:  # another task awaits the same request
                asked_at -= 1
            heapq.heappush(self.times, asked_at)
            self.queued_at[asked_at] = future
            self.queued[future] = pending
        else:
            self.sent[future] = pending
        return future

    def remove(self, future: "asyncio.Future[None]") -> None:
        """For a task that stops waiting before it is woken."""
        self.sent.pop(future, None)
        self.queued.pop(future, None)

    def expire(self, future: "asyncio.Future[None]", deadline: float) -> asyncio.TimerHandle:
        return self.loop.call_later(min(deadline - time.monotonic(), 1e9), resolve, future)

    def wake(self) -> None:
        self.is_due = False
        if seat := self.seat:
            self._resolve_ready(seat)
            if self.sent or self.queued:
                self.arm(seat)
                self._resolve_ready(seat)
            else:
                self.seat = None

    def _resolve_ready(self, seat: _core.ClientSeat) -> None:
        try:
            first_queued_at, closes = seat._poll()
        except Error:  # each task meets it again
            _resolve_each(list(self.sent), self.sent)
            _resolve_each(list(self.queued), self.queued)
            return
        self._note_sent(first_queued_at)
        _resolve_each(seat._ready(self.sent), self.sent)
        if closes != self.closes_seen:  # a client's close ends its calls wherever they are
            _resolve_each(seat._ready(self.queued), self.queued)
            self.closes_seen = closes

    def _note_sent(self, first_queued_at: int) -> None:
        """Requests get their slots in the order in which they were asked."""
        times, queued_at, queued = self.times, self.queued_at, self.queued
        while times and times[0] < first_queued_at:
            if (future := queued_at.get(times[0])) in queued:
                self.sent[future] = queued[future]
                del queued[future]
            queued_at.pop(heapq.heappop(times), None)


def _resolve_each(
    ready: list["asyncio.Future[None]"], waiting: dict["asyncio.Future[None]", _core.Pending]
) -> None:
    for future in ready:
        if not future.done():
            future.set_result(None)
        del waiting[future]


def calls_of(seat: Any) -> Calls:
    """The seat remembers the last answer, since finding it would be a tenth of a call."""
    calls: Calls | None = seat._last_calls()
    if calls is None or calls.place < 0 or calls.loop is not asyncio.get_running_loop():
        calls = watch_of(seat, Calls)
        seat._last_calls = weakref.ref(calls)
    return calls


async def take_seat(client: _core.Client, deadline: float | None) -> None:
    """A holder that was just killed keeps its seat for a moment, so try for that long."""
    until = min(time.monotonic() + _DYING_TIME, math.inf if deadline is None else deadline)
    while time.monotonic() < until:
        await asyncio.sleep(0.01)
        with contextlib.suppress(NoSeat):
            client._seat(0)
            return
