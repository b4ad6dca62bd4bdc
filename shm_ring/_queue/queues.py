"""`Queue` and `JoinableQueue`."""

import contextlib
import copy
import functools
import operator
from typing import Any, Self, TypeVar

from .. import _core
from .._checks import brief
from .._errors import Empty, Full, SegmentError
from .._objects import data
from .._transport.awaitable import _watcher
from . import sharing

T = TypeVar("T")


class Queue(_core.Queue[T]):
    """`multiprocessing.Queue`, lock-free and in shared memory. Any process or thread may use it.

    >>> queue = Queue()
    >>> queue.put({"any": "object"})
    >>> queue.qsize(), queue.get_nowait()
    (1, {'any': 'object'})

    Args:
        maxsize: The most items that it holds. With 0 or less, `put` never waits.
        ctx: Is not needed, and is taken because a subclass of multiprocessing's must pass one.
    """

    _arrival: sharing.Arrival  # only while the queue has not been found

    def __init__(self, maxsize: int = 0, *, ctx: object = None) -> None:
        try:
            bound = 0 if maxsize <= 0 else operator.index(maxsize)
        except TypeError:
            raise TypeError(f"maxsize must be an integer, got {brief(maxsize)}") from None
        sharing.bind_to_new(self, _core.create_queue(min(bound, 2**62), data))

    async def aput(self, obj: T, block: bool = True, timeout: float | None = None) -> None:
        """As `put`, without blocking the event loop. If it is cancelled, nothing was put."""
        attempt = functools.partial(self.put, obj, False)
        await _watcher().retry(self._attachment(), attempt, Full, _seconds(block, timeout))

    async def aget(self, block: bool = True, timeout: float | None = None) -> T:
        """As `get`, without blocking the event loop. If it is cancelled, nothing was taken."""
        item: T = await _watcher().retry(self, self.get_nowait, Empty, _seconds(block, timeout))
        return item

    def join_thread(self) -> None:
        """Do nothing: an item is in the queue when `put` returns."""

    def cancel_join_thread(self) -> None:
        """Do nothing: no process waits at its exit for its items to be read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (type(self), sharing.send(self)), self.__getstate__()

    def __getstate__(self) -> Any:
        """Return a tuple, as multiprocessing's does, for a subclass to extend.

        A subclass that has no `__getstate__` of its own gets its attributes carried in it.
        """
        if type(self).__getstate__ is not Queue.__getstate__:
            return ({},)
        state: Any = object.__getstate__(self)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        return ((attributes or {}) | slots,)

    def __setstate__(self, state: Any) -> None:
        for name, value in state[0].items():
            object.__setattr__(self, name, value)

    def __copy__(self) -> Self:
        return copy.deepcopy(self, {id(value): value for value in vars(self).values()})

    def _attach(self) -> None:
        self._arrival.bind(self)
        vars(self).pop("_arrival", None)


class JoinableQueue(Queue[T]):
    """A `Queue` that counts its unfinished items.

    >>> tasks = JoinableQueue()
    >>> tasks.put("work")
    >>> tasks.get()
    'work'
    >>> tasks.task_done()
    >>> tasks.join()
    """

    def task_done(self) -> None:
        """Say that one item is finished. Raises `ValueError` if none is unfinished."""
        self._task_done()

    def join(self, *, timeout: float | None = None) -> None:
        """Wait until every item that was put is finished. Raises `Timeout` after `timeout`."""
        self._join(timeout)


def _seconds(block: bool, timeout: float | None) -> float | None:
    return 0 if not block else timeout if timeout is None else max(timeout, 0)


def _revive(kind: type[Queue[T]], arrival: sharing.Arrival) -> Queue[T]:
    queue = kind.__new__(kind)
    queue._arrival = arrival
    # An error while unpickling would hang a Pool, so the first use gets to raise it.
    with contextlib.suppress(SegmentError):
        queue._attach()
    return queue
