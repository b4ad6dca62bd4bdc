"""`Latest`: one value for any number of readers."""

import functools
from typing import TYPE_CHECKING, Any, Generic, Self

from .. import _checks, _core
from .._errors import Empty
from .._process import exit as _exit
from . import segment as _segment
from .awaitable import AsyncIteration, _watcher
from .handle import Endpoint, NamedHandle
from .ring import T, helper_of, spec_of
from .segment import Segment


class Latest(AsyncIteration, NamedHandle, Endpoint, _core.Latest, Generic[T]):
    """One value in shared memory, such as a camera's frame, weights or a setting.

    Any process may replace it, and any number may read it. A reader gets the newest value, whole,
    and skips those that it missed. It ends when its creator closes it or dies.

    >>> with Latest({"rate": 0.0, "step": 0}) as settings:
    ...     settings.put({"rate": 0.1, "step": 1})
    ...     settings.put({"rate": 0.05, "step": 2})
    ...     float(settings.get()["rate"])
    1
    2
    0.05

    Args:
        example: One record, as for `Ring`; or `object` for anything that pickles, of any size.
        name: For `Latest.attach`. The default is a random one.
    """

    def __init__(self, example: Any, *, name: str | None = None) -> None:
        if name is not None:
            _checks.segment_name(name)
        if example is object:
            kind, spec = _core.LATEST_OBJECT, None
        else:
            kind, spec = _core.LATEST_RECORD, spec_of(example, "Latest")
        self._hold(_segment.create(name, kind, [spec], lanes=1, capacity=1))
        self._is_creator = True
        self._seat()  # so that `_finish_work` is called at exit

    @classmethod
    def attach(cls, name: str, *, timeout: float | None = 0) -> Self:
        """Join the `Latest` of this name, from any process of the same user.

        It waits up to `timeout` for the name to appear.
        """
        return cls._on(_segment.attach_to("Latest", name, timeout))

    async def aget(self, *, timeout: float | None = None, out: Any = None) -> T:
        """As `get`, without blocking the event loop. If it is cancelled, nothing was seen."""
        attempt = functools.partial(self.get, timeout=0, out=out)
        value: T = await _watcher().retry(self, attempt, Empty, timeout)
        return value

    def _terms(self, segment: Segment) -> tuple[Any, ...]:
        return (helper_of(segment),)

    def _spare(self) -> Self:
        """Return another endpoint, for a call that finds this one busy."""
        return self._on(self._attached())

    def _finish_work(self, timeout: float) -> None:
        if _exit.is_failing():
            self._tell_of_failure()

    def _close(self, failed: bool) -> None:
        if failed:
            self._tell_of_failure()
        super()._close(failed)

    def _tell_of_failure(self) -> None:
        """Readers must not take the last value of a creator that raised for the final one."""
        segment = self._mapping
        if self._is_creator and segment and segment.is_ours:
            creator = f"the creator of {segment.name!r} (process {segment.info.creator_pid})"
            segment.core.abort(f"{creator} ended by an exception")

    if TYPE_CHECKING:

        def put(self, value: T) -> int: ...
        def get(self, *, timeout: float | None = None, out: Any = None) -> T: ...
        def peek(self, *, out: Any = None) -> T: ...
        def __next__(self) -> T: ...
        async def __anext__(self) -> T: ...
