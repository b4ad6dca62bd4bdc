"""Closing what is still open when a process ends.

`fork` and `forkserver` children run neither `atexit` nor `__del__`, so this goes through
multiprocessing's finalizers, which every process runs.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# multiprocessing joins the children between these two.
BEFORE_CHILDREN = 0
AFTER_CHILDREN = -10

_hooks: dict[Callable[[], None], tuple[int, Any]] = {}
_exit_codes: dict[int, int] = {}  # by process, as a fork inherits this


def ensure(hook: Callable[[], None], priority: int) -> None:
    """Make this process call `hook` once as it ends."""
    from multiprocessing.util import Finalize

    pid, finalizer = _hooks.get(hook, (0, None))
    if finalizer is None or pid != os.getpid() or not finalizer.still_active():
        _hooks[hook] = os.getpid(), Finalize(None, _run, (hook,), exitpriority=priority)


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


def _run(hook: Callable[[], None]) -> None:
    """A child of multiprocessing runs its finalizers first and joins its threads afterwards.

    Those threads may still use a handle, so the hook goes after them; unless the process has
    children of its own, which it joins next and which may be waiting for the hook.
    """
    from multiprocessing import active_children

    if _working_threads() and not active_children():
        _LastThread(hook).start()
    else:
        hook()


def _working_threads() -> list[threading.Thread]:
    return [
        thread
        for thread in threading.enumerate()
        if thread.is_alive()
        and not (thread.daemon or thread is threading.main_thread())
        and not isinstance(thread, _LastThread)
    ]


class _LastThread(threading.Thread):
    def __init__(self, hook: Callable[[], None]) -> None:
        super().__init__(name="shm_ring exit", daemon=False)
        self._hook = hook

    def run(self) -> None:
        while threads := _working_threads():
            threads[0].join()
        self._hook()
