"""Waiting in a thread that has a hub of gevent's. The extension imports this when it finds one."""

import os
from typing import Any

from gevent import get_hub, getcurrent
from gevent.hub import Waiter

from .. import _core
from .waits import Waits, Word

_READABLE = 1


class _HubScheduler(Waits):
    """Looks at the waits after each turn of the hub, and whenever its `_core.Watcher` fires."""

    def __init__(self, hub: Any) -> None:
        super().__init__()
        self._hub = hub
        self._is_due = False
        self._timer: Any = None
        self._pid = 0  # of the process that has the watcher's thread
        self._watcher: _core.Watcher | None = None
        self._reader: Any = None
        self._armed = 0

    def _new_waiter(self) -> Any:
        return None if getcurrent() is self._hub else Waiter(self._hub)

    def _suspend(self, waiter: Any) -> None:
        self._look_soon()
        waiter.get()

    def _look_soon(self) -> None:
        if not self._is_due:
            self._hub.loop.run_callback(self._look)
            self._is_due = True

    def _look(self) -> None:
        self._is_due = False
        self._set_timer(_core.sleep_bound())  # in case a signal handler raises below
        ready = self.find_ready()
        if not ready:
            words, seconds = self.prepare_sleep()
            self._watch(words)
            self._set_timer(None if self.is_empty() else seconds)
            ready = self.find_ready()
        if ready:
            self._look_soon()
        for waiter in ready:
            waiter.switch(None)

    def _set_timer(self, seconds: float | None) -> None:
        if self._timer:
            self._timer.close()
            self._timer = None
        if seconds is not None:
            self._timer = self._hub.loop.timer(seconds)
            self._timer.start(self._look_soon, update=True)

    def _watch(self, words: list[Word]) -> None:
        if self._watcher is None or self._pid != os.getpid():
            if self._reader:
                self._reader.close()
            self._watcher, self._pid, self._armed = _core.Watcher(), os.getpid(), 0
            # The timer is what keeps the hub running, and only while something waits.
            self._reader = self._hub.loop.io(self._watcher.fileno(), _READABLE, ref=False)
            self._reader.start(self._on_ring)
        for place, word in enumerate(words):
            self._watcher.arm(place, word)
        for place in range(len(words), self._armed):
            self._watcher.arm(place)
        self._armed = len(words)

    def _on_ring(self) -> None:
        if self._watcher and self._pid == os.getpid():
            self._watcher.take_fired()
        self._look_soon()


def find_scheduler() -> Waits:
    hub = get_hub()
    scheduler: Waits | None = getattr(hub, "_shm_ring_scheduler", None)
    if scheduler is None:
        scheduler = hub._shm_ring_scheduler = _HubScheduler(hub)
    return scheduler
