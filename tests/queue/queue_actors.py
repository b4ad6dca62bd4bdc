"""Targets for other processes, and what the queue's tests share. Light, to keep `spawn` quick."""

import contextlib
import logging.handlers
import os


def memory(queue):
    """Return the bytes that its file takes."""
    return os.fstat(queue._attachment().identify()[1]).st_blocks * 512


def files(pid="self"):
    """Return how many queues a process has open."""
    folder = f"/proc/{pid}/fd"
    count = 0
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):  # another thread has closed it
            count += "shm_ring.queue." in os.readlink(f"{folder}/{name}")
    return count


def drain(queue):
    return [queue.get_nowait() for _ in range(queue.qsize())]


def send(queue, items):
    for item in items:
        queue.put(item)


def relay(source, target):
    target.put(source.get())


def square(tasks, results):
    for task in iter(tasks.get, None):
        results.put(task * task)
        tasks.task_done()
    tasks.task_done()


def log(queue, name):
    logger = logging.getLogger(name)
    logger.addHandler(logging.handlers.QueueHandler(queue))
    for number in range(50):
        logger.error("line %d", number)
