"""`multiprocessing`'s queues, lock-free and in shared memory."""

from .queues import JoinableQueue, Queue

__all__ = ["JoinableQueue", "Queue"]
