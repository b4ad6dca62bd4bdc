"""Closing what is still open when a process ends.

`fork` and `forkserver` children run neither `atexit` nor `__del__`, so this goes through
multiprocessing's finalizers, which every process runs.
"""

import contextlib
import enum
import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAME = "shm_ring exit"


class Step(enum.IntEnum):
    """All that is done as a process ends, in this order."""

    CLOSE_WORKERS = enum.auto()  # first, as closing them still uses queues and rings
    LEAVE_SEATS = enum.auto()  # so that children which wait for this process stop waiting
    HANG_UP_UNREAD_RINGS = enum.auto()  # the same, for rings that nobody has read
    # Here multiprocessing joins its children, which may need a queue or a segment until then.
    FINISH_QUEUES = enum.auto()
    RELEASE_SEGMENTS = enum.auto()  # which also stops servers
    END_BATCHER_THREADS = enum.auto()  # last, as most have ended with their servers


# By the priority of the finalizer that takes them. multiprocessing joins its children below 0.
_STEPS = {
    0: [step for step in Step if step < Step.FINISH_QUEUES],
    -10: [step for step in Step if step >= Step.FINISH_QUEUES],
}

_hooks: dict[Step, list[Callable[[], None]]] = {step: [] for step in Step}
_finalizers: dict[int, tuple[int, Any]] = {}  # by priority, with the process that made each
_exit_codes: dict[int, int] = {}  # by process, as a fork inherits this


def ensure(hook: Callable[[], None], step: Step) -> None:
    """Make this process call `hook` once as it ends. So do its forks, once they call this."""
    from multiprocessing.util import Finalize

    if hook not in _hooks[step]:
        _hooks[step].append(hook)
    for priority, steps in _STEPS.items():
        pid, finalizer = _finalizers.get(priority, (0, None))
        if finalizer is None or pid != os.getpid() or not finalizer.still_active():
            finalizer = Finalize(None, _begin, (steps,), exitpriority=priority)
            _finalizers[priority] = os.getpid(), finalizer


def is_failing() -> bool:
    """Say, in a hook, whether an exception is what ends the process."""
    if os.getpid() in _exit_codes:
        return bool(_exit_codes[os.getpid()])
    error = sys.exception()  # before Python 3.13, a child runs its hooks while that is raised
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None or hasattr(sys, "last_value")


def _note_exit_code() -> None:
    """From Python 3.13 on, a child of multiprocessing has dropped its error before its hooks run.

    It shuts its threads down before that, from the function that holds its exit code.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_qualname != "BaseProcess._bootstrap":
        frame = frame.f_back
    if frame and "exitcode" in frame.f_locals:
        _exit_codes[os.getpid()] = frame.f_locals["exitcode"]


with contextlib.suppress(RuntimeError):  # this process is ending already
    threading._register_atexit(_note_exit_code)  # type: ignore[attr-defined]


def _begin(steps: list[Step]) -> None:
    """A child of multiprocessing may run its finalizers first and join its threads afterwards.

    Those threads may still use a handle, so the steps go after them; unless the process has
    children of its own, which it joins next and which may be waiting for the steps.
    """
    from multiprocessing import active_children

    if (threads := _working_threads()) and not active_children():
        threading.Thread(
            target=_take_after, args=(threads, steps), name=_NAME, daemon=False
        ).start()
    else:
        _take(steps)


def _take_after(threads: list[threading.Thread], steps: list[Step]) -> None:
    """The threads may include that of earlier steps, and may start others."""
    while threads:
        for thread in threads:
            thread.join()
        threads = [thread for thread in _working_threads() if thread.name != _NAME]
    _take(steps)


def _take(steps: list[Step]) -> None:
    for step in steps:
        for hook in _hooks[step]:
            try:
                hook()
            except Exception:
                traceback.print_exc()


def _working_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if thread.is_alive() and not (thread.daemon or thread is threading.main_thread())
    ]
