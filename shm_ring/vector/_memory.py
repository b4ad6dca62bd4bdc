"""The file that an owner shares with its workers, for all that is too large for their rings.

It is a memfd, so the size of /dev/shm does not limit it and it goes with its last holder. It is
sparse, and holds in this order:

    a line for each worker     which environment it is running, for error messages
    the rows                   one array for each field of the results, with a row per environment
    two regions per worker     large commands and large replies, each freed once it was read
"""

import contextlib
import fcntl
import math
import mmap
import os
import struct
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from .._process import linux

Array = np.ndarray[Any, np.dtype[Any]]
Field = tuple[tuple[int, ...], np.dtype[Any]]

RING_BYTES = 64 << 10
IDLE = -1
_INLINE_BYTES = RING_BYTES // 4
_LINE = 128
_REGION = 1 << 48

# A message is this header, and then its body or the body's offset in the file.
_HEADER = struct.Struct("qiiq")  # the task's serial, the worker, a code, and the bytes in the file
_OFFSET = struct.Struct("q")
HEADER_BYTES = _HEADER.size
read_header = _HEADER.unpack_from


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class SharedFile:
    def __init__(self, workers: int) -> None:
        # A Connection is a descriptor that every start method can pass on.
        self._file = Connection(linux.memory_file("vector"))
        self._rows_at = _round_up(workers * _LINE, mmap.PAGESIZE)
        self.running(0)

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        """Arrays that are mapped stay valid."""
        self._file.close()

    def _map(self, offset: int, size: int) -> mmap.mmap:
        os.posix_fallocate(self.fileno(), offset, size)
        return mmap.mmap(self.fileno(), size, offset=offset)

    def running(self, worker: int) -> memoryview:
        """Return one integer: the environment that the worker is in, or IDLE."""
        return memoryview(self._map(0, self._rows_at))[worker * _LINE :][:8].cast("q")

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
        fcntl.lockf(self.fileno(), fcntl.LOCK_EX, 1, permits)  # only the first in line polls
        while not any(map(self._try_lock, range(permits))):
            time.sleep(1e-4)
        fcntl.lockf(self.fileno(), fcntl.LOCK_UN, 1, permits)
        try:
            yield
        finally:
            fcntl.lockf(self.fileno(), fcntl.LOCK_UN, permits, 0)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def read(self, message: bytes, size: int) -> bytes:
        """Return the body of a message whose header says that it has `size` bytes in the file."""
        with self._map_body(message, size) as body:
            return body.read()

    def free(self, message: bytes, size: int) -> None:
        with self._map_body(message, size) as body, contextlib.suppress(OSError):
            body.madvise(mmap.MADV_REMOVE)

    def _map_body(self, message: bytes, size: int) -> mmap.mmap:
        (offset,) = _OFFSET.unpack_from(message, HEADER_BYTES)
        return mmap.mmap(self.fileno(), size, offset=offset)


class Sender:
    """Makes messages that fit a ring, by leaving a large body in the file."""

    def __init__(self, file: SharedFile, worker: int, replies: bool) -> None:
        self._file, self._worker = file, worker
        self._start = (1 + 2 * worker + replies) * _REGION
        self._used = 0

    def pack(self, serial: int, code: int, body: bytes) -> bytes:
        if len(body) <= _INLINE_BYTES:
            return _HEADER.pack(serial, self._worker, code, 0) + body
        offset = self._start + self._used
        self._used = (self._used + _round_up(len(body), mmap.PAGESIZE)) % (_REGION // 2)
        written = 0
        while written < len(body):
            written += os.pwrite(self._file.fileno(), memoryview(body)[written:], offset + written)
        return _HEADER.pack(serial, self._worker, code, len(body)) + _OFFSET.pack(offset)
