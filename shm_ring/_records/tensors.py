"""CPU tensors by value. torch's own reducers would move the sender's tensor into shared memory."""

from typing import Any

from .convert import Array, is_tensor
from .references import Reference


def to_array(tensor: Any) -> Array | None:
    """Return a view of the tensor, if `to_tensor` can make its equal from that alone."""
    try:
        if tensor.is_contiguous() and not (tensor.is_shared() or tensor.__dict__):
            return tensor.numpy()  # type: ignore[no-any-return]
    except (TypeError, RuntimeError):  # NumPy has no such dtype, layout or gradient
        pass
    return None


def to_tensor(array: Array) -> Any:
    import torch

    return torch.from_numpy(array)


def reduce_tensor(tensor: Any, largest: float) -> Any:
    """Return how to pickle a tensor, or None to leave that to torch.

    A view sends only its own elements. What is left to torch comes to `reduce_storage` in the end.
    """
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return None
    if tensor.is_quantized or tensor.is_mkldnn:
        return tensor.__reduce_ex__(5)
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_shared():
        return None
    if not tensor.is_leaf and tensor.requires_grad:
        return None  # torch says why it cannot go
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
    content = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    data = _shared_copy(content) if len(content) > largest else content.numpy()
    layout = tensor.dtype, tuple(dense.shape), [order.index(axis) for axis in range(tensor.ndim)]
    arguments = data, *layout, type(tensor) is not torch.Tensor, tensor.requires_grad
    return _rebuild_tensor, arguments, tensor.__dict__ or None, None, None, _set_attributes


def _rebuild_tensor(
    data: Any, dtype: Any, shape: Any, order: list[int], is_parameter: bool, requires_grad: bool
) -> Any:
    import torch

    flat = _as_bytes(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype, device="cpu")
    tensor = flat.view(shape).permute(order).detach()
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


class _Counted(Reference):
    """Under the strategy "file_system", torch counts each pickle as a user of its file."""

    def __init__(self, storage: Any) -> None:
        self._storages = [storage]

    def withdraw(self) -> None:
        if self._storages:
            self._storages.pop()._shared_decref()


def reduce_storage(storage: Any, largest: float, references: list[Reference]) -> Any:
    import torch
    from torch.multiprocessing.reductions import reduce_storage as by_descriptor

    if storage.device.type != "cpu" or storage.is_shared() or not storage.nbytes():
        reduced = by_descriptor(storage)  # type: ignore[no-untyped-call]
        if torch.multiprocessing.get_sharing_strategy() == "file_system":  # type: ignore[no-untyped-call]
            references.append(_Counted(storage))
        return reduced
    content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return _rebuild_storage, (_shared_copy(content) if len(content) > largest else content.numpy(),)


def _rebuild_storage(data: Any) -> Any:
    return _as_bytes(data).untyped_storage()


def _shared_copy(content: Any) -> Any:
    copy = content.new_empty(content.shape).share_memory_()
    copy.numpy()[:] = content.numpy()  # torch's own copy can hang in a forked child
    return copy


def _as_bytes(data: Any) -> Any:
    """What came by descriptor is copied out again, so that it is the receiver's own."""
    return to_tensor(data.numpy().copy() if is_tensor(data) else data)
