"""What producers, consumers and clients can await. They import asyncio only when they run."""

import functools
import importlib
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NoReturn, Self

from .. import _core
from .._errors import Closed, Empty, Full, NoSeat, Timeout

if TYPE_CHECKING:
    from . import watcher


@functools.cache
def _watcher() -> Any:
    return importlib.import_module(".watcher", __package__)


class AsyncProducer:
    async def aput(self: Any, record: Any, *, timeout: float | None = None) -> None:
        """As `put`, without blocking the event loop. If it is cancelled, nothing was sent."""
        await _watcher().retry(self, lambda: self.put(record, timeout=0), Full, timeout)


class AsyncIteration:
    """`async for`, on a class that has `aget`."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self: Any) -> Any:
        was_open = not self._is_closed
        try:
            return await self.aget()
        except Closed:
            if was_open:
                raise StopAsyncIteration from None
            raise


class AsyncConsumer(AsyncIteration):
    async def aget(
        self: Any, *, timeout: float | None = None, out: Any = None, latest: bool = False
    ) -> Any:
        """As `get`, without blocking the event loop. If it is cancelled, nothing was taken."""
        attempt = functools.partial(self.get, timeout=0, out=out, latest=latest)
        return await _watcher().retry(self, attempt, Empty, timeout)


class Pending(_core.Pending):
    """A request in flight; see `Client.submit`. Await it, or take its `result()`.

    Dropping it gives the reply up.
    """

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, Any]:
        return _result(self).__await__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pending belongs to the process that submitted it; send its result")


async def _result(pending: Pending) -> Any:
    """If this is cancelled, the Pending can be awaited again."""
    while not pending.done() and (seat := pending._seat):
        calls: watcher.Calls = _watcher().calls_of(seat)
        future = calls.add(seat, pending)
        try:
            await future
        except BaseException:
            pending._unclaim()
            calls.remove(future)
            raise
    return pending.result(timeout=0)


class AsyncCaller:
    _client: Any = None  # or it is the client itself
    _number = 0

    async def acall(self, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        """Make a call without blocking the event loop. Cancelling it withdraws the request."""
        client: Any = self._client or self
        deadline = None if timeout is None else time.monotonic() + _core.parse_timeout(timeout)
        try:
            pending = client._submit(Pending, self._number, args, kwargs, True, timeout)
        except NoSeat:
            await _watcher().take_seat(client, deadline)
            pending = client._submit(Pending, self._number, args, kwargs, True, timeout)
        seat = pending._seat
        try:
            calls: watcher.Calls = _watcher().calls_of(seat)
            while True:
                future, timer = calls.add(seat, pending), None
                try:
                    if deadline is not None:
                        timer = calls.expire(future, deadline)
                    await future
                    return pending.result(timeout=0)
                except Timeout:  # or it was woken by a batcher's leaving, and another has come
                    calls.remove(future)
                    if deadline is not None and (
                        pending._passed_over or time.monotonic() >= deadline
                    ):
                        raise
                except BaseException:
                    calls.remove(future)
                    raise
                finally:
                    if timer:
                        timer.cancel()
        except BaseException:
            pending._give_up(seat)
            raise
