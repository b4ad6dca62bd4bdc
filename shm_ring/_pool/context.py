"""`get_context`."""

import multiprocessing
from collections.abc import Callable, Iterable
from multiprocessing import context as standard
from typing import TYPE_CHECKING, Any

from .._queue import JoinableQueue, Queue

if TYPE_CHECKING:
    from .pool import Pool


class _Context(standard.BaseContext):
    def Queue(self, maxsize: int = 0) -> Queue[Any]:  # type: ignore[override]
        """Return a `shm_ring.Queue`."""
        return Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> JoinableQueue[Any]:  # type: ignore[override]
        """Return a `shm_ring.JoinableQueue`."""
        return JoinableQueue(maxsize)

    def Pool(  # type: ignore[override]
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        **options: Any,
    ) -> "Pool":
        """Return a `shm_ring.Pool` whose workers start by this context's method."""
        from .pool import Pool  # here, as a program that only wants queues need not load it

        return Pool(processes, initializer, initargs, maxtasksperchild, self, **options)

    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)


class ForkContext(_Context, standard.ForkContext): ...


class SpawnContext(_Context, standard.SpawnContext): ...


class ForkServerContext(_Context, standard.ForkServerContext): ...


_CONTEXTS = {"fork": ForkContext(), "spawn": SpawnContext(), "forkserver": ForkServerContext()}


def get_context(method: str | None = None) -> ForkContext | SpawnContext | ForkServerContext:
    """Return a `multiprocessing` context whose `Queue`, `JoinableQueue` and `Pool` are ours.

    >>> get_context("spawn").Queue(8).full()
    False
    """
    return _CONTEXTS[multiprocessing.get_context(method).get_start_method()]  # type: ignore[return-value]
