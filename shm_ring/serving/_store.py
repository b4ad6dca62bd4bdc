"""The weight store: where an update lies on its way from a sender to the batchers.

The end of the channel's segment holds the manifest, two `places` and each batcher's `outcome`.
The updates lie in a memfd of the owner's, which the size of /dev/shm does not limit. A sender that
cannot open it, as from another PID namespace, puts them behind the segment instead:

    each weight | each weight again, if the server restarts | the pickled `Update`s

A sender holds the update lock, and writes only while every batcher has dealt with every post.
With the batchers at version v, it writes the place (v + 1) % 2, and posts with one atomic
addition. Killed before that it has changed nothing, and after that its update goes through whole.
Where the server restarts, it never writes over a weight that version v names, so a successor always
finds that version whole.
"""

import contextlib
import errno
import json
import mmap
import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._errors import SegmentError
from .._process.linux import descriptor_path
from .._records.convert import Array
from .._transport.segment import Segment
from ._config import Weight

_MEMFD, _SEGMENT = 0, 1
_PLACE = np.dtype([(name, "u8") for name in ("file", "offset", "size", "version", "is_trial")])
# A batcher's newest post and how that went; and, for its successor, how far it has come.
_OUTCOME = np.dtype(
    [(name, "u8") for name in ("post", "attempts", "misfit", "loaded", "handled", "version")]
    + [("error", f"S{_core.ERROR_BYTES}")]
)


class Manifest(NamedTuple):
    backend: str
    weights: list[Weight]
    has_loader: bool
    copies: int  # of each weight
    memfd: str  # its path under /proc
    inode: int


class Update(NamedTuple):
    """One version: the keys that it sent, and the newest value of every key so far."""

    sent: list[str]
    strict: bool
    values: dict[str, tuple[int, int] | bytes]  # a file and a copy, or a pickle
    metadata: dict[str, Any] | None


def _aligned(size: int, step: int = 64) -> int:
    return -(-size // step) * step


def head_bytes(manifest: Manifest, batchers: int) -> int:
    tables = 2 * _PLACE.itemsize + batchers * _OUTCOME.itemsize
    return _aligned(8 + len(json.dumps(manifest))) + tables


def write_head(segment: Segment, manifest: Manifest) -> None:
    text = json.dumps(manifest).encode()
    head = segment.core.weight_store(0, segment.info.store_bytes, True)
    head[: 8 + len(text)] = np.frombuffer(len(text).to_bytes(8, "little") + text, np.uint8)


class _File:
    """The memfd or the segment's file, with the store from `start` on."""

    def __init__(self, path: str, start: int, weight_bytes: int) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.fd = self._file.fileno()
        self.start, self._weight_bytes = start, weight_bytes
        self.updates_at = start + weight_bytes
        self._memory: Array | None = None

    def weights(self) -> Array:
        if self._memory is None:
            if os.fstat(self.fd).st_size < self.updates_at:
                # Unlike ftruncate, this cannot cut off a large object that has just been sent.
                os.posix_fallocate(self.fd, self.updates_at - 1, 1)
            mapping = mmap.mmap(self.fd, self._weight_bytes, offset=self.start)
            self._memory = np.frombuffer(mapping, np.uint8)
        return self._memory

    def allocate(self, offset: int, size: int) -> None:
        """Or else a write to a full /dev/shm would be SIGBUS."""
        if size and self.start:
            os.posix_fallocate(self.fd, self.start + offset, size)


class WeightStore:
    """One process's view of the weight store."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._end, core = segment, segment.info.total_bytes, segment.core
        length = int.from_bytes(core.weight_store(0, 8, False), "little")
        try:
            manifest = Manifest(*json.loads(core.weight_store(8, length, False).tobytes()))
            weights = [Weight(k, d, tuple(s), n, t) for k, d, s, n, t in manifest.weights]
            ends = np.cumsum([0, *(_aligned(weight.nbytes) for weight in weights)]).tolist()
            self.weights = {weight.key: weight for weight in weights}
        except (ValueError, TypeError, RecursionError) as error:
            raise SegmentError(
                errno.EBADMSG, f"segment {segment.name!r} is damaged: its manifest is malformed"
            ) from error
        self.manifest = manifest
        self._offsets = dict(zip(self.weights, ends, strict=False))
        self._copy_bytes = ends[-1] + 64
        at, places = _aligned(8 + length), 2 * _PLACE.itemsize
        outcomes = segment.info.readers * _OUTCOME.itemsize
        self.places: Any = core.weight_store(at, places, False).view(_PLACE)
        self.outcomes: Any = core.weight_store(at + places, outcomes, False).view(_OUTCOME)
        self._files: dict[int, _File] = {}

    def _file(self, which: int) -> _File:
        if which not in self._files:
            size = self.manifest.copies * self._copy_bytes
            if which == _SEGMENT:
                path = descriptor_path(self._segment.core.fileno())  # its name may be taken over
                file = _File(path, _aligned(self._end, mmap.PAGESIZE), size)
            elif os.stat(self.manifest.memfd).st_ino == self.manifest.inode:
                file = _File(self.manifest.memfd, 0, size)
            else:
                raise FileNotFoundError(self.manifest.memfd)
            self._files[which] = file
        return self._files[which]

    def use_memfd(self, descriptor: int) -> None:
        """For a batcher, which has inherited it."""
        self.manifest = self.manifest._replace(memfd=f"/proc/self/fd/{descriptor}")

    def memory(self, key: str, file: int, copy: int) -> Array:
        start = copy * self._copy_bytes + self._offsets[key]
        return self._file(file).weights()[start : start + self.weights[key].nbytes]

    def read(self, version: int) -> Update:
        file, offset, size, *_ = self.places[version % 2].item()
        if not size:
            return Update([], False, {}, None)
        source = self._file(file)
        return Update(*pickle.loads(os.pread(source.fd, size, source.updates_at + offset)))

    def write(
        self,
        version: int,
        update: Update,
        arrays: dict[str, Any],
        copy_in: Callable[[Array, Weight, Any], None],
    ) -> None:
        """Lay out a version, from the pickles in `update` and from `arrays`."""
        file = _SEGMENT
        with contextlib.suppress(OSError):
            self._file(_MEMFD)
            file = _MEMFD
        try:
            self._write(version, update, arrays, copy_in, file)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise SegmentError(
                errno.ENOSPC,
                "no room in /dev/shm for weights that are sent from outside the server's PID "
                "namespace (in Docker, raise --shm-size)",
            ) from None

    def _write(
        self,
        version: int,
        update: Update,
        arrays: dict[str, Any],
        copy_in: Callable[[Array, Weight, Any], None],
        file: int,
    ) -> None:
        target, values = self._file(file), dict(update.values)
        previous = self.read(version - 1) if self.manifest.copies > 1 else None
        for key, array in arrays.items():
            copy = int(previous is not None and previous.values.get(key) == (file, 0))
            weight = self.weights[key]
            target.allocate(copy * self._copy_bytes + self._offsets[key], weight.nbytes)
            copy_in(self.memory(key, file, copy), weight, array)
            values[key] = file, copy
        update = update._replace(values=values)
        data = pickle.dumps(tuple(self._on_top_of(previous, update) if previous else update))
        _, other_at, other_size, *_ = self.places[(version - 1) % 2].item()
        offset = 0 if len(data) <= other_at else other_at + other_size
        written = 0
        while written < len(data):
            written += os.pwrite(target.fd, data[written:], target.updates_at + offset + written)
        self.places[version % 2] = file, offset, len(data), version, False

    def _on_top_of(self, previous: Update, update: Update) -> Update:
        """A weight that is tied to one of the update's has changed with it."""

        def memory_of(key: str) -> str:
            return self.weights.get(key, Weight(key)).tied_to or key

        changed = set(map(memory_of, update.sent))
        kept = {k: value for k, value in previous.values.items() if memory_of(k) not in changed}
        metadata = update.metadata if update.metadata is not None or not kept else previous.metadata
        return update._replace(values=kept | update.values, metadata=metadata)
