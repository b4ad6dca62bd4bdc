"""One command to some of the workers, and in time their replies."""

import itertools
import pickle
from typing import Any

from .._objects.errors import Failure
from ._failures import revive

# A code; by worker, the environments that it concerns; and by worker, the command's body.
Command = tuple[int, dict[int, list[int]], dict[int, bytes]]


_serials = itertools.count(1)


class Results:
    """What environments gave beside their rows. Each dict is by environment."""

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.pickled: dict[int, list[Any]] = {}  # the leaves that have no fixed shape
        self.rewards: dict[int, Any] = {}  # those that are arrays


class Task(Results):
    ready: dict[int, None] | None = None  # if there is one, environments join it as they answer

    def __init__(self, command: Command) -> None:
        self.serial = next(_serials)
        self.code, self.shares, self.bodies = command  # a worker's body goes when it has answered
        self.values, self.pickled, self.rewards = {}, {}, {}
        self.failures: dict[int, Failure] = {}

    def read(self, worker: int, reply: bytes) -> None:
        try:
            values, pickled, rewards, failures = pickle.loads(reply)
        except Exception as error:
            if not _raises_again(reply):
                raise  # a signal handler's, which is the caller's to see
            error.add_note("A result from this environment's worker could not be unpickled.")
            values, pickled, rewards, failures = {}, {}, {}, Failure.of(error)
        if type(failures) is Failure:
            failures = dict.fromkeys(self.shares[worker], failures)
        self.values |= values
        self.pickled |= pickled
        self.rewards |= rewards
        self.failures |= failures

    def raise_first(self) -> None:
        if self.failures:
            index = min(self.failures)
            raise revive(self.failures[index], index)


def _raises_again(reply: bytes) -> bool:
    try:
        pickle.loads(reply)
    except Exception:
        return True
    return False
