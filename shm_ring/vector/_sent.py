"""The steps that `send` began, and which of them `recv` takes."""

from typing import Any, NamedTuple

from gymnasium.error import NoAsyncCallError

from .. import _checks
from .._errors import Timeout
from ._engine import deadline_after
from ._pool import Pool
from ._task import Task

Sent = dict[int, Task]  # by environment


class _NothingSent(NoAsyncCallError, ValueError):
    """`recv()` came before `send`: a wait with no call, which asks for more than was sent."""


class Choice(NamedTuple):
    ids: list[int]
    pickled: dict[int, list[Any]]
    reports: dict[int, Any]
    remaining: Sent


def how_many(sent: Sent, count: int | None) -> int:
    count = len(sent) if count is None else _checks.count("count", count, 2**63)
    if not sent:
        raise _NothingSent("recv: nothing was sent", "send")
    if count > len(sent):
        raise ValueError(f"recv: asked for {count} environments, but {len(sent)} were sent")
    return count


def choose(pool: Pool, sent: Sent, count: int, timeout: float | None) -> Choice:
    """Wait for the first `count`. Only an environment whose exception this raises leaves `sent`."""
    deadline = deadline_after(timeout)
    while len(ready := _ready(pool, sent)) < count:
        if not pool.engine.advance(deadline):
            raise Timeout(f"recv timed out: {pool.engine.lateness(set(sent.values()))}")
    choice = Choice(sorted([index for _, index in sorted(ready)[:count]]), {}, {}, sent.copy())
    for index in choice.ids:
        task = choice.remaining.pop(index)
        if index in task.failures:
            error = task.failures[index].revive(index)
            del sent[index]
            raise error
        if index in task.values:
            choice.reports[index] = task.values[index]
        if index in task.pickled:
            choice.pickled[index] = task.pickled[index]
    return choice


def _ready(pool: Pool, sent: Sent) -> list[tuple[int, int]]:
    return [
        (arrival, index)
        for index, task in sent.items()
        if (arrival := task.arrivals.get(pool.worker_of[index]))
    ]
