"""The batcher process's entry point. `owner._workers` starts it."""

import contextlib
import logging
import logging.handlers
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from ... import _core
from .._config import JOB_SIGNALS
from ..backends._protocol import Backend
from ._worker import work


class _Link(logging.handlers.QueueHandler):
    """Carries the start-up's messages, and the log records of any thread."""

    def __init__(self, descriptor: int) -> None:
        logging.Handler.__init__(self)
        self._connection, self._pid = Connection(descriptor), os.getpid()
        self._sending = threading.RLock()
        self.recv = self._connection.recv

    def send(self, message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def enqueue(self, record: logging.LogRecord) -> None:
        plain = str | int | float | None  # the owner may not have the classes of the rest
        fields = {key: v if isinstance(v, plain) else str(v) for key, v in vars(record).items()}
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self.send(logging.makeLogRecord(fields))

    def forward_logs(self, levels: dict[str, int], owner_has_handlers: bool) -> None:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        if owner_has_handlers:
            logging.getLogger().addHandler(self)
        else:  # which leaves the model free to call basicConfig()
            logging.lastResort = self


def main() -> NoReturn:
    owner, link_fd, model_fd, memfd = map(int, sys.argv[1:5])
    del sys.argv[1:]
    _core.tie_to_owner(owner, bytes(JOB_SIGNALS))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
    for descriptor in link_fd, model_fd, memfd:
        os.set_inheritable(descriptor, False)

    def load(backend: Backend) -> Any:
        # Opened anew, because the other batchers share the inherited descriptor's offset.
        with open(f"/proc/self/fd/{model_fd}", "rb") as file:
            os.close(model_fd)
            return backend.unpickle(file)

    link, status = _Link(link_fd), 0
    try:
        config, logs = link.recv()
        link.forward_logs(*logs)
        work(link, config, load, memfd)
    except EOFError:
        status = 1
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) and type(error.code) is int else 1
        sys.excepthook(type(error), error, error.__traceback__)
        with contextlib.suppress(OSError):
            link.send(traceback.format_exception_only(error)[0].strip())
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    while os.getppid() != owner:  # the thread that follows the owner cleans up, and then exits
        signal.pause()
    os._exit(status)  # without torch's slow teardown
