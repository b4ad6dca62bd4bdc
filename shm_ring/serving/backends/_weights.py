"""How weights reach the batchers: through the weight store at the end of the channel's segment.

    length of the manifest | manifest (JSON) | a byte of flags per key | tensors

A sender takes the update lock, waits until every batcher has read the last update, fills the store,
and posts a new version with one atomic addition. Killed before that, it has changed nothing; killed
after, its update goes through whole. Memory is allocated for a key when it is first sent.
"""

import contextlib
import errno
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from ... import _core
from ..._errors import SegmentError, SpecError
from ..._transport.segment import DIRECTORY, Segment
from .._config import Weight
from ._copies import LARGE_BYTES, StreamingCopies, copy_in
from ._tensors import is_dense

_T = TypeVar("_T")
_LENGTH_BYTES = 8
_ALIGNMENT = 64
_SENT, _BACKED = 1, 2  # in a key's byte: it is in this update; it has memory
_EXTRA_STATE = "_extra_state"  # how the key of a module's `get_extra_state()` ends


def list_weights(model: Any) -> list[Weight]:
    state = model.state_dict() if isinstance(model, torch.nn.Module) else {}
    return [
        Weight(key, str(value.dtype), tuple(value.shape), value.numel() * value.element_size())
        for key, value in state.items()
        if is_dense(value)
    ]


def _offsets(manifest_bytes: int, weights: list[Weight]) -> list[int]:
    """Return where each tensor starts, and then the weight store's size."""
    offsets, end = [], _LENGTH_BYTES + manifest_bytes + len(weights)
    for weight in weights:
        offsets.append(-(-end // _ALIGNMENT) * _ALIGNMENT)
        end = offsets[-1] + weight.nbytes
    return [*offsets, end]


def store_bytes(weights: list[Weight]) -> int:
    return _offsets(len(json.dumps(weights)), weights)[-1]


def write_manifest(segment: Segment, weights: list[Weight]) -> None:
    text = json.dumps(weights).encode()
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text + bytes(len(weights))
    segment.core.weight_store(0, len(head), True)[:] = np.frombuffer(head, np.uint8)


class WeightStore:
    """One process's view of the weight store."""

    def __init__(self, segment: Segment) -> None:
        self._core = core = segment.core
        length = int.from_bytes(core.weight_store(0, _LENGTH_BYTES, False), "little")
        try:
            entries = json.loads(core.weight_store(_LENGTH_BYTES, length, False).tobytes())
            self.weights = [Weight(key, dtype, tuple(shape), n) for key, dtype, shape, n in entries]
            self._offsets = _offsets(length, self.weights)
            self._index = {weight.key: i for i, weight in enumerate(self.weights)}
        except (ValueError, TypeError, RecursionError) as error:
            raise SegmentError(
                errno.EBADMSG, f"segment {segment.name!r} is damaged: its manifest is malformed"
            ) from error
        self._flags = core.weight_store(_LENGTH_BYTES + length, len(self.weights), False)
        self._tensors: dict[int, torch.Tensor] = {}

    def _tensor(self, i: int) -> torch.Tensor:
        if i not in self._tensors:
            weight = self.weights[i]
            dtype = getattr(torch, weight.dtype.removeprefix("torch."))
            memory = self._core.weight_store(self._offsets[i], weight.nbytes, True)
            flat = (
                torch.from_numpy(memory).view(dtype)
                if weight.nbytes
                else torch.empty(0, dtype=dtype)
            )
            self._tensors[i] = flat.view(weight.shape)
        return self._tensors[i]

    def posted(self) -> int:
        return self._core.status().posted

    def store(self, state: Mapping[str, Any]) -> None:
        sent = [i for i, weight in enumerate(self.weights) if weight.key in state]
        _check_room(sum(self.weights[i].nbytes for i in sent if not self._flags[i] & _BACKED))
        self._flags &= _BACKED
        for i in sent:
            copy_in(self._tensor(i), state[self.weights[i].key])
            self._flags[i] = _SENT | _BACKED

    def load(self, model: torch.nn.Module) -> None:
        """Copy in place, which keeps graphs valid and an LSTM's weights flat."""
        state = {}
        for i in np.flatnonzero(self._flags & _SENT).tolist():
            key, tensor = self.weights[i].key, self._tensor(i)
            # A module keeps its extra state instead of copying it, and the store will change.
            state[key] = tensor.clone() if key.endswith(_EXTRA_STATE) else tensor
        large = any(tensor.nbytes >= LARGE_BYTES for tensor in state.values())
        with StreamingCopies() if large else contextlib.nullcontext():
            model.load_state_dict(state, strict=False)

    def send(self, weights: Any, strict: bool) -> int:
        state = self._check(weights, strict)
        with self._turn():
            self._await_version(self.posted())
            self.store(state)
            version = self._core.post()
        self._await_version(version)
        return version

    def _check(self, weights: Any, strict: bool) -> dict[str, torch.Tensor]:
        if isinstance(weights, torch.nn.Module):
            weights = weights.state_dict()
        if not isinstance(weights, Mapping):
            raise TypeError(
                f"weights must be a module or a state dict, got {type(weights).__name__}"
            )
        if not self.weights:
            raise SpecError("the served model has no weights to update: it needs to be a module")
        state = {}
        for key, value in weights.items():
            if isinstance(value, np.ndarray):
                with contextlib.suppress(TypeError):  # torch has no such dtype
                    value = torch.from_numpy(value.astype(value.dtype.newbyteorder("="), "C"))
            if key in self._index:
                state[key] = _check_weight(self.weights[self._index[key]], value)
            elif is_dense(value) or not _stays_behind(key, value):
                raise SpecError(
                    f"weight {key!r} is not in the model, which has {_some(self._index)}"
                )
        if strict and (missing := [key for key in self._index if key not in state]):
            raise SpecError(f"weights {_some(missing)} are missing; strict=False updates only some")
        return state

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the update lock. Queueing for it keeps a busy sender from starving the others."""
        held: list[object] = []
        try:
            held.append(self._poll(lambda: self._core.try_lock(_core.LOCK_UPDATE_QUEUE)))
            held[0] = self._poll(lambda: self._core.try_lock(_core.LOCK_UPDATE))
            yield
        finally:
            held.clear()

    def _await_version(self, version: int) -> None:
        self._poll(lambda: self._core.status().version >= version)

    def _poll(self, attempt: Callable[[], _T]) -> _T:
        began = time.monotonic()
        while not (result := attempt()):
            self._core.check_batchers()
            time.sleep(min((time.monotonic() - began) / 32, 0.02) + 20e-6)
        return result


def _check_room(needed: int) -> None:
    """Refuse first, because the part that fitted would keep /dev/shm full for new clients."""
    if needed and (room := shutil.disk_usage(DIRECTORY)).total and needed > room.free:
        raise SegmentError(
            errno.ENOSPC,
            f"no room in /dev/shm for the weights: {needed} bytes needed, {room.free} bytes free "
            "(in Docker, raise --shm-size)",
        )


def _stays_behind(key: Any, value: Any) -> bool:
    """Whether this is what a module's own state dict can hold beside dense tensors."""
    return isinstance(value, torch.Tensor) or str(key).endswith(_EXTRA_STATE)


def _check_weight(weight: Weight, value: Any) -> torch.Tensor:
    if is_dense(value) and not value.is_meta:
        if value.numel() and not value.data_ptr():
            raise SpecError(
                f"weight {weight.key!r} has no memory of its own, as when it is sharded: "
                "send the full tensor"
            )
        if (str(value.dtype), tuple(value.shape)) == (weight.dtype, weight.shape):
            tensor: torch.Tensor = value
            return tensor
        got = f"{value.dtype} {tuple(value.shape)}"
    else:
        got = "a sparse or meta tensor" if isinstance(value, torch.Tensor) else type(value).__name__
    raise SpecError(f"weight {weight.key!r}: expected {weight.dtype} {weight.shape}, got {got}")


def _some(keys: Any) -> str:
    return ", ".join(map(repr, list(keys)[:4])) + (" and more" if len(keys) > 4 else "")
