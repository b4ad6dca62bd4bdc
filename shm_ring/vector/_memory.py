"""The file that an owner shares with its workers. The size of /dev/shm does not limit it.

It holds, in this order:

    a line for each worker     which environment it is running, for error messages and for closing
    the rows                   one array for each field of the results, with a row per environment
"""

import contextlib
import math
import mmap
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .._process import linux

Array = np.ndarray[Any, np.dtype[Any]]
Field = tuple[tuple[int, ...], np.dtype[Any]]

IDLE, CLOSING = -1, -2
_LINE = 128


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class SharedFile:
    def __init__(self, envs: int) -> None:
        # A Connection is a descriptor that every start method can pass on.
        self._file = Connection(linux.memory_file("vector"))
        self._rows_at = _round_up(envs * _LINE, mmap.PAGESIZE)
        self._lines: mmap.mmap | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lines": None}

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        """Arrays that are mapped stay valid."""
        self._file.close()
        self._lines = None

    def _map(self, offset: int, size: int) -> mmap.mmap:
        linux.allocate(self.fileno(), offset, size)
        return mmap.mmap(self.fileno(), size, offset=offset)

    def running(self, first: int) -> memoryview:
        """Return one integer: IDLE, CLOSING, or the environment that a worker is in.

        A worker is known here by its first environment.
        """
        if self._lines is None:  # a mapping holds a descriptor, so all workers' lines share one
            self._lines = self._map(0, self._rows_at)
        return memoryview(self._lines)[first * _LINE :][:8].cast("q")

    def rows(self, count: int, fields: Sequence[Field]) -> list[Array]:
        offsets = [0]
        for shape, dtype in fields:
            offsets.append(
                offsets[-1] + _round_up(count * math.prod(shape) * dtype.itemsize, _LINE)
            )
        memory = self._map(self._rows_at, offsets[-1])
        return [
            np.ndarray((count, *shape), dtype, memory, offset)
            for (shape, dtype), offset in zip(fields, offsets, strict=False)
        ]

    @contextlib.contextmanager
    def permit(self, permits: int) -> Iterator[None]:
        """Hold one of so many locks. Unlike a semaphore's, a dead worker's comes back."""
        file = self.fileno()
        linux.lock(file, permits, wait=True)  # only the first in line polls
        try:
            while not any(linux.lock(file, byte, wait=False) for byte in range(permits)):
                time.sleep(1e-4)
            linux.unlock(file, permits)
            yield
        finally:
            linux.unlock(file, 0, permits + 1)
