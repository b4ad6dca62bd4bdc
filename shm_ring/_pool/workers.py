"""A pool's processes, as their owner holds them."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable
from typing import Any

from .._objects.errors import Failure
from .._process.signals import uninterrupted
from .._process.start import StartMethod
from .._process.worker import Worker, wait_until
from . import messages
from .errors import WorkerDied, add_note
from .worker import Setup, work

# A place is left empty after this many starts in a row that failed. A kill from outside says less
# about the next start than a crash or an initializer's error does.
_MOST_FAILED_STARTS = 3
_MOST_KILLED_STARTS = 30


class _Place:
    """One worker after another has it, and its index."""

    def __init__(self) -> None:
        self.worker: Worker | None = None
        self.is_ready = False
        self.leaving_since: float | None = None
        self.failed_starts = 0
        self.killed_starts = 0

    def is_given_up(self) -> bool:
        return (
            self.failed_starts >= _MOST_FAILED_STARTS or self.killed_starts >= _MOST_KILLED_STARTS
        )


class Workers:
    """One thread uses this at a time, but any may call `processes` and `send_kills`."""

    def __init__(self, context: Any, count: int, setup: Setup) -> None:
        self._how = StartMethod(context, name=None, daemon=not setup.is_executor)
        self._setup, self._is_forked = setup, context.get_start_method() == "fork"
        self._places = [_Place() for _ in range(count)]
        self._start_fate = ""  # of the last start that failed
        self._start_error: BaseException | None = None
        self.are_given_up = False

    def _present(self) -> list[Worker]:
        return [worker for place in self._places if (worker := place.worker)]

    def processes(self) -> list[Any]:
        return [worker.process for worker in self._present()]

    def start(self) -> None:
        for index in range(len(self._places)):
            if self._is_forked:  # or a Ctrl-C could come before the worker has its place
                uninterrupted(functools.partial(self._start, index))
            else:  # this can wait for the child, so Ctrl-C must get through
                self._start(index)

    def _start(self, index: int) -> None:
        place = self._places[index]
        place.is_ready, place.leaving_since = False, None
        place.worker = Worker(self._how, work, index, self._setup)

    def fill_places(self) -> None:
        for index, place in enumerate(self._places):
            if place.worker is None and not place.is_given_up():
                try:
                    self._start(index)
                except Exception as error:
                    place.killed_starts += 1  # as a lack of memory or of processes may pass
                    self._start_fate, self._start_error = f"could not be started: {error}", error
        self.are_given_up = all(place.is_given_up() for place in self._places)

    def hear(self, index: int, news: str | Failure) -> None:
        place = self._places[index]
        if isinstance(news, Failure):
            self._start_error = news.rebuild()
            add_note(self._start_error, f"In its worker:\n{news.trace}")
            self._start_fate = f"raised {type(self._start_error).__name__} in its initializer"
            place.leaving_since = time.monotonic()
            # The standard executor gives up at once, and the standard Pool never does.
            place.failed_starts += _MOST_FAILED_STARTS if self._setup.is_executor else 1
        elif news == messages.READY:
            place.is_ready, place.failed_starts, place.killed_starts = True, 0, 0
        elif place.worker:
            place.leaving_since = time.monotonic()
            place.worker.send(None)

    def is_one_about_to_end(self) -> bool:
        recently = time.monotonic() - 0.1
        return any(place.worker and (place.leaving_since or 0) > recently for place in self._places)

    def ended(self) -> list[int]:
        places = enumerate(self._places)
        return [index for index, place in places if place.worker and place.worker.has_ended()]

    def kill(self, index: int) -> None:
        if worker := self._places[index].worker:
            worker.kill()

    def remove(self, index: int) -> str | None:
        """Clear up after one that has ended. Say how it ended, unless it was meant to."""
        place = self._places[index]
        worker, fate = place.worker, None
        assert worker
        if place.leaving_since is None:
            fate = worker.fate()
            if not place.is_ready:
                self._start_fate, self._start_error = f"{fate} as it started", None
                if worker.process.exitcode in (-signal.SIGKILL, -signal.SIGTERM):
                    place.killed_starts += 1
                else:
                    place.failed_starts += 1
        worker.stop(grace=0)
        worker.hang_up()
        place.worker = None
        return fate

    def why_given_up(self) -> WorkerDied:
        error = WorkerDied(f"no worker of this pool can start: the last one {self._start_fate}")
        error.__cause__ = self._start_error
        return error

    def dismiss(self, is_called_off: Callable[[], bool], patience: float) -> None:
        """Ask them to end, once no task is left, and wait for that."""
        workers = self._present()
        for worker in workers:
            self._setup.tasks.put(None)
            worker.send(None)  # for one that is leaving anyway
        wait_until(lambda: is_called_off() or all(each.has_ended() for each in workers), patience)

    def send_kills(self) -> None:
        for process in self.processes():
            with contextlib.suppress(ValueError):  # the program has closed it
                process.kill()

    def end(self) -> None:
        """Kill those that are left, with what they started."""
        self.send_kills()
        with contextlib.ExitStack() as stack:
            for worker in self._present():
                stack.callback(worker.hang_up)
                stack.callback(worker.stop, grace=0)
