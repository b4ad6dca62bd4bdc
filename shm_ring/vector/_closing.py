"""Closing the environments of one worker."""

import threading
from typing import Any

from .._objects.errors import Failure

_SLOW = 1.0


def close_all(envs: dict[int, Any]) -> dict[int, Failure]:
    """Close them in turn, but after `_SLOW` seconds close the rest side by side, on threads.

    One that fails on a thread is tried again on this one, as it may work only where it was made.
    """
    waiting = dict(envs)
    failures: dict[int, Failure] = {}
    threads: dict[int, threading.Thread] = {}

    def close(index: int) -> None:
        try:
            envs[index].close()
        except Exception as error:
            failures[index] = Failure.of(error)

    def start_threads() -> None:
        for index in envs:
            if waiting.pop(index, None) is not None:
                threads[index] = threading.Thread(target=close, args=(index,))
                threads[index].start()

    timer = threading.Timer(_SLOW, start_threads)
    timer.start()
    for index in envs:
        if waiting.pop(index, None) is not None:
            close(index)
    timer.cancel()
    timer.join()
    for index, thread in threads.items():
        thread.join()
        if failures.pop(index, None):
            close(index)
    return failures
