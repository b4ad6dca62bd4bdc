"""`Pool`."""

import itertools
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.pool import CLOSE, INIT, RUN, TERMINATE
from typing import Any, NoReturn, Self, TypeVar, cast

from .._errors import Misuse
from .._process import linux
from . import messages
from .engine import Engine, Options
from .imap import IMapIterator
from .results import AsyncResult, Callback, MapResult

_T = TypeVar("_T")


class Pool:
    """A replacement for `multiprocessing.Pool` that goes on when a worker dies.

    >>> with Pool(2) as pool:
    ...     pool.map(lambda number: number**2, range(4))
    [0, 1, 4, 9]

    Args:
        processes: How many workers. The default is one for each core that this process may use.
        initializer: Each worker calls `initializer(*initargs)` as it starts.
        maxtasksperchild: A worker is replaced after this many tasks.
        context: A context of multiprocessing, which says how workers are started.
        concurrency: Each worker runs up to this many tasks at once. They take turns wherever one
            waits in this package, so their calls of a model are batched. As threads do, they share
            their process's globals and global random generators, so give each task a generator of
            its own.
        task_timeout: A task that runs for longer than this many seconds raises `Timeout`, and its
            worker is replaced.
    """

    _state = INIT

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
        *,
        concurrency: int = 1,
        task_timeout: float | None = None,
    ) -> None:
        if processes is None:
            processes = linux.usable_cores()
        if processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and not (
            isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        options = Options(
            context or multiprocessing.get_context(),
            processes,
            initializer,
            initargs,
            maxtasksperchild,
            concurrency,
            task_timeout,
            is_executor=False,
        ).checked()
        self._processes = options.workers  # programs read this, and `_pool`, of the standard one
        self._engine = Engine(self, options)
        self._state = RUN

    @property
    def _pool(self) -> list[Any]:
        return self._engine.workers.processes()

    def apply(
        self, func: Callable[..., _T], args: Iterable[Any] = (), kwds: Mapping[str, Any] = {}
    ) -> _T:
        """Return `func(*args, **kwds)`, from a worker."""
        return self.apply_async(func, args, kwds).get()

    def apply_async(
        self,
        func: Callable[..., _T],
        args: Iterable[Any] = (),
        kwds: Mapping[str, Any] = {},
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[_T]:
        """As `apply`, but return at once. The pool's own thread calls one of the callbacks."""
        self._check_running()
        result: AsyncResult[_T] = AsyncResult(self, callback, error_callback)
        form, function = self._engine.codec.for_one_task(func)
        self._engine.add((result, 0, (messages.CALL, form, function, (args, kwds))))
        return result

    def map(
        self, func: Callable[[Any], _T], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[_T]:
        """Return `[func(item) for item in iterable]`, from all the workers."""
        return self._map(messages.CHUNK, func, iterable, chunksize).get()

    def starmap(
        self, func: Callable[..., _T], iterable: Iterable[Any], chunksize: int | None = None
    ) -> list[_T]:
        """Return `[func(*item) for item in iterable]`, from all the workers."""
        return self._map(messages.STARRED_CHUNK, func, iterable, chunksize).get()

    def map_async(
        self,
        func: Callable[[Any], _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[_T]]:
        """As `map`, but return at once."""
        return self._map(messages.CHUNK, func, iterable, chunksize, callback, error_callback)

    def starmap_async(
        self,
        func: Callable[..., _T],
        iterable: Iterable[Any],
        chunksize: int | None = None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> AsyncResult[list[_T]]:
        """As `starmap`, but return at once."""
        kind = messages.STARRED_CHUNK
        return self._map(kind, func, iterable, chunksize, callback, error_callback)

    def imap(
        self, func: Callable[[Any], _T], iterable: Iterable[Any], chunksize: int = 1
    ) -> IMapIterator[_T]:
        """As `map`, but read the iterable bit by bit, and give each result as its turn comes."""
        return self._imap(func, iterable, chunksize, is_ordered=True)

    def imap_unordered(
        self, func: Callable[[Any], _T], iterable: Iterable[Any], chunksize: int = 1
    ) -> IMapIterator[_T]:
        """As `imap`, but give the results in the order in which they come."""
        return self._imap(func, iterable, chunksize, is_ordered=False)

    def _map(
        self,
        kind: int,
        func: Callable[..., _T],
        iterable: Iterable[Any],
        chunksize: int | None,
        callback: Callback = None,
        error_callback: Callback = None,
    ) -> MapResult[_T]:
        self._check_running()
        engine = self._engine
        result: MapResult[_T] = MapResult(self, callback, error_callback)
        try:
            items = list(iterable)
        except Exception as error:
            if not hasattr(iterable, "__len__"):
                raise
            result._expect(0, chunks=1, may_be_split=False)  # the standard pool reads it later
            result._finish(0, False, error)
            return result
        if items and chunksize is not None:
            _check_chunksize(chunksize)
        if engine.options.concurrency > 1:
            size = 1
        else:
            size = chunksize or max(-(-len(items) // (4 * self._processes)), 1)  # rounded up
        starts = range(0, len(items), size)
        result._expect(len(items), len(starts), may_be_split=chunksize is None and size > 1)
        if not items:
            return result
        form, function = engine.codec.for_many_tasks(func, result._references)
        for start in starts:
            engine.add((result, start, (kind, form, function, items[start : start + size])))
        return result

    def _imap(
        self, func: Callable[[Any], _T], iterable: Iterable[Any], chunksize: int, is_ordered: bool
    ) -> IMapIterator[_T]:
        self._check_running()
        _check_chunksize(chunksize)
        results: IMapIterator[Any] = IMapIterator(self, self._engine, is_ordered=is_ordered)
        function = self._engine.codec.for_many_tasks(func, results._references)
        if chunksize == 1 or self._engine.options.concurrency > 1:
            results._start(messages.ITEM, function, iterable)
            return results
        results._start(messages.CHUNK, function, in_chunks(iterable, chunksize))
        # As from the standard pool, this is a mere generator, with no `next(timeout)`.
        return cast(IMapIterator[_T], (result for chunk in results for result in chunk))

    def _check_running(self) -> None:
        if self._state != RUN:
            raise ValueError("Pool not running")
        if not self._engine.is_ours:
            raise Misuse("this pool belongs to the parent process")

    def close(self) -> None:
        """Take no more tasks. The workers end once the submitted tasks are done."""
        if self._state == RUN:
            self._state = CLOSE
            self._engine.close()

    def terminate(self) -> None:
        """Kill the workers now, with the processes that they started."""
        self._state = TERMINATE
        self._engine.terminate()

    def join(self) -> None:
        """Wait for the workers to end, after `close` or `terminate`."""
        if self._state == RUN:
            raise ValueError("Pool is still running")
        self._engine.join()

    def __enter__(self) -> Self:
        self._check_running()
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def __del__(self, warn: Any = warnings.warn) -> None:
        if self._state == RUN and self._engine.is_ours:
            self._engine.terminate(wait=False)
            warn(f"unclosed running multiprocessing pool {self!r}", ResourceWarning, source=self)

    def __repr__(self) -> str:
        size = getattr(self, "_processes", 0)
        return f"<shm_ring.{type(self).__name__} state={self._state} pool_size={size}>"

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("pool objects cannot be passed between processes or pickled")


def _check_chunksize(chunksize: int) -> None:
    if chunksize < 1:
        raise ValueError(f"Chunksize must be 1+, not {chunksize!r}")


def in_chunks(iterable: Iterable[_T], size: int) -> Iterator[list[_T]]:
    iterator = iter(iterable)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk
