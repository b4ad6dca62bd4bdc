"""A batcher that is a thread of its owner. It is held as a `Worker` is."""

import contextlib
import ctypes
import os
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO, Any

from ..._process import exit as _exit
from .._config import WorkerConfig
from ..batcher._worker import work

_POLL = 0.1
_LONGEST_KERNEL = 30


class _Connection(Connection):
    def __del__(self) -> None:
        """Connection's own stays "open", so a later finalizer would close the descriptor again."""
        self.close()

    def recv(self) -> Any:
        """Under gevent both ends are greenlets, and only `poll` lets the other one run."""
        self.poll(None)
        return super().recv()


class ThreadWorker:
    def __init__(
        self, source: Any, config: WorkerConfig, memfd: int, on_death: Callable[[str], None]
    ) -> None:
        near, far = socket.socketpair()
        for end in near, far:  # not `setblocking`, which gevent only pretends to do
            os.set_blocking(end.fileno(), True)
        self._connection, far_end = _Connection(near.detach()), _Connection(far.detach())
        self.pid = os.getpid()
        self._thread = threading.Thread(
            target=_work_in_thread,
            args=(far_end, config, [source], open(os.dup(memfd), "rb"), on_death),  # noqa: SIM115
            name="shm_ring batcher",
            daemon=True,
        )
        _exit.ensure(_end_threads, _exit.Step.END_BATCHER_THREADS)
        _threads.add(self._thread)

    def begin(self) -> None:
        self._thread.start()

    def wait_for_news(self) -> None:
        while self._thread.is_alive() and not self._connection.poll(_POLL):
            pass

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.send(message)

    def receive(self) -> Any:
        self.wait_for_news()
        with contextlib.suppress(EOFError, OSError):
            return self._connection.recv() if self._connection.poll() else None

    def hang_up(self) -> None:
        self._connection.close()

    def fate(self) -> str:
        return "thread ended"

    def stop(self, grace: float) -> None:
        if self._thread is not threading.current_thread() and self._thread.is_alive():
            self._thread.join(grace)


def _work_in_thread(
    link: Connection,
    config: WorkerConfig,
    source: list[Any],
    memfd: IO[bytes],
    on_death: Callable[[str], None],
) -> None:
    with link, memfd:
        try:
            work(link, config, lambda _: source.pop(), memfd.fileno())
        except BaseException as error:
            on_death(f"thread ended after {traceback.format_exception_only(error)[0].strip()}")
            raise


_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def _end_threads() -> None:
    """A thread that comes out of torch while Python finalizes aborts the process.

    So a model that still runs is told to exit, and waited for as long as it keeps a core busy.
    """
    deadline = time.monotonic() + _LONGEST_KERNEL
    for thread in filter(threading.Thread.is_alive, list(_threads)):
        identity = thread.ident or 0
        if identity not in sys._current_frames():  # gevent has made it a greenlet
            continue
        clock, used = time.pthread_getcpuclockid(identity), -1.0
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(identity), ctypes.py_object(SystemExit)
        )
        with contextlib.suppress(OSError):  # its clock went with it
            while used < (used := time.clock_gettime(clock)) and time.monotonic() < deadline:
                thread.join(2 * _POLL)
