"""Following a model whose weights are in shared memory, without ever writing to them.

The batcher maps each shared storage privately. Such a mapping shows every write that others make,
until the batcher itself writes to a page, which then becomes its own. So on the CPU the model runs
on that mapping, and following costs nothing. On a GPU it runs on a copy. A few words of each tensor
are compared before each batch, and the tensors that differ are copied again.
"""

# mypy: allow-untyped-calls
import contextlib
import ctypes
import mmap
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._records.convert import Array
from ._torch_private import storage_id, writes_to
from ._torch_shared import SharedTensor

_SAMPLED_WORDS, _LEAST_SAMPLES = 2048, 8  # in all, and for each tensor
_SWEEP_INTERVAL = 0.8  # of the copies that find the writes which no sample shows
_SETTLING_TIME = 0.01  # after which a write that was seen half-way is taken to be over
_PIECE = 16 << 20


class _Followed:
    """One tensor of the model, and a view of what the shared memory holds for it."""

    def __init__(self, own: torch.Tensor, shared: torch.Tensor, is_parameter: bool) -> None:
        self.own, self.shared, self._is_parameter = own, shared, is_parameter
        self.version = writes_to(own)

    @property
    def is_the_models(self) -> bool:
        """Whether it is a buffer that the model writes to, which then keeps what was written."""
        return not self._is_parameter and writes_to(self.own) != self.version


class Follower:
    """`add` each tensor, and `start`. Then, before each batch, `if is_behind(): catch_up()`."""

    def __init__(self) -> None:
        self._tensors: list[_Followed] = []
        self._mappings: dict[tuple[Any, bool], torch.UntypedStorage] = {}
        self._is_held = False

    def add(self, source: SharedTensor, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
        """Return the tensor for the model to use."""
        own = source.view_of(self._mapping(source, is_own=True))
        if is_parameter:
            own = torch.nn.Parameter(own, requires_grad)
        if own.numel():
            shared = source.view_of(self._mapping(source, is_own=False))
            self._tensors.append(_Followed(own, shared, is_parameter))
        return own

    def _mapping(self, source: SharedTensor, is_own: bool) -> torch.UntypedStorage:
        if (source.file, is_own) not in self._mappings:
            self._mappings[source.file, is_own] = source.map(shared=False)
        return self._mappings[source.file, is_own]

    def start(self, device: torch.device, loads: SharedTensor | None) -> None:
        """Move the tensors to the device. `loads` counts writes that must be seen at once.

        After more have been added, it is called again.
        """
        was_started = hasattr(self, "_samples")
        self._is_copy = device.type != "cpu"
        watched = [each.shared for each in self._tensors]
        if loads:
            watched.append(loads.view_of(loads.map(shared=False)))
        self._samples = Samples(watched)
        self._seen = self._samples.read()
        for each in self._tensors if self._is_copy else ():
            each.own.data = each.own.data.to(device)
        self._unsettled: set[int] = set()
        self._settled_at = self._resting_until = 0.0
        self._sweep_at = 0.0 if was_started else time.monotonic() + _SWEEP_INTERVAL

    def is_behind(self) -> bool:
        now = time.monotonic()
        if now >= self._sweep_at or (self._unsettled and now >= self._settled_at):
            return True
        if (samples := self._samples.read()) == self._seen:
            return False
        if now >= self._resting_until:
            return True
        return self._shows_a_load(self._samples.differing(self._seen, samples))

    def catch_up(self) -> bool:
        """Take on the shared values, and say whether any was seen to change."""
        began, before = time.monotonic(), self._seen
        self._seen = self._samples.read()
        changed = self._samples.differing(before, self._seen)
        was_loaded = self._shows_a_load(changed)
        is_sweep = was_loaded or began >= self._sweep_at
        for index, each in enumerate(self._tensors):
            has_changed = was_loaded or index in changed or index in self._unsettled
            if has_changed or (is_sweep and not each.is_the_models):
                self._refresh(each, is_sweep)
        self._unsettled = changed
        ended = time.monotonic()
        self._settled_at = ended + _SETTLING_TIME
        if is_sweep:
            self._sweep_at = ended + max(_SWEEP_INTERVAL, 3 * (ended - began))
        if self._is_copy and self._samples.read() != self._seen:  # they change faster than this
            self._resting_until = ended + min(3 * (ended - began), _SWEEP_INTERVAL)
        return bool(changed)

    def _shows_a_load(self, changed: set[int]) -> bool:
        """The count of loads is sampled too, after the last of the model's tensors."""
        return len(self._tensors) in changed

    def _refresh(self, each: _Followed, is_sweep: bool) -> None:
        if self._is_copy:
            each.own.data.copy_(each.shared)
        elif is_sweep or Samples([each.own]).read() != Samples([each.shared]).read():
            self._drop_own_pages(each)
        each.version = writes_to(each.own)

    def _drop_own_pages(self, each: _Followed) -> None:
        storage = each.own.untyped_storage()
        if self._is_mapped(storage):
            address, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
            ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)

    def _is_mapped(self, storage: torch.UntypedStorage) -> bool:
        """It is not, on a GPU or if the model has rebound its tensor."""
        return any(storage.data_ptr() == mapping.data_ptr() for mapping in self._mappings.values())

    @contextlib.contextmanager
    def held_still(self, budget: float) -> Iterator[None]:
        """Keep others' writes from the model for a while, in the smallest tensors that fit."""
        if self._is_held:
            yield
            return
        following = [each for each in self._tensors if not each.is_the_models]
        for each in sorted(following, key=lambda each: each.own.untyped_storage().nbytes()):
            budget -= each.own.untyped_storage().nbytes()
            if budget >= 0 and not self._is_copy:
                _make_pages_own(each.own.untyped_storage())
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            for each in following:
                self._drop_own_pages(each)
                each.version = writes_to(each.own)

    def stop(self) -> None:
        """Give the model memory of its own, with the values that it has now."""
        copies: dict[int, Any] = {}
        for each in self._tensors:
            own, storage = each.own, each.own.untyped_storage()
            if self._is_mapped(storage):
                if storage_id(own) not in copies:
                    copies[storage_id(own)] = storage.clone()
                layout = own.storage_offset(), own.shape, own.stride()
                own.data = own.new_empty(0).set_(copies[storage_id(own)], *layout)
        self._tensors.clear()
        self._mappings.clear()


class FollowedModel(NamedTuple):
    """What a `SharedModel` is when it reaches a batcher."""

    follower: Follower
    model: Any
    loads: SharedTensor | None


def _make_pages_own(storage: torch.UntypedStorage) -> None:
    memory = _memory_at(storage.data_ptr(), storage.nbytes(), np.uint8)
    for start in range(0, len(memory), _PIECE):
        piece = memory[start : start + _PIECE]
        piece[:] = piece.copy()


def _memory_at(address: int, count: int, dtype: Any) -> Array:
    typestr = np.dtype(dtype).str
    interface = {"version": 3, "data": (address, False), "shape": (count,), "typestr": typestr}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class Samples:
    """Words that are spread over some tensors, and can all be read in one call of NumPy's."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._storages = [tensor.untyped_storage() for tensor in tensors]  # keeps them mapped
        count = max(_SAMPLED_WORDS // max(len(tensors), 1), _LEAST_SAMPLES)
        words = [_words_of(tensor, count) for tensor in tensors] or [np.zeros(0, np.int64)]
        self._tensor_of = np.repeat(np.arange(len(words)), list(map(len, words)))
        every = np.concatenate(words)
        # One array spans all the tensors and the gaps between them. Only the samples are read.
        first, last = (int(every.min()), int(every.max())) if every.size else (1, 1)
        self._span = _memory_at(8 * first, last - first + 1, np.uint64)
        self._offsets = every - first

    def read(self) -> bytes:
        words: Array = self._span.take(self._offsets)
        return words.tobytes()

    def differing(self, one: bytes, other: bytes) -> set[int]:
        """Return the indices of the tensors in which two readings differ."""
        is_different = np.frombuffer(one, np.uint64) != np.frombuffer(other, np.uint64)
        return set(self._tensor_of[is_different].tolist())


def _words_of(tensor: torch.Tensor, count: int) -> Array:
    """Return the numbers of up to `count` 8-byte words of memory, with its first and its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    extent = tensor.element_size() * (1 + sum((size - 1) * step for size, step in steps))
    first, last = tensor.data_ptr() // 8, (tensor.data_ptr() + extent - 1) // 8
    return first + np.linspace(0, last - first, min(count, last - first + 1)).astype(np.int64)
