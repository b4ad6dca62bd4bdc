"""One batcher as its owner sees it: a process or a thread, and the link to it."""

import contextlib
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NamedTuple

from ..._errors import PeerDied, RemoteError
from ..._transport import exit as _exit
from .._config import JOB_SIGNALS, WorkerConfig
from ..batcher._worker import work

# A fresh interpreter works from a notebook, a daemonic worker, a script with no main guard, and
# after CUDA has started. It gets the owner's sys.path before it imports anything.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[5:]; "
    "from shm_ring.serving.batcher._main import main; main()"
)
_POLL = 0.1
_LONGEST_KERNEL = 30


class Launch(NamedTuple):
    """What a batcher process starts from. It is taken once, so that a successor has the same."""

    model: IO[bytes]
    memfd: int
    path: list[str]
    folder: str
    environment: dict[str, str]


class Worker:
    """The start-up's messages go through `send` and `receive`."""

    pid: int
    _connection: Connection
    last_words = ""

    def fate(self) -> str | None:
        """Say how it ended, if it has."""
        raise NotImplementedError

    def stop(self, grace: float) -> None:
        raise NotImplementedError

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # receive() says why it went
            self._connection.send(message)

    def hang_up(self) -> None:
        self._connection.close()

    def listen(self) -> Any:
        """Pass its log records on until another message comes, or return None when it has ended."""
        with contextlib.suppress(EOFError, OSError):
            # A process forked meanwhile would keep the link open, so the worker is watched too.
            while (has_news := self._connection.poll(_POLL)) or not self.fate():
                message = self._connection.recv() if has_news else None
                if isinstance(message, logging.LogRecord):
                    _log(message)
                elif isinstance(message, str):
                    self.last_words = f" after {message}"
                elif has_news:
                    return message
            if self._connection.poll():
                return self.listen()
        return None

    def receive(self) -> Any:
        message = self.listen()
        if isinstance(message, RemoteError):
            raise message
        if message is None:
            self.stop(grace=1)
            raise PeerDied(f"while starting, the batcher {self.fate()}")
        return message


def _log(record: logging.LogRecord) -> None:
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        try:
            logger.handle(record)
        except Exception:  # a broken handler must not stop the watch over the batcher
            traceback.print_exc()


def _logging_setup() -> tuple[dict[str, int], bool]:
    known = list(logging.root.manager.loggerDict.values())
    loggers = [logging.root, *(each for each in known if isinstance(each, logging.Logger))]
    levels = {each.name: each.level for each in loggers if each.level or each is logging.root}
    return levels, bool(logging.root.handlers)


class ProcessWorker(Worker):
    def __init__(self, launch: Launch, config: WorkerConfig) -> None:
        self._connection, far_end = Pipe()
        descriptors = far_end.fileno(), launch.model.fileno(), launch.memfd
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)  # until it has its handlers
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, (os.getpid(), *descriptors)), *launch.path],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                cwd=launch.folder if os.path.isdir(launch.folder) else None,
                env=launch.environment,
                process_group=0,  # so that Ctrl-C reaches only the owner
            )
        except BaseException:
            self._connection.close()  # which ends a process that got as far as starting
            raise
        finally:
            try:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            finally:
                far_end.close()
        self.pid, self._config = self._process.pid, config

    def begin(self) -> None:
        self.send((self._config, _logging_setup()))

    def fate(self) -> str | None:
        code = self._process.poll()
        if code is None:
            return None
        how = f"exited with status {code}"
        if code < 0:
            names = {number.value: number.name for number in signal.Signals}
            how = f"died of {names.get(-code, f'signal {-code}')} ({signal.strsignal(-code)})"
        return f"(process {self.pid}) {how}{self.last_words}"

    def stop(self, grace: float) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            self._process.kill()
            self._process.wait()


class ThreadWorker(Worker):
    def __init__(
        self, source: Any, config: WorkerConfig, memfd: int, on_death: Callable[[str], None]
    ) -> None:
        self._connection, far_end = Pipe()
        self.pid = os.getpid()
        self._thread = threading.Thread(
            target=_work_in_thread,
            args=(far_end, config, [source], open(os.dup(memfd), "rb"), on_death),  # noqa: SIM115
            name="shm_ring batcher",
            daemon=True,
        )
        _exit.ensure(_end_threads, _exit.AFTER_CHILDREN - 1)
        _threads.add(self._thread)

    def begin(self) -> None:
        self._thread.start()

    def wait_for_news(self) -> None:
        while not (self._connection.poll(_POLL) or self.fate()):
            pass

    def fate(self) -> str | None:
        return None if self._thread.is_alive() else "thread ended"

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
        clock, used = time.pthread_getcpuclockid(identity), -1.0
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(identity), ctypes.py_object(SystemExit)
        )
        with contextlib.suppress(OSError):  # its clock went with it
            while used < (used := time.clock_gettime(clock)) and time.monotonic() < deadline:
                thread.join(2 * _POLL)
