"""The workers as their owner holds them, and how they are closed."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Sequence

from gymnasium.vector.utils import clear_mpi_env_vars

from .._objects.errors import Failure
from .._process.start import StartMethod
from .._process.worker import Worker
from .._queue.queues import Queue
from . import _worker
from ._failures import name_envs
from ._memory import CLOSING, IDLE

_NOTICE_TIME = 10.0
_DEAF_GRACE = 20.0  # for a call that has been interrupted, but is in native code

_log = logging.getLogger("shm_ring")


class WorkerHandle(Worker):
    def __init__(self, how: StartMethod, plan: _worker.Plan) -> None:
        self.plan = plan
        self.commands: Queue[_worker.Message | None] = Queue()
        self.failures: dict[int, Failure] = {}  # of its environments' `close`
        self._running = plan.file.running(min(plan.makers))
        self._running[0] = IDLE
        try:
            with clear_mpi_env_vars():
                super().__init__(how, _worker.main, plan, self.commands)
        except BaseException:
            if self.process:  # it has started, and nobody else knows of it yet
                self.hang_up()
                self.kill()
            raise

    def running(self) -> int | None:
        """Return the environment that it is in, or was in when it died."""
        index = self._running[0]
        return None if index in (IDLE, CLOSING) else index

    def is_closing(self) -> bool:
        return self._running[0] == CLOSING

    def obituary(self) -> str:
        index = self.running()
        where = "" if index is None else f" in environment {index}"
        return f"the worker of {name_envs(self.plan.makers)} {self.fate()}{where}"


def dismiss(workers: Sequence[WorkerHandle], timeout: float, busy_grace: float) -> None:
    """Have all workers close their environments, and wait until they have ended or time is up.

    A call that still runs after `busy_grace` is interrupted, so that its environment is closed too.
    """
    began, next_interrupt, next_notice = time.monotonic(), busy_grace, _NOTICE_TIME
    left = [worker for worker in workers if not worker.has_ended()]
    for worker in left:
        worker.commands.put(None)
    while left and (waited := time.monotonic() - began) < timeout:
        if waited >= next_interrupt:
            next_interrupt = waited + 1  # again, as an environment may catch everything
            for worker in left:
                _interrupt(worker, is_deaf=waited > busy_grace + _DEAF_GRACE)
        if waited >= next_notice:
            next_notice = math.inf
            names = name_envs(index for worker in left for index in worker.plan.makers)
            _log.warning("close() is waiting for %s, or for threads that were started there", names)
        time.sleep(min(0.0005 + waited / 8, 0.02))
        ended = [worker for worker in left if worker.has_ended()]
        for worker in left:
            worker.failures |= worker.receive(0) or {}
        left = [worker for worker in left if worker not in ended]


def _interrupt(worker: WorkerHandle, is_deaf: bool) -> None:
    if worker.is_closing():
        return
    if is_deaf:
        worker.kill()
    else:
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, _worker.ABANDON_SIGNAL)
