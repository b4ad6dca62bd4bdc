"""One worker process, as its owner holds it."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from typing import Any

from gymnasium.vector.utils import clear_mpi_env_vars

from .._transport.ring import Ring
from . import _signals, _worker
from ._failures import name_envs
from ._memory import IDLE, RING_BYTES, Sender

_UNKNOWN = 255  # the exit code of a fork server's children, dead or alive, once it has gone

_lifelines: weakref.WeakSet[Connection] = weakref.WeakSet()


def _drop_lifelines() -> None:
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def uninterrupted(call: Callable[[], None]) -> None:
    """Put off Ctrl-C, which fork hooks swallow, and which can strand a ring or a logging lock."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return call()
    caught = []
    try:
        signal.signal(signal.SIGINT, lambda *details: caught.append(details))
        call()
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _terminate(process: Any) -> None:
    """Clean-up code ends `active_children()` so, and then joins them with no timeout."""
    if _signals.survives(os.getpid(), signal.SIGTERM):
        process.kill()
    else:
        BaseProcess.terminate(process)


class WorkerProcess:
    """It lives no longer than this object's lifeline stays open."""

    def __init__(self, context: Any, daemon: bool, plan: _worker.Plan) -> None:
        self.plan = plan
        self._is_served = context.get_start_method() == "forkserver"
        self.pack = Sender(plan.file, plan.number, replies=False).pack
        try:
            uninterrupted(self._connect)
            plan.file.running(plan.number)[0] = IDLE
            self.process = context.Process(
                target=_worker.main,
                args=(plan, self.ring.consumer(expect=1), os.getpid(), self._far_end),
                name=f"shm_ring vector worker {plan.number}",
                daemon=daemon,
            )
            with clear_mpi_env_vars():
                if context.get_start_method() == "fork":
                    uninterrupted(self.process.start)
                else:
                    self.process.start()
            self.process.terminate = partial(_terminate, weakref.proxy(self.process))
        except BaseException:
            for name in "ring", "_lifeline":
                if opened := getattr(self, name, None):
                    opened.close()
            raise

    def _connect(self) -> None:
        self.ring = Ring(bytes, capacity=RING_BYTES)
        self.commands = self.ring.producer().__enter__()
        # With the far end kept here too, closing also ends what a dead worker had started.
        self._far_end, self._lifeline = Pipe(duplex=False)
        _lifelines.add(self._lifeline)

    def is_dead(self) -> bool:
        # Either alone can miss it: an environment's child may hold the sentinel open, and Ctrl-C
        # inside multiprocessing can lose the exit code.
        if self.process.exitcode is None and not wait([self.process.sentinel], 0):
            return False
        return self.process.exitcode != _UNKNOWN or not _signals.is_alive(self.process.pid)

    def running(self) -> int | None:
        """Return the environment that it is in, or was in when it died."""
        index = self.plan.file.running(self.plan.number)[0]
        return None if index == IDLE else index

    def obituary(self) -> str:
        self.process.join(0.2)
        code, index = self.process.exitcode, self.running()
        if code is None or (code == _UNKNOWN and self._is_served):
            how = "ended"
        elif code >= 0:
            how = f"exited with status {code}"
        else:
            name = {known.value: known.name for known in signal.Signals}.get(-code, "a signal")
            how = f"was killed by {name} (signal {-code}, {signal.strsignal(-code)})"
        where = "" if index is None else f" in environment {index}"
        return f"the worker of {name_envs(self.plan.makers)} {how}{where} (pid {self.process.pid})"

    def kill(self) -> None:
        """End it, and whatever its environments started. This may be called again."""
        self.ring.close()
        self._lifeline.close()
        self._far_end.close()
        if not self.is_dead():
            self.process.kill()
        self.commands.close()

    def reap(self) -> None:
        self.process.join(5)
        deadline = time.monotonic() + 5
        while self.process.exitcode == _UNKNOWN and time.monotonic() < deadline:
            if self.is_dead():
                break
            time.sleep(0.001)
