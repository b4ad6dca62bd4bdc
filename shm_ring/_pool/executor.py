"""`ProcessPoolExecutor`."""

import concurrent.futures
import contextlib
import multiprocessing
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from .._errors import Misuse
from .._process import linux
from . import messages
from .engine import Engine, Options, finish_executors
from .errors import WorkerDied
from .ledger import Job
from .pool import in_chunks

_T = TypeVar("_T")

_is_exiting = False


def _finish_at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    finish_executors()


# As for the standard executor, this comes before threads are joined and `atexit` functions run.
with contextlib.suppress(RuntimeError):  # this process is ending already
    threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]


class Future(Job, concurrent.futures.Future[_T]):
    """It can be cancelled until a worker takes its task, of which the owner is not told."""

    _engine: Engine | None  # until it is done, as an engine keeps descriptors open

    def cancel(self) -> bool:
        engine = self._engine
        if engine is None or self.done() or not engine.cancel(self):
            return (self._is_cancelled or self.done()) and super().cancel()
        super().cancel()
        self._engine = None
        self.set_running_or_notify_cancel()
        return True

    def running(self) -> bool:
        engine = self._engine
        return engine is not None and not self.done() and engine.is_running(self)

    def __repr__(self) -> str:
        text = super().__repr__()
        return text.replace("state=pending", "state=running") if self.running() else text

    def _finish(self, index: int, succeeded: bool, value: Any) -> None:
        try:
            if succeeded:
                self.set_result(value)
            else:
                self.set_exception(value)
        finally:
            self._engine = None

    def _abandon(self) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._finish(0, False, WorkerDied("the executor's workers were terminated"))


class _ForEachOfChunk(NamedTuple):
    """Tells `submit` that its one argument is a chunk of `map`'s."""

    function: Callable[..., Any]


class ProcessPoolExecutor(concurrent.futures.Executor):
    """A replacement for the standard `ProcessPoolExecutor` that goes on when a worker dies.

    >>> with ProcessPoolExecutor(2) as executor:
    ...     executor.submit(pow, 2, 10).result()
    1024

    The workers start at the first `submit`. `concurrency` and `task_timeout` are as for `Pool`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: Any = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        concurrency: int = 1,
        task_timeout: float | None = None,
    ) -> None:
        if max_workers is None:
            max_workers = linux.usable_cores()
        if max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if mp_context is None:
            method = None if max_tasks_per_child is None else "spawn"
            mp_context = multiprocessing.get_context(method)
        if max_tasks_per_child is not None:
            _check_max_tasks(max_tasks_per_child, mp_context)
        self._options = Options(
            mp_context,
            max_workers,
            initializer,
            initargs,
            max_tasks_per_child,
            concurrency,
            task_timeout,
            is_executor=True,
        ).checked()
        # Programs read these two, and `_processes`, of the standard one.
        self._max_workers, self._mp_context = self._options.workers, mp_context
        self._engine: Engine | None = None
        self._is_shut_down = False
        self._lock = threading.RLock()

    @property
    def _processes(self) -> dict[int, Any]:
        processes = self._engine.workers.processes() if self._engine else []
        return {process.pid: process for process in processes}

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        """Have a worker call `fn(*args, **kwargs)`, and return the `Future` of that."""
        if self._engine and not self._engine.is_ours:
            raise Misuse("this executor belongs to the parent process")
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if _is_exiting:
                raise RuntimeError("cannot schedule new futures after interpreter shutdown")
            if self._engine is None:
                self._engine = Engine(self, self._options)
            engine = self._engine
            if engine.workers.are_given_up:
                raise engine.workers.why_given_up()
            future: Future[_T] = Future()
            future._engine = engine
            if isinstance(fn, _ForEachOfChunk):
                form, function = engine.codec.for_one_task(fn.function)
                engine.add((future, 0, (messages.STARRED_CHUNK, form, function, args[0])))
            else:
                form, function = engine.codec.for_one_task(fn)
                engine.add((future, 0, (messages.CALL, form, function, (args, kwargs))))
        return future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[_T]:
        """Return an iterator like `map(fn, *iterables)`, whose calls are all submitted at once."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1 or self._options.concurrency > 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        for_each: Any = _ForEachOfChunk(fn)
        chunks = in_chunks(zip(*iterables, strict=False), chunksize)
        return _flattened(super().map(for_each, chunks, timeout=timeout, **options))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. The workers end once the submitted tasks are done."""
        if engine := self._refuse_more():
            if cancel_futures:  # but not those for which a worker is free, as it may be starting
                for job in reversed(engine.unfinished_jobs()[engine.capacity :]):
                    assert isinstance(job, Future)
                    job.cancel()
            engine.close()
            if wait:
                engine.join()

    def kill_workers(self) -> None:
        """Kill the workers now, and shut down. Unfinished futures raise `WorkerDied`."""
        if engine := self._refuse_more():
            engine.terminate()

    terminate_workers = kill_workers

    def _refuse_more(self) -> Engine | None:
        with self._lock:
            self._is_shut_down = True
            return self._engine

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        """Ctrl-C reaches only the owner, so here it is passed on to the tasks."""
        if isinstance(error, KeyboardInterrupt):
            self.kill_workers()
            return
        try:
            self.shutdown()
        except KeyboardInterrupt:
            self.kill_workers()
            raise


def _check_max_tasks(count: object, context: Any) -> None:
    if not isinstance(count, int):
        raise TypeError("max_tasks_per_child must be an integer")
    if count <= 0:
        raise ValueError("max_tasks_per_child must be >= 1")
    if context.get_start_method() == "fork":
        raise ValueError(
            "max_tasks_per_child is incompatible with the 'fork' multiprocessing start method; "
            "supply a different mp_context."
        )


def _flattened(chunks: Iterator[Any]) -> Iterator[Any]:
    """This keeps no result that it has given."""
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()
