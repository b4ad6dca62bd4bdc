"""Signals that come while a worker is being started."""

import _signal  # type: ignore[import-not-found, unused-ignore]
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")
_NOT_HANDLERS = signal.SIG_DFL, signal.SIG_IGN, None

# What schedulers and terminals send to a whole job. They end a worker only if they end its owner.
JOB_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)


def runs_handlers() -> bool:
    """Say whether signal handlers run in this thread."""
    if "gevent.monkey" in sys.modules:  # which makes each greenlet seem a thread of its own
        return threading.get_native_id() == os.getpid()
    return threading.current_thread() is threading.main_thread()


def uninterrupted(call: Callable[[], _T]) -> _T:
    """Make a short call, and run the handlers of the signals that came meanwhile after it.

    Fork hooks swallow what a handler raises, and it can strand a descriptor or a logging lock.
    """
    if not runs_handlers():
        return call()
    # signal.getsignal would look each one up in an enum, which is slow.
    numbers = range(1, signal.NSIG)
    found = zip(numbers, map(_signal.getsignal, numbers), strict=True)
    handlers = {number: each for number, each in found if each not in _NOT_HANDLERS}
    caught = []
    waiting_in: int | None = os.getpid()

    def put_off(number: int, frame: Any) -> None:
        if os.getpid() == waiting_in:
            caught.append(number)
            return
        # This is a forked child, or another handler kept this one from being put back.
        if _signal.getsignal(number) is put_off:
            signal.signal(number, handlers[number])
        handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, put_off)
        return call()
    finally:
        waiting_in = None
        with contextlib.ExitStack() as stack:  # so that one which raises skips no other
            for number in reversed(caught):
                stack.callback(handlers[number], number, sys._getframe(1))
            for number, handler in handlers.items():
                signal.signal(number, handler)


@contextlib.contextmanager
def job_signals_blocked() -> Iterator[None]:
    """A child inherits this, and unblocks them once it has its handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
