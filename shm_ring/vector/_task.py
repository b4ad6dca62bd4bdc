"""One command to some of the workers, and in time their replies."""

import itertools
import pickle
from typing import Any

from ._failures import Failure

# A code; by worker, the environments that it concerns; and by worker, the command's body.
Command = tuple[int, dict[int, list[int]], dict[int, bytes]]


_serials = itertools.count(1)


class Task:
    # By environment. They are replaced and never changed, so empty ones cost nothing.
    values: dict[int, Any] = {}  # noqa: RUF012
    pickled: dict[int, list[Any]] = {}  # noqa: RUF012
    failures: dict[int, Failure] = {}  # noqa: RUF012

    def __init__(self, command: Command) -> None:
        self.serial = next(_serials)
        self.code, self.shares, self.unsent = command
        self.bodies = self.unsent.copy()  # of the workers that have not answered
        self.arrivals: dict[int, int] = {}  # of the others: each one's place among all replies

    def read(self, worker: int, reply: bytes) -> None:
        try:
            values, pickled, failures = pickle.loads(reply)
        except Exception as error:
            if not _raises_again(reply):
                raise  # a signal handler's, which is the caller's to see
            error.add_note("A result from this environment's worker could not be unpickled.")
            values, pickled, failures = {}, {}, Failure.of(error)
        if type(failures) is Failure:
            failures = dict.fromkeys(self.shares[worker], failures)
        self.values = self.values | values
        self.pickled = self.pickled | pickled
        self.failures = self.failures | failures

    def raise_first(self) -> None:
        if self.failures:
            index = min(self.failures)
            raise self.failures[index].revive(index)


def _raises_again(reply: bytes) -> bool:
    try:
        pickle.loads(reply)
    except Exception:
        return True
    return False
