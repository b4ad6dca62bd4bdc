"""One small file for each shared model, which all of its processes map.

It holds the model's counters, a few words by which its processes signal each other, and after
those the batcher's notes, one line of JSON each.

It also tells whether any process still holds the model. The owner takes a shared `flock`, which
belongs to the open file and not to a process. A fork or a passed descriptor refers to that same
open file, so the lock lasts exactly until the last of them has closed it or died.
"""

import fcntl
import json
import mmap
import os
import weakref
from typing import Any

import numpy as np

from .._process import linux

# The indices of its 8-byte words. Those that different processes write lie in different lines.
LOADS = 0  # changes with each write to the weights that a batcher on a GPU must see at once
RUN_IN_ACTORS = 1  # the batcher has measured that to be faster
TRACES = 8  # about how many calls stand-ins have traced
REQUESTS, BATCHES, ERRORS, BUSY_NS = range(16, 20)
SIZES = 32  # and on: the batches of 0, 1, 2, ... requests
MOST_REQUESTS = 256  # in a batch
_CALLS, _CALL_COUNTERS, _LINE = 512, 64, 8  # each process counts its calls in one of these
_BYTES = 8 * (_CALLS + _CALL_COUNTERS * _LINE)


def create() -> "Status":
    descriptor = linux.memory_file("shared model")
    os.ftruncate(descriptor, _BYTES)
    return Status(descriptor).held()


def reopen(path: str) -> "Status":
    """Open it anew, as one who does not hold the model."""
    return Status(os.open(path, os.O_RDWR))


def call_counter() -> int:
    """Return the word in which this process counts its calls."""
    return _CALLS + os.getpid() % _CALL_COUNTERS * _LINE


class Status:
    """Takes over the descriptor, and closes it when it is dropped."""

    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        os.set_inheritable(descriptor, False)
        self.descriptor = descriptor
        self.words = memoryview(mmap.mmap(descriptor, _BYTES)).cast("q")

    @property
    def path(self) -> str:
        return linux.descriptor_path(self.descriptor, os.getpid())

    def held(self) -> "Status":
        fcntl.flock(self.descriptor, fcntl.LOCK_SH)
        return self

    def is_held(self) -> bool:
        """For one who does not hold the model: say whether any process does."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def calls(self) -> int:
        """Return about how many calls stand-ins have had, served or not."""
        return int(np.asarray(self.words[_CALLS:]).sum())

    def figures(self) -> Any:
        """Return those entries of `stats` that are this model's own, and not its batcher's."""
        words, notes = self.words, self.notes()
        requests, batches = words[REQUESTS], max(words[BATCHES], 1)
        sizes = words[SIZES : SIZES + MOST_REQUESTS + 1]
        return {
            "requests": requests,
            "rows": requests,
            "batches": words[BATCHES],
            "mean_batch": requests / batches,
            "batch_sizes": {size: count for size, count in enumerate(sizes) if count},
            "forward_time": words[BUSY_NS] / 1e9 / batches,
            "errors": words[ERRORS],
            "batching": {call: "any" for call, reason in notes if not reason},
            "unserved": {call: reason for call, reason in notes if reason},
        }

    def notes(self) -> list[Any]:
        size = os.fstat(self.descriptor).st_size
        *lines, _unfinished = os.pread(self.descriptor, size - _BYTES, _BYTES).split(b"\n")
        return [json.loads(line) for line in lines]

    def add_note(self, note: list[str]) -> None:
        """Only the batcher does."""
        line = json.dumps(note).encode() + b"\n"
        os.pwrite(self.descriptor, line, os.fstat(self.descriptor).st_size)
