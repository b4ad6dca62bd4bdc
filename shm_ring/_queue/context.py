"""`get_context`."""

import multiprocessing
from multiprocessing import context as standard
from typing import Any

from .queues import JoinableQueue, Queue


class _Context(standard.BaseContext):
    def Queue(self, maxsize: int = 0) -> Queue[Any]:  # type: ignore[override]
        """Return a `shm_ring.Queue`."""
        return Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> JoinableQueue[Any]:  # type: ignore[override]
        """Return a `shm_ring.JoinableQueue`."""
        return JoinableQueue(maxsize)

    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else get_context(method)


class ForkContext(_Context, standard.ForkContext): ...


class SpawnContext(_Context, standard.SpawnContext): ...


class ForkServerContext(_Context, standard.ForkServerContext): ...


_CONTEXTS = {"fork": ForkContext(), "spawn": SpawnContext(), "forkserver": ForkServerContext()}


def get_context(method: str | None = None) -> ForkContext | SpawnContext | ForkServerContext:
    """Return a `multiprocessing` context whose `Queue` and `JoinableQueue` are this package's.

    >>> get_context("spawn").Queue(8).full()
    False
    """
    return _CONTEXTS[multiprocessing.get_context(method).get_start_method()]  # type: ignore[return-value]
