"""The steps that `send` began, and which of them `recv` takes."""

import itertools
from collections.abc import Iterator

from gymnasium.error import NoAsyncCallError

from .. import _checks
from .._errors import Timeout
from ._engine import Engine, deadline_after
from ._failures import revive
from ._task import Results, Task


class _NothingSent(NoAsyncCallError, ValueError):
    """`recv()` came before `send`: a wait with no call, which asks for more than was sent."""


class Sent:
    def __init__(self) -> None:
        self.tasks: dict[int, Task] = {}  # by environment
        self.ready: dict[int, None] = {}  # those that have answered, in the order in which they did

    def how_many(self, count: int | None) -> int:
        sent = len(self.tasks)
        count = sent if count is None else _checks.count("count", count, 2**63)
        if not sent:
            raise _NothingSent("recv: nothing was sent", "send")
        if count > sent:
            raise ValueError(f"recv: asked for {count} environments, but {sent} were sent")
        return count

    def first(self, engine: Engine, count: int, timeout: float | None) -> tuple[list[int], Results]:
        """Wait for `count` of them. Only one whose exception this raises is removed."""
        deadline = deadline_after(timeout)
        while len(self.ready) < count:
            if not engine.advance(deadline):
                raise Timeout(f"recv timed out: {engine.lateness(set(self.tasks.values()))}")
        ids, results = sorted(itertools.islice(self.ready, count)), Results()
        for index in ids:
            task = self.tasks[index]
            if index in task.failures:
                error = revive(task.failures[index], index)
                del self.tasks[index], self.ready[index]
                raise error
            if index in task.values:
                results.values[index] = task.values[index]
            if index in task.pickled:
                results.pickled[index] = task.pickled[index]
            if index in task.rewards:
                results.rewards[index] = task.rewards[index]
        return ids, results

    def removal(self, ids: list[int]) -> Iterator[object]:
        """Return an iterator that removes these environments as it is read.

        `a_list += removal` reads it with no call, so no signal handler can run during or after it.
        """
        return itertools.chain(map(self.tasks.pop, ids), map(self.ready.pop, ids))
