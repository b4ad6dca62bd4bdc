"""One worker process, as its owner holds it."""

import contextlib
import logging
import math
import os
import signal
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .. import _core
from .child import LastWords, Tie
from .signals import uninterrupted
from .start import Interpreter, StartMethod

_POLL = 0.1
_DYING_TIME = 5.0

# Until they are hung up on. The cycle collector would close a link before its owner's `__del__`
# could ask the worker to end.
_connected: set["Worker"] = set()


def _hang_up_all() -> None:
    """A fork of the owner must not keep its workers alive."""
    while _connected:
        _connected.pop()._link.close()


os.register_at_fork(after_in_child=_hang_up_all)


class Worker:
    """Starts a process that calls `function(link, *args)`, and lives no longer than its link.

        how = StartMethod(context, name="shm_ring worker")  # or Interpreter(...)
        worker = Worker(how, function, tasks, results)
        ...                               # now and then, while waiting for results:
        if worker.has_ended():
            logger.warning("the worker %s", worker.fate())
            worker.kill()                 # what it had started
            worker.hang_up()
            worker = Worker(how, function, tasks, results)  # a restart
        ...
        tasks.put(None)                   # ask it to end, in whichever way it understands
        worker.stop(grace=5)
        worker.hang_up()

    The link is for a few messages, as at the start and the end: `send` and `receive` here, `recv`
    and `send` there. Work belongs on rings and queues.

    If the owner dies, the worker ends at once, with the processes that it started. It outlives a
    signal to the whole job if the owner does.
    """

    process: Any = None  # a multiprocessing.Process or a subprocess.Popen

    def __init__(
        self, how: StartMethod | Interpreter, function: Callable[..., None], *args: Any
    ) -> None:
        self._how, self._tie, self._last_words = how, Tie.new(), ""
        self._ends: list[Connection] = []
        try:
            uninterrupted(self._connect)
            how.start(self, self._ends[1], self._tie, (function, args))
            uninterrupted(self._ends[1].close)
            self.pid: int = self.process.pid
            if greeting := how.greet((function, args)):
                self.send(greeting)
        except BaseException:
            uninterrupted(self.hang_up)  # which ends a process that is not known here
            if self.process:
                self.kill()
            raise

    def _connect(self) -> None:
        self._ends += Pipe()
        for end in self._ends:  # gevent's sockets do not block
            os.set_blocking(end.fileno(), True)
        self._link = self._ends[0]
        _connected.add(self)

    def send(self, message: Any) -> None:
        """Send a message, which is dropped if the worker has ended."""
        with contextlib.suppress(ConnectionError):
            self._link.send(message)

    def receive(self, timeout: float = math.inf) -> Any:
        """Return its next message, or None after `timeout` or its end. This passes its log on."""
        began = time.monotonic()
        with contextlib.suppress(EOFError, OSError):
            while True:
                # A process that it forked would keep the link open, so it is watched too.
                waited = time.monotonic() - began
                is_over = waited >= timeout or self.has_ended()
                in_turns = _core.takes_turns()
                if self._link.poll(0 if is_over or in_turns else min(_POLL, timeout)):
                    message = self._link.recv()
                    if isinstance(message, logging.LogRecord):
                        _log(message)
                    elif isinstance(message, LastWords):
                        self._last_words = f" after {message.text}"
                    else:
                        return message
                elif is_over:
                    break
                elif in_turns:
                    _core.pause(min(0.001 + waited / 16, _POLL))
        return None

    def has_ended(self) -> bool:
        return self._how.has_ended(self.process)

    def fate(self) -> str:
        """Say how it ended, as in "(process 7) died of SIGKILL (Killed)"."""
        self.receive(0)
        wait_until(lambda: self._how.exit_code(self.process) is not None, 0.2)
        code = self._how.exit_code(self.process)
        if code is None:
            how = "ended"
        elif code >= 0:
            how = f"exited with status {code}"
        else:
            names = {number.value: number.name for number in signal.Signals}
            how = f"died of {names.get(-code, f'signal {-code}')} ({signal.strsignal(-code)})"
        return f"(process {self.pid}) {how}{self._last_words}"

    def signal_family(self, number: int) -> int:
        """Signal it and the processes that it started, and count them. Signal 0 only counts."""
        return _core.signal_family(self._tie.group or self.process.pid, self._tie.mark, number)

    def stop(self, grace: float) -> None:
        """Give it time to end, and then kill it. If it ended well, what it started may go on."""
        has_ended_well = False
        try:
            if wait_until(self.has_ended, grace):
                has_ended_well = not self._how.exit_code(self.process)
        finally:
            if not has_ended_well:
                self.kill()
        _remove_openmp_file(self.process.pid)

    def kill(self) -> None:
        """End it now, with the processes that it started. This may be called again."""
        if not self.has_ended():
            self.process.kill()
        self.signal_family(signal.SIGKILL)
        wait_until(self.has_ended, _DYING_TIME)
        self.signal_family(signal.SIGKILL)  # those that were started meanwhile

    def hang_up(self) -> None:
        """Close the link. Unlike `stop` and `kill`, this is for the thread that calls `receive`."""
        _connected.discard(self)  # first, or a fork by another thread could close the link twice
        for end in self._ends:
            end.close()


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) >= timeout:
            return False
        _core.pause(min(0.0005 + waited / 8, 0.02))
    return True


def _remove_openmp_file(pid: int) -> None:
    """LLVM's OpenMP, which conda's torch uses, removes this only after a full teardown."""
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


def _log(record: logging.LogRecord) -> None:
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno):
        try:
            logger.handle(record)
        except Exception:  # a broken handler must not stop the watch over the worker
            traceback.print_exc()
