"""How tensors travel. Unshared CPU tensors go by value, and arrive as they would after pickling.

torch's own reducers would move the sender's tensor into shared memory. Nothing here calls
`numpy()` or `from_numpy`, after which a tensor can never be resized, or one of torch's copies,
which can hang in a forked child.
"""

# mypy: allow-untyped-calls
import functools
import inspect
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._records.convert import Array
from .references import Descriptor, Reference, claimed_once

_BYTE = np.dtype(np.uint8)
_NUMPY_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_ALWAYS_CHEAP = 4096  # bytes of a storage that may be sent for the sake of fewer


class Buffer(bytearray):
    """Stands in a pickle for an array that is sent beside it, and arrives writable."""

    array: Array


@functools.cache
def _numpy_dtypes() -> dict[Any, np.dtype[Any]]:
    import torch

    return {getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()}


@functools.cache
def _allocator(dtype: np.dtype[Any]) -> Callable[..., Any]:
    import torch

    return torch.empty(0, dtype=getattr(torch, dtype.name), device="cpu").new_empty


def to_array(tensor: Any, storages: set[int]) -> Array | None:
    """Return a view of the tensor, if `to_tensor` can make its equal from that alone.

    `storages` has the addresses of the item's earlier tensors, with which it must share nothing.
    """
    dtype = _numpy_dtypes().get(tensor.dtype)
    if dtype is None or not tensor.is_cpu or tensor.requires_grad or tensor.__dict__:
        return None
    try:
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            return None
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
        start = storage.data_ptr()
        if not start or start in storages or storage.is_shared():
            return None
        storages.add(start)
        return _core.array_at(storage, address, dtype, tensor.shape)
    except RuntimeError:  # its layout has no strides or no one storage
        return None


def to_tensor(array: Array) -> Any:
    dtype, shape = array.dtype, array.shape
    storage = getattr(array.base, "base", None)  # if it lies in a piece from `allocate`
    if storage is not None:
        return _allocator(dtype)(size=(0,)).set_(storage, 0, shape)
    tensor = _allocator(dtype)(size=shape)
    _core.array_at(tensor, tensor.data_ptr(), dtype, shape)[...] = array
    return tensor


def _bytes_of(storage: Any) -> Array:
    return _core.array_at(storage, storage.data_ptr(), _BYTE, (storage.nbytes(),))


def allocate(sizes: list[int]) -> list[Array]:
    """Return memory of torch's own, into which large tensors are then received."""
    if not hasattr(sys.modules.get("torch"), "UntypedStorage"):
        return []  # if importing it fails, that must be the item's error
    return [_bytes_of(sys.modules["torch"].UntypedStorage(size, device="cpu")) for size in sizes]


class _View:
    """Where a tensor lies in its storage, and its two buffers.

    `content` has the bytes of a new storage, or is empty if an earlier view brought them. `place`
    has the number of that view, and then this one's offset and strides.
    """

    def __init__(self, number: int, tensor: Any) -> None:
        self.number = number
        self.memory = _bytes_of(tensor.untyped_storage())
        self.itemsize = size = tensor.element_size()
        self.strides = tensor.stride()
        self.start = size * tensor.storage_offset() if tensor.numel() else 0
        # Each element once, although an expanded tensor repeats them.
        axes = zip(tensor.shape, self.strides, strict=True)
        shape = [length if stride else min(length, 1) for length, stride in axes]
        steps = [size * stride for stride in self.strides]
        self.elements: Array = np.ndarray(shape, f"V{size}", self.memory, self.start, steps)
        reach = sum((length - 1) * step for length, step in zip(shape, steps, strict=True))
        self.end = self.start + (reach + size if tensor.numel() else 0)
        self.content, self.place = Buffer(), Buffer()

    def send_compact(self) -> None:
        """Send only its own elements, with its axes in the same order."""
        order = sorted(range(len(self.strides)), key=self.strides.__getitem__, reverse=True)
        dense = self.elements.transpose(order).copy()
        strides = [
            dense.strides[order.index(axis)] // self.itemsize if stride else 0
            for axis, stride in enumerate(self.strides)
        ]
        self.content.array = dense
        self.place.array = np.array([self.number, 0, *strides], np.int64)


def _send_together(views: list[_View]) -> None:
    """Send the part of a storage that these views cover, and where each lies in it."""
    first = min(views, key=lambda view: view.number)
    start, end = min(view.start for view in views), max(view.end for view in views)
    start -= start % max(view.itemsize for view in views)
    for view in views:
        offset = (view.start - start) // view.itemsize
        view.content.array = view.memory[start : end if view is first else start]
        view.place.array = np.array([first.number, offset, *view.strides], np.int64)


def _is_cheap_together(views: list[_View]) -> bool:
    covered = max(view.end for view in views) - min(view.start for view in views)
    return covered <= max(2 * sum(view.elements.nbytes for view in views), _ALWAYS_CHEAP)


def _overlap(one: _View, other: _View) -> bool:
    try:
        return other.start < one.end and np.shares_memory(one.elements, other.elements, 10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _overlapping_groups(views: list[_View]) -> list[list[_View]]:
    groups = {view: [view] for view in views}
    ordered = sorted(views, key=lambda view: view.start)
    for index, one in enumerate(ordered):
        for other in itertools.islice(ordered, index + 1, None):
            if other.start >= one.end:
                break
            if groups[one] is not groups[other] and _overlap(one, other):
                merged = groups[one] + groups[other]
                groups.update(dict.fromkeys(merged, merged))
    return [group for view, group in groups.items() if view is group[0]]


class TensorReducer:
    """Reduces the tensors and storages of one item.

    Which of them share memory is known only at the end. So the pickle has empty buffers for each,
    and `fill_buffers` decides what is sent in them.
    """

    def __init__(self, references: list[Reference]) -> None:
        self._references = references
        self._views: dict[int, list[_View]] = {}  # by the address of their storage
        self._numbers = itertools.count()
        self._arrived: list[Any] = []  # the pickle has it once, and the receiver fills it

    def reduce(self, value: Any, standard: Callable[[Any], Any] | None) -> Any:
        """Return how to pickle a tensor or a storage. `standard` is torch's reducer, if any."""
        import torch

        if isinstance(value, torch.UntypedStorage):
            return self._reduce_storage(value)
        if standard is None:
            return NotImplemented  # a subclass, which comes to its storage in the end
        if value.is_cpu and (value.is_quantized or value.is_mkldnn):
            return value.__reduce_ex__(5)
        is_dense = value.is_cpu and value.layout == torch.strided and not value.is_nested
        is_refused = value.requires_grad and not value.is_leaf  # torch says why
        if is_refused:
            return standard(value)
        if not is_dense or self._goes_by_reference(value):
            return self._reduce_by_torch(value, standard)
        place = self._place(value.detach().resolve_conj().resolve_neg())
        is_parameter = isinstance(value, torch.nn.Parameter)
        arguments = *place, value.dtype, tuple(value.shape), is_parameter, value.requires_grad
        return _rebuild_tensor, arguments, value.__dict__ or None, None, None, _set_attributes

    def _goes_by_reference(self, tensor_or_storage: Any) -> bool:
        return bool(tensor_or_storage.is_shared())

    def _reduce_by_torch(self, tensor: Any, standard: Callable[[Any], Any]) -> Any:
        return _hold_cuda_memory(standard(tensor), self._references)

    def _reduce_storage(self, storage: Any) -> Any:
        import torch
        from torch.multiprocessing import reductions

        if storage.device.type != "cpu":
            return reductions.reduce_storage(storage)  # which says why it cannot go
        if not self._goes_by_reference(storage) or not storage.nbytes():
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            return _rebuild_storage, self._place(whole)
        if torch.multiprocessing.get_sharing_strategy() == "file_system":
            # torch counts each pickle as a user of the storage's file.
            reduced = reductions.reduce_storage(storage)
            self._references.append(_Count(storage._shared_decref))
            return claimed_once(*reduced)
        descriptor, size = storage._share_fd_cpu_()
        reductions.shared_cache[reductions.fd_id(descriptor)] = reductions.StorageWeakRef(storage)
        return reductions.rebuild_storage_fd, (type(storage), Descriptor(descriptor), size)

    def _place(self, tensor: Any) -> tuple[Any, ...]:
        view = _View(next(self._numbers), tensor)
        self._views.setdefault(tensor.untyped_storage()._cdata, []).append(view)
        return self._arrived, pickle.PickleBuffer(view.content), pickle.PickleBuffer(view.place)

    def fill_buffers(self) -> None:
        """A few rows of a large tensor must not send all of it, unless they overlap."""
        for views in self._views.values():
            for group in [views] if _is_cheap_together(views) else _overlapping_groups(views):
                if len(group) > 1 or _is_cheap_together(group):
                    _send_together(group)
                else:
                    group[0].send_compact()


class TensorCopier(TensorReducer):
    """Sends shared and CUDA tensors by value too, so that later writes do not reach the copy."""

    def _goes_by_reference(self, tensor_or_storage: Any) -> bool:
        return False

    def _reduce_by_torch(self, tensor: Any, standard: Callable[[Any], Any]) -> Any:
        return pickle.loads, (pickle.dumps(tensor, 5),)


class HostCopier(TensorCopier):
    """Sends only a tensor's values, and from the host, so that the receiver starts no CUDA."""

    def reduce(self, value: Any, standard: Callable[[Any], Any] | None) -> Any:
        if getattr(value, "requires_grad", False) and not (value.is_leaf and value.is_cpu):
            return _identity, (value.detach(),)
        if value.device.type not in ("cpu", "meta"):
            return _identity, (value.cpu(),)
        return super().reduce(value, standard)


def _identity(value: Any) -> Any:
    return value


def _rebuild_storage(arrived: list[Any], content: Array, place: Array) -> Any:
    import torch

    number = int(place.view(np.int64)[0])
    if number < len(arrived):
        storage = arrived[number]
    elif (storage := content.base) is None:  # or it came from `allocate`
        storage = torch.UntypedStorage(len(content), device="cpu")
        _bytes_of(storage)[:] = content
    arrived.append(storage)
    return storage


def _rebuild_tensor(
    arrived: list[Any],
    content: Array,
    place: Array,
    dtype: Any,
    shape: tuple[int, ...],
    is_parameter: bool,
    requires_grad: bool,
) -> Any:
    import torch

    _, offset, *strides = place.view(np.int64).tolist()
    storage = _rebuild_storage(arrived, content, place)
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


class _Count(Reference):
    """One of torch's counts of receivers. It keeps the memory until the count is lowered."""

    def __init__(self, lower: Callable[[], object]) -> None:
        self._lowerings = [lower]

    def withdraw(self) -> None:
        if self._lowerings:
            self._lowerings.pop()()


def _hold_cuda_memory(reduced: tuple[Any, ...], references: list[Reference]) -> tuple[Any, ...]:
    """Note the counts that torch's reduction of a CUDA tensor has raised, if it is one.

    That of a sparse or nested tensor has such a function and its arguments for each part.
    """
    from torch.multiprocessing.reductions import rebuild_cuda_tensor

    count = len(references)
    for function, arguments in (reduced, *itertools.pairwise(reduced[1])):
        if function is rebuild_cuda_tensor:
            named = inspect.signature(function).bind(*arguments).arguments
            if named["storage_handle"] is not None and named["storage_size_bytes"]:
                release = named["storage_cls"]._release_ipc_counter
                counter = named["ref_counter_handle"], named["ref_counter_offset"]
                device = named["storage_device"]
                references.append(_Count(functools.partial(release, *counter, device=device)))
    return claimed_once(*reduced) if len(references) > count else reduced
