"""The Python half of how objects travel. csrc/python/parcel.h is the other, and calls these names.

Objects are pickled with multiprocessing's reducers, but arrays and unshared tensors go by value.
"""

import pickle
import sys
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import tensors as _tensors
from .convert import Array
from .interrupts import is_from_handler
from .references import Descriptor, Reference, Sent, fetched, keep_fetched, withdraw
from .tensors import to_array, to_tensor

__all__ = [
    "dumps",
    "fetched",
    "interrupted",
    "loads",
    "tensor_type",
    "to_array",
    "to_tensor",
    "withdraw",
]

tensor_type: type | None = None  # set by the first tensor, so that the next can skip pickle

_REDUCERS = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


class _Pickler(pickle.Pickler):
    references: list[Reference]
    largest_tensor: float  # in bytes; a larger one goes by descriptor

    def reducer_override(self, value: Any) -> Any:
        global tensor_type
        kind = type(value)
        if kind is np.ndarray and not value.dtype.hasobject and value.itemsize:
            return _reduce_array(value)
        if kind is Sent:
            self.references.append(reference := Descriptor(value))
            return reference.__reduce__()
        if issubclass(kind, Reference):
            self.references.append(value)
        elif kind is not type and (torch := sys.modules.get("torch")):
            if issubclass(kind, getattr(torch, "Tensor", ())):
                tensor_type = torch.Tensor
                if reduced := _tensors.reduce_tensor(value, self.largest_tensor):
                    return reduced
            elif kind is getattr(torch, "UntypedStorage", None):
                return _tensors.reduce_storage(value, self.largest_tensor, self.references)
        reducer = _REDUCERS.get(kind)
        return reducer(value) if reducer else NotImplemented


class _StandIn(bytearray):
    """For an array's memory, which pickle would make read-only on arrival if it is so here."""

    array: Array


def _reduce_array(array: Array) -> tuple[Any, ...]:
    dtype, stand_in = array.dtype, _StandIn()
    order: Any = "F" if array.flags.fnc else "C"
    stand_in.array = array.ravel(order)
    name = dtype.char if dtype.isbuiltin == 1 else dtype
    return np.ndarray, (array.shape, name, pickle.PickleBuffer(stand_in), 0, None, order)


def _dump(value: Any, references: list[Reference], largest_tensor: float) -> list[Any]:
    chunks: list[bytes] = []
    buffers: list[Array] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if isinstance(owner := memoryview(buffer).obj, _StandIn):
            buffers.append(owner.array)
        return not isinstance(owner, _StandIn)

    pickler = _Pickler(SimpleNamespace(write=chunks.append), 5, buffer_callback=is_in_band)
    pickler.references, pickler.largest_tensor = references, largest_tensor
    pickler.dump(value)
    return [b"".join(chunks), *buffers]


def dumps(value: Any, room: int, references: list[Reference]) -> bytes | list[Any]:
    """Return a pickle, or a list of it and its buffers, and note what is held for the receiver.

    If that takes more than `room` bytes, the large tensors go by descriptor, and then all of them.
    """
    for largest_tensor in (room, room // 64, 0):
        head, *buffers = pieces = _dump(value, references, largest_tensor)
        size = len(head) + (17 + sum(8 + array.nbytes for array in buffers) if buffers else 0)
        if size <= room or not (tensor_type and largest_tensor):
            break
        withdraw(references)
    return pieces if buffers else head


def loads(pieces: bytes | list[Any]) -> Any:
    if isinstance(pieces, bytes):
        return pickle.loads(pieces)
    return pickle.loads(pieces[0], buffers=pieces[1:])


def interrupted(error: BaseException) -> bool:
    """Say whether a signal handler raised this inside `loads`, which must then be run again."""
    if verdict := is_from_handler(error):
        keep_fetched()
    return verdict
