"""`multiprocessing`'s queues, lock-free and in shared memory."""

from .context import get_context
from .queues import JoinableQueue, Queue

__all__ = ["JoinableQueue", "Queue", "get_context"]
