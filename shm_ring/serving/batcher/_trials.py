"""Runs of the model that answer no request, and so must leave no trace in it."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from .._objects import is_installed
from .._snapshot import Snapshot
from ..backends._protocol import Backend

_SNAPSHOT_BYTES = 256 << 20


class Trials:
    """Gives the dry runs, the check of batching and the warm-up a model that is put back after.

    A thread that serves the owner's own objects cannot tell its changes from those of the owner's
    other threads. So if any of those ran meanwhile, nothing is put back, and nothing is lost.
    """

    def __init__(self, backend: Backend, model: Any) -> None:
        self._backend, self._model = backend, model
        config = backend.config
        self._is_the_owners = config.in_process and not backend.weights(model)[0]
        self._displaced: list[Any] = []
        self.may_leave_traces = False  # something changed in a trial, and could not be put back

    @contextlib.contextmanager
    def running(self, *, for_graphs: bool = False) -> Iterator[Callable[[], None]]:
        """Yield a function that takes the model and the generators back to the trial's start."""
        backend, config = self._backend, self._backend.config
        others = _OtherThreads(config.caller) if config.in_process else None
        with backend.weights_held_still(_SNAPSHOT_BYTES):
            before = Snapshot(self._model, budget=_SNAPSHOT_BYTES, beside_owner=config.in_process)
            restore_generators = backend.save_generators()

            def rewind() -> None:
                if self._is_the_owners and others and others.may_have_run():
                    before.restore_generators()
                else:
                    before.restore(parameters=False)
                restore_generators()

            try:
                yield rewind
            finally:
                is_disturbed = others is not None and others.may_have_run()
                if not is_disturbed:  # or other threads would draw the same numbers twice
                    restore_generators()
                if is_disturbed and self._is_the_owners:
                    self.may_leave_traces |= before.has_changed()
                else:
                    before.restore()
        if for_graphs:
            self._displaced = before.displaced


class _OtherThreads:
    """The owner's threads, apart from this package's and the one that waits in `serve`."""

    def __init__(self, caller: int) -> None:
        self._caller = caller
        self._clocks = self._read_clocks()

    def may_have_run(self) -> bool:
        """A coarse clock can miss a short turn, so a thread in the user's own code counts too."""
        clocks, frames = self._read_clocks(), sys._current_frames()
        stacks = (traceback.walk_stack(frames[thread]) for thread in clocks if thread in frames)
        files = (frame.f_code.co_filename for stack in stacks for frame, _ in stack)
        return clocks != self._clocks or not all(map(is_installed, files))

    def _read_clocks(self) -> dict[int, int]:
        clocks = {}
        for thread in threading.enumerate():
            is_ours = thread.name.startswith("shm_ring") or thread.ident == self._caller
            if thread.ident and thread.native_id and not is_ours:
                with contextlib.suppress(OSError):  # it has just ended
                    clocks[thread.ident] = time.clock_gettime_ns(_cpu_clock(thread.native_id))
        return clocks


def _cpu_clock(native_id: int) -> int:
    """Linux's id of a thread's clock. `pthread_getcpuclockid` may crash if the thread is gone."""
    return ~native_id << 3 | 6
