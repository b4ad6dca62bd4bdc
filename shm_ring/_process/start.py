"""The two ways to start a worker. Keep one and use it again, so that a successor starts alike."""

import logging
import multiprocessing
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

from . import child, linux
from .signals import job_signals_blocked, uninterrupted

# It gets the owner's sys.path before it imports anything.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[6:]; "
    "from shm_ring._process.child import run_interpreter; run_interpreter()"
)
_UNKNOWN = 255  # the exit code of a fork server's children, dead or alive, once it has gone

Call = tuple[Callable[..., None], tuple[Any, ...]]


class StartMethod:
    """By a context of multiprocessing, so that the worker is what its other processes are.

    Its arguments may hold queues and connections, which is how descriptors reach it. It writes
    its own log, and it ends as multiprocessing's processes do, after its threads.
    """

    def __init__(self, context: Any, *, name: str | None, daemon: bool = True) -> None:
        self._create = partial(context.Process, target=child.run, name=name, daemon=daemon)
        self._method = context.get_start_method()

    def start(self, worker: Any, far_end: Connection, tie: child.Tie, call: Call) -> None:
        """Set `worker.process`, before any signal handler can raise."""
        function, args = call
        process = self._create(args=(far_end, tie, function, *args))
        # A worker may outlive SIGTERM, and clean-up code joins with no timeout after sending it.
        process.terminate = partial(type(process).kill, weakref.proxy(process))

        def fork() -> None:
            with job_signals_blocked():
                process.start()
            worker.process = process

        if self._method == "fork":
            uninterrupted(fork)
        else:  # this can wait for the child to read, so Ctrl-C must get through
            process.start()
            worker.process = process

    def greet(self, call: Call) -> Any:
        """Return the first message for the worker, or None."""
        return None

    def has_ended(self, process: Any) -> bool:
        if process.exitcode not in (None, _UNKNOWN):
            process.join()  # or else multiprocessing keeps it, and its descriptors
            return True
        # Ctrl-C inside multiprocessing can lose the exit code.
        is_gone = process.exitcode == _UNKNOWN or bool(wait([process.sentinel], 0))
        if not is_gone or linux.is_running(process.pid):
            return False
        if not os.path.exists(f"/proc/{process.pid}"):  # or multiprocessing would keep it for good
            multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
        return True

    def exit_code(self, process: Any) -> int | None:
        code: int | None = process.exitcode
        return None if code == _UNKNOWN and self._method == "forkserver" else code


class Interpreter:
    """As a fresh interpreter, with this process's path, folder and environment as they are now.

    That works from a notebook, a daemonic worker, a script with no main guard, and after CUDA has
    started. The worker's function must be importable, and its arguments small. Its log is passed on
    to the owner, and it exits as soon as its function returns. Like a child of multiprocessing, it
    has the owner's authkey, without which it could not unpickle a connection or a manager's proxy.

    Args:
        descriptors: It has these under the same numbers. Keep them open for its successors.
        environment: Variables to add to this process's.
    """

    def __init__(self, *, descriptors: Iterable[int], environment: Mapping[str, str]) -> None:
        self._descriptors = tuple(descriptors)
        self._environment = {**os.environ, **environment}
        self._path = list(map(str, sys.path))
        self._folder = linux.working_folder()

    def start(self, worker: Any, far_end: Connection, tie: child.Tie, call: Call) -> None:
        name = call[0].__module__  # for whoever reads the list of processes
        command = [sys.executable, "-c", _BOOT, name, *map(str, (far_end.fileno(), *tie))]

        def execute() -> None:
            with job_signals_blocked():
                worker.process = subprocess.Popen(
                    command + self._path,
                    stdin=subprocess.DEVNULL,
                    pass_fds=(far_end.fileno(), *self._descriptors),
                    cwd=self._folder if os.path.isdir(self._folder) else None,
                    env=self._environment,
                )

        uninterrupted(execute)

    def greet(self, call: Call) -> Any:
        known = list(logging.root.manager.loggerDict.values())
        loggers = [logging.root, *(each for each in known if isinstance(each, logging.Logger))]
        levels = {each.name: each.level for each in loggers if each.level or each is logging.root}
        authkey = bytes(multiprocessing.current_process().authkey)
        return *call, self._descriptors, authkey, (levels, bool(logging.root.handlers))

    def has_ended(self, process: Any) -> bool:
        return process.poll() is not None

    def exit_code(self, process: Any) -> int | None:
        code: int | None = process.poll()
        return code
