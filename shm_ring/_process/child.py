"""A worker's own side: it ties itself to its owner, and then calls its function."""

import contextlib
import logging
import logging.handlers
import multiprocessing
import os
import resource
import secrets
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn, Self

from .. import _core
from . import linux
from .signals import JOB_SIGNALS


class Tie(NamedTuple):
    """How a worker, and all that it starts, belong to its owner.

    A worker has a process group of its own, so that an interrupt reaches only the owner. But only
    one group can use a terminal, so where there is one, the worker stays in the owner's.

    What a worker has started must be found even after its death. So it marks itself with a random
    value of RLIMIT_RSS, which Linux does not enforce, and which every fork and exec inherits.
    """

    owner: int
    group: int  # 0 for one of its own
    mark: int

    @classmethod
    def new(cls) -> Self:
        _, most = resource.getrlimit(resource.RLIMIT_RSS)
        if not 0 <= most < 2**62:
            most = 2**62
        mark = most - secrets.randbelow(most // 16 + 1)
        return cls(os.getpid(), os.getpgrp() if linux.has_terminal() else 0, mark)

    def fasten(self, link: Connection) -> None:
        """From now on this process ends, with those that it started, when the link is closed."""
        with contextlib.suppress(PermissionError):  # a fork server is in another session
            os.setpgid(0, self.group)
        _, most = resource.getrlimit(resource.RLIMIT_RSS)
        resource.setrlimit(resource.RLIMIT_RSS, (self.mark, most))
        os.set_inheritable(link.fileno(), False)
        signal.set_wakeup_fd(-1)
        followed = [number for number in JOB_SIGNALS if not _is_taken(number)]
        for number in followed:  # this is what code gets that saves a handler and puts it back
            signal.signal(number, _do_nothing if number == signal.SIGINT else signal.SIG_DFL)
        _core.tie_to_owner(self.owner, os.dup(link.fileno()), self.mark, bytes(followed))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def _is_taken(number: int) -> bool:
    """A forked worker keeps a handler for alarms, as it may set one itself."""
    handler = signal.getsignal(number)
    return handler is signal.SIG_IGN or (number == signal.SIGALRM and callable(handler))


def _do_nothing(number: int, frame: object) -> None:
    pass


class LastWords(NamedTuple):
    """The exception that ends a worker."""

    text: str


class Link(logging.handlers.QueueHandler):
    """A worker's connection to its owner. Any thread may send."""

    def __init__(self, connection: Connection) -> None:
        logging.Handler.__init__(self)
        self._connection, self._pid = connection, os.getpid()
        self._sending = threading.RLock()
        self.recv = connection.recv

    def send(self, message: Any) -> None:
        with self._sending:
            self._connection.send(message)

    def enqueue(self, record: logging.LogRecord) -> None:
        plain = str | int | float | None  # the owner may not have the classes of the rest
        fields = {key: v if isinstance(v, plain) else str(v) for key, v in vars(record).items()}
        if os.getpid() == self._pid:
            with contextlib.suppress(OSError):
                self.send(logging.makeLogRecord(fields))

    def forward_log(self, levels: dict[str, int], owner_has_handlers: bool) -> None:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        if owner_has_handlers:
            logging.getLogger().addHandler(self)
        else:  # which leaves the worker free to call basicConfig()
            logging.lastResort = self


def _call(function: Callable[..., None], link: Link, args: tuple[Any, ...]) -> None:
    try:
        function(link, *args)
    except BaseException as error:
        with contextlib.suppress(OSError):
            link.send(LastWords(traceback.format_exception_only(error)[0].strip()[:2000]))
        raise


def run(connection: Connection, tie: Tie, function: Callable[..., None], *args: Any) -> None:
    """The target of a worker that multiprocessing starts."""
    tie.fasten(connection)
    _call(function, Link(connection), args)


def run_interpreter() -> NoReturn:
    """The program of a fresh interpreter."""
    descriptor, *tie = map(int, sys.argv[2:6])
    del sys.argv[1:]
    connection, status = Connection(descriptor), 0
    Tie(*tie).fasten(connection)
    try:
        function, args, descriptors, authkey, log_setup = connection.recv()
        multiprocessing.current_process().authkey = authkey
        for inherited in descriptors:
            os.set_inheritable(inherited, False)
        link = Link(connection)
        link.forward_log(*log_setup)
        _call(function, link, args)
    except EOFError:
        status = 1
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) and type(error.code) is int else 1
        sys.excepthook(type(error), error, error.__traceback__)
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):
            stream.flush()
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLRDHUP)
    while hang_up.poll(0):  # the thread that follows the owner cleans up, and then exits
        signal.pause()
    os._exit(status)  # without torch's slow teardown
