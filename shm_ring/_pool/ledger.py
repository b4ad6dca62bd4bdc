"""The tasks that a pool has sent and that have not ended, and which worker has each."""

import time
from typing import Any, TypeAlias

from .. import _core
from .._objects.references import Reference, withdraw
from .messages import Message

_OWNER = 2**16 - 1  # the holder of a task that was cancelled
MOST_WORKERS = _core.MAX_LANES - 1  # each puts answers, and so does the owner

# A task's first step is to be unpickled, which in a new worker may import large packages.
_LOADING_TIME = 20


class Job:
    """What the user holds for one or more tasks. The engine's thread calls these methods."""

    _ticket: int | None = None  # of its last task that was sent; 0 if that has failed unsent
    _is_cancelled = False
    _may_be_split = False  # whether the rest of a chunk may go to other workers

    def _finish(self, index: int, succeeded: bool, value: Any) -> None:
        """Take the result or the error of one task."""
        raise NotImplementedError

    def _expect_more(self, count: int) -> None:
        """One chunk will end early, and its other items come in this many more tasks."""
        raise NotImplementedError

    def _abandon(self) -> None:
        """The pool was terminated, so no more is to come. This may be called twice."""
        raise NotImplementedError


Task: TypeAlias = tuple[Job, int, Message]  # with its index in the job


class Ledger:
    def __init__(self, claims: _core.Claims) -> None:
        self._claims = claims
        self.tasks: dict[int, Task] = {}  # by ticket, the oldest first
        self.references: dict[int, list[Reference]] = {}  # what the owner holds for some of them
        self._old_holders: dict[int, int | None] = {}  # of those whose claims' words were reused
        self._progress: dict[int, tuple[int, float]] = {}  # the items begun, and since when

    def keep_claim(self, ticket: int) -> None:
        """Copy out the claim of a task that still runs, before a later one takes its word."""
        self._old_holders = {t: h for t, h in self._old_holders.items() if t in self.tasks}
        self._old_holders[ticket] = self._claims.holder(ticket)

    def holder(self, ticket: int) -> int | None:
        holder = self._claims.holder(ticket)
        return self._old_holders.get(ticket) if holder is None else holder

    def held_by(self, worker: int) -> list[int]:
        return [ticket for ticket in list(self.tasks) if self.holder(ticket) == worker]

    def cancel(self, ticket: int) -> bool:
        """Make sure that no worker starts a task, unless it is too late."""
        return self._claims.claim(ticket, _OWNER) and self.drop(ticket) is not None

    def drop(self, ticket: int) -> Task | None:
        """Remove a task that no worker will answer."""
        withdraw(self.references.pop(ticket, []))
        return self.tasks.pop(ticket, None)

    def overdue(self, seconds: float, by_item: bool) -> list[int]:
        """Return the tasks that have been seen running for this long, or on one item of a chunk."""
        now, before, self._progress = time.monotonic(), self._progress, {}
        overdue = []
        for ticket in list(self.tasks):
            worker = self.holder(ticket)
            if worker is None or worker == _OWNER:
                continue
            begun = self._claims.count_begun(worker, ticket)
            if begun is None or (begun and not by_item):
                begun = 1
            was_begun, since = before.get(ticket, (begun, now))
            if begun != was_begun:
                since = now
            self._progress[ticket] = begun, since
            if now - since >= (seconds if begun else max(seconds, _LOADING_TIME)):
                overdue.append(ticket)
        return overdue

    def split(self, ticket: int, parts: int) -> list[Task]:
        """Stop a running chunk at its current item, and return the rest in up to so many tasks."""
        task, worker = self.tasks.get(ticket), self.holder(ticket)
        if task is None or worker is None or not task[0]._may_be_split:
            return []
        job, index, (kind, form, function, items) = task
        begun = self._claims.stop(worker, ticket)
        if not 0 < begun < len(items):
            return []
        self.tasks[ticket] = job, index, (kind, form, function, items[:begun])
        size = -((begun - len(items)) // parts)  # rounded up
        rest: list[Task] = [
            (job, index + start, (kind, form, function, items[start : start + size]))
            for start in range(begun, len(items), size)
        ]
        job._expect_more(len(rest))
        return rest
