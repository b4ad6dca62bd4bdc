"""The codec for data. csrc/python/objects/parcel.h is its other half, and calls these names.

Objects are pickled with multiprocessing's reducers, but arrays and unshared tensors go by value.
"""

# ruff: noqa: F401 (C looks up the names that are not used here)
import copyreg
import pickle
import socket
import sys
from copyreg import dispatch_table
from multiprocessing import connection, reduction
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .._records.convert import Array
from .instances import find_class, note_class, plain_classes, set_state
from .interrupts import is_from_handler
from .references import Descriptor, Reference, Token, claimed_once, kept, received, withdraw
from .tensors import Buffer, HostCopier, TensorCopier, TensorReducer, allocate, to_array, to_tensor

tensor_type: type | None = None  # set by the first tensor, so that the next can skip pickle

_REDUCERS = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_NEW_OBJECT = copyreg.__newobj__  # type: ignore[attr-defined]


class Pickler(pickle.Pickler):
    references: list[Reference]
    tensors: TensorReducer | None = None
    reducer_of_tensors = TensorReducer

    def reducer_override(self, value: Any) -> Any:
        global tensor_type
        kind = type(value)
        if kind is type:
            return NotImplemented
        if kind is np.ndarray and not value.dtype.hasobject and value.itemsize:
            return _reduce_array(value)
        if kind in _WITH_DESCRIPTORS:
            return self._reduce_with_descriptor(value)
        if issubclass(kind, Reference):
            return self._reduce_reference(value)
        if (torch := sys.modules.get("torch")) and (
            issubclass(kind, getattr(torch, "Tensor", ()))
            or kind is getattr(torch, "UntypedStorage", None)
        ):
            tensor_type = torch.Tensor
            self.tensors = self.tensors or self.reducer_of_tensors(self.references)
            return self.tensors.reduce(value, _REDUCERS.get(kind))
        if reducer := _REDUCERS.get(kind):
            return reducer(value)
        if kind is not Wrapped:
            note_class(kind)
        return NotImplemented

    def _reduce_reference(self, reference: Reference) -> Any:
        self.references.append(reference)
        reduced: Any = reference.__reduce__()
        return claimed_once(*reduced)

    def _reduce_with_descriptor(self, value: Any) -> Any:
        """multiprocessing's reducers would leak their duplicate if a signal handler raised."""
        if isinstance(value, Token):
            return self._reduce_reference(Descriptor(value))
        descriptor = Descriptor(value.fileno())
        if isinstance(value, socket.socket):
            rebuild = reduction._rebuild_socket  # type: ignore[attr-defined]
            return rebuild, (descriptor, value.family, value.type, value.proto)
        rebuild = connection.rebuild_connection  # type: ignore[attr-defined]
        return rebuild, (descriptor, value.readable, value.writable)


class _PicklerForMany(Pickler):
    """A reference can be claimed only once, so this one makes none."""

    reducer_of_tensors = TensorCopier

    def _reduce_reference(self, reference: Reference) -> Any:
        raise TypeError(
            "a Latest holds only what can be copied for every reader, and this value has a "
            "connection, a socket, a queue or another descriptor in it"
        )


class _PicklerForCalls(Pickler):
    """A request is read again after a restart or a takeover, and a late reply is never read."""

    reducer_of_tensors = HostCopier


_WITH_DESCRIPTORS = {Token, socket.socket, connection.Connection}


class Wrapped(NamedTuple):
    """An item that names its own pickler. Only its `value` travels."""

    pickler: type[Pickler]
    value: Any


def _reduce_array(array: Array) -> tuple[Any, ...]:
    order: Any = "F" if array.flags.fnc else "C"
    buffer = Buffer()
    buffer.array = array.ravel(order)
    name = array.dtype.char if array.dtype.isbuiltin == 1 else array.dtype
    return np.ndarray, (array.shape, name, pickle.PickleBuffer(buffer), 0, None, order)


def dumps(value: Any, references: list[Reference]) -> bytes | list[Any]:
    """Return a pickle, or a list of it and its buffers, and note what is held for the receiver."""
    chunks: list[bytes] = []
    buffers: list[Buffer] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if isinstance(owner := memoryview(buffer).obj, Buffer):
            buffers.append(owner)
        return not isinstance(owner, Buffer)

    kind, value = value if type(value) is Wrapped else (Pickler, value)
    pickler = kind(SimpleNamespace(write=chunks.append), 5, buffer_callback=is_in_band)
    pickler.references = references
    pickler.dump(value)
    if pickler.tensors:
        pickler.tensors.fill_buffers()
    head = b"".join(chunks)
    return [head, *(buffer.array for buffer in buffers)] if buffers else head


def for_many(value: Any) -> Wrapped:
    """Wrap a value that any number of receivers may unpickle."""
    return Wrapped(_PicklerForMany, value)


def for_call(value: Any) -> Wrapped:
    """Wrap a server's request or reply."""
    return Wrapped(_PicklerForCalls, value)


def loads(pieces: bytes | list[Any]) -> Any:
    if isinstance(pieces, bytes):
        return pickle.loads(pieces)
    return pickle.loads(pieces[0], buffers=pieces[1:])
