"""The coroutines of producers, consumers and clients. They import asyncio only when they run."""

import functools
import importlib
import math
from typing import TYPE_CHECKING, Any, Self

from .. import _core
from .._errors import Closed, Empty, Full

if TYPE_CHECKING:
    from . import watcher


@functools.cache
def _watcher() -> Any:
    return importlib.import_module(".watcher", __package__)


class AsyncProducer:
    async def aput(self: Any, record: Any, *, timeout: float | None = None) -> None:
        """As `put`, without blocking the event loop. If it is cancelled, nothing was sent."""
        await _watcher().retry(self, lambda: self.put(record, timeout=0), Full, timeout)


class AsyncConsumer:
    async def aget(
        self: Any, *, timeout: float | None = None, out: Any = None, latest: bool = False
    ) -> Any:
        """As `get`, without blocking the event loop. If it is cancelled, nothing was taken."""
        attempt = functools.partial(self.get, timeout=0, out=out, latest=latest)
        return await _watcher().retry(self, attempt, Empty, timeout)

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


async def call(
    client: _core.Client,
    kind: type[_core.Pending],
    method: int,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    timeout: float | None,
) -> Any:
    seconds = math.inf if timeout is None else _core.parse_timeout(timeout)
    module = _watcher()
    calls: watcher.Calls = module.watch_of(client, module.Calls)
    future = timer = None
    pending = client._submit(kind, method, args, kwargs, True)
    try:
        future = calls.add(client, pending)
        if seconds < 1e9:
            timer = calls.loop.call_later(seconds, module.resolve, future)
        await future
        return pending.result(timeout=0)
    except BaseException:
        pending._give_up()
        raise
    finally:
        if future:
            del calls.waiting[future]
        if timer:
            timer.cancel()


async def result(pending: _core.Pending) -> Any:
    """If this is cancelled, the Pending can be awaited again."""
    if not pending.done() and (client := pending._client):
        module = _watcher()
        calls: watcher.Calls = module.watch_of(client, module.Calls)
        future = calls.add(client, pending)
        try:
            await future
        except BaseException:
            pending._unclaim()
            raise
        finally:
            del calls.waiting[future]
    return pending.result(timeout=0)
