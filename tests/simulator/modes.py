"""The two torch modes: one says where tensors are, and one puts their operations on streams."""

import contextlib
import functools

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

from . import machine as _machine
from .machine import device_of, memory_of, merge, place, storage_of
from .streams import current_stream

aten, Tensor = torch.ops.aten, torch.Tensor

# These may take tensors from several devices, and those wait for theirs.
_MIXED = {"copy_", "__getitem__", "__setitem__", "__set__", "set_", "type_as", "backward", "grad"}
_MIXED |= {"_has_compatible_shallow_copy_type", "expand_as", "view_as", "is_set_to", "__deepcopy__"}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
_CUBLAS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.linear, aten.matmul}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]


def _index(device):
    """Return None for the CPU."""
    is_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
    return _machine.current.index(device) if is_cuda else None


@contextlib.contextmanager
def _making(device):
    thread = _machine.current.thread
    before, thread.making = thread.making, device
    try:
        yield
    finally:
        thread.making = before


def _move(tensor, device, dtype=None, non_blocking=False, copy=False, **layout):
    if device == device_of(tensor):
        with _making(device):
            return tensor.to(dtype=dtype or tensor.dtype, copy=copy, **layout)
    with _making(device):
        moved = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device="cpu")
    if device is None and non_blocking:
        place(storage_of(moved), None)
    return moved.copy_(tensor, non_blocking=non_blocking)


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        return _move(tensor, device_of(args[0]), args[0].dtype, copy=copy)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    index = device_of(tensor) if device is None else _index(device)
    return _move(tensor, index, dtype, non_blocking, copy)


def _numpy(tensor, force=False):
    if device_of(tensor) is not None and not force:
        raise TypeError("can't convert cuda device type tensor to numpy")
    return _move(tensor.detach() if force else tensor, None).numpy(force=force)


def _device(tensor):
    index = device_of(tensor)
    return tensor.device if index is None else torch.device("cuda", index)


def _cuda(tensor, device=None, **more):
    return _move(tensor, _index("cuda" if device is None else device), **more)


def _pin(tensor):
    pinned = tensor.clone()
    place(storage_of(pinned), None)
    return pinned


def _deep_copy(tensor, memo):
    if device_of(tensor) is None:
        return tensor.__deepcopy__(memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


_METHODS = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: device_of(tensor) is not None,
    Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and device_of(tensor) is None,
    Tensor.is_pinned: lambda tensor: bool(memory_of(tensor)) and device_of(tensor) is None,
    Tensor.pin_memory: _pin,
    Tensor.to: _to,
    Tensor.cpu: lambda tensor: _move(tensor, None),
    Tensor.cuda: _cuda,
    Tensor.numpy: _numpy,
    Tensor.__array__: lambda tensor, *args, **more: _numpy(tensor).__array__(*args, **more),
    Tensor.tolist: lambda tensor: _move(tensor.detach(), None).tolist(),
    Tensor.record_stream: lambda tensor, stream: None,
    Tensor.__deepcopy__: _deep_copy,
}


class Devices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if not _machine.current or func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if func in _METHODS:
            return _METHODS[func](*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args, **kwargs)
        asked = kwargs.get("device")
        if asked is None and func in _device_constructors():
            modes = _get_current_function_mode_stack()
            asked = next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)
        if asked is not None and (device := _index(asked)) is not None:
            kwargs["device"] = "cpu"
            if func in _FROM_DATA:
                return _move(func(*args, **kwargs), device)
        elif asked is None:
            device = _common_device(name, tensors_in([args, kwargs]))
        is_pinned = kwargs.pop("pin_memory", False)
        with _making(device):
            result = func(*args, **kwargs)
        if is_pinned:
            place(storage_of(result), None)
        return result


def _common_device(name, tensors):
    devices = {device_of(tensor) for tensor in tensors if tensor.dim() or memory_of(tensor)}
    if len(devices) > 1 and name not in _MIXED and not name.startswith("_foreach"):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    return next((device for device in map(device_of, tensors) if device is not None), None)


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would cost each process the import of it

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, machine = kwargs or {}, _machine.current
        with torch._C.DisableTorchFunction():
            if not machine or func.is_view or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            inputs = tensors_in([args, kwargs])
            device = next((d for d in map(device_of, inputs) if d is not None), None)
            if func is aten.copy_.default and device is not None:
                return _copy(machine, *args, **kwargs)
            device = machine.thread.making if device is None else device
            if device is None:
                return func(*args, **kwargs)
            return _run(machine, device, func, args, kwargs, inputs)


def _frozen(value):
    """Return the arguments with their shapes as they are now, which a later view_ cannot change."""
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    if isinstance(value, dict):
        return {key: _frozen(item) for key, item in value.items()}
    return value.detach() if isinstance(value, Tensor) else value


def _compute(machine, device, func, args, kwargs):
    try:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if machine.generators_are_stuck and not machine.thread.capture:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
        with machine.lock:
            own, host = machine.generators[device], torch.get_rng_state()
            torch.set_rng_state(own.get_state())
            try:
                return func(*args, **kwargs)
            finally:
                own.set_state(torch.get_rng_state())
                torch.set_rng_state(host)
    except IndexError:
        machine.is_ruined = True  # as an index out of range does to a GPU
        machine.call("an assert")


def _run(machine, device, func, args, kwargs, inputs):
    stream, capture = current_stream(device), machine.thread.capture
    waits = func.overloadpacket in _WAITING
    if waits:
        machine.refuse_in_capture("a wait")
    if func.overloadpacket in _CUBLAS:
        workspace = machine.allocator.workspace(stream, capture and capture.pool)
        if capture:
            capture.workspaces.add(workspace)
    named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    written = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    reads = [memory for memory in map(memory_of, inputs) if memory]
    changed = tensors_in([named.get(name) for name in written])
    result = _compute(machine, device, func, args, kwargs)
    known = [storage_of(tensor) for tensor in inputs]
    for storage in map(storage_of, tensors_in(result)):
        if storage is not None and not any(storage is other for other in known):
            place(storage, device)
    if "empty" in func.__name__:
        return result
    writes = [memory for memory in map(memory_of, changed + tensors_in(result)) if memory]
    if capture:
        arguments, outputs = _frozen([args, kwargs]), _frozen(tensors_in(result))

        def step(on):
            machine.enqueue(on, func, reads, writes)
            values = tensors_in(_compute(machine, device, func, *arguments))
            for output, value in zip(outputs, values, strict=True):
                if not output.is_set_to(value):
                    output.copy_(value)

        capture.steps.append(step)
        return result
    machine.call(str(func))
    machine.enqueue(stream, func, reads, writes)
    if waits:
        machine.wait_for(stream.clock)
    return result


def _copy(machine, destination, source, non_blocking=False):
    to, start = device_of(destination), device_of(source)
    host = destination if to is None else source if start is None else None
    is_pinned = host is not None and memory_of(host) is not None
    waits = host is not None and not (non_blocking and (is_pinned or host is source))
    if host is not None and not (non_blocking and is_pinned):
        machine.refuse_in_capture("a copy that waits")
    step = functools.partial(_transfer, machine, destination.detach(), source.detach(), is_pinned)
    if capture := machine.thread.capture:
        capture.steps.append(step)
        if host is None:
            destination.copy_(source)
        return destination
    machine.call("copy")
    stream = current_stream(to if start is None else start)
    # Between two devices, torch makes each one's current stream wait for the other's.
    peer = current_stream(to) if host is None else stream
    merge(stream.clock, peer.clock)
    step(stream)
    merge(peer.clock, stream.clock)
    if waits:
        machine.wait_for(stream.clock)
    return destination


def _transfer(machine, destination, source, is_pinned, stream):
    reads, writes = ([memory] if (memory := memory_of(t)) else [] for t in (source, destination))
    stamp = machine.enqueue(stream, "a copy", reads, writes)
    if not is_pinned:
        destination.copy_(source)
        return
    value = source.clone()
    if device_of(destination) is None:
        is_float = destination.is_floating_point() or destination.is_complex()
        destination.fill_(float("nan") if is_float else 111)
        kind, arrive = "downloads", functools.partial(destination.copy_, value)
    else:
        destination.copy_(value)

        def arrive():
            if source.numpy().tobytes() != value.numpy().tobytes():
                machine.report("the host changed pinned memory before its upload was known done")

        kind = "uploads"
    with machine.lock:
        machine.pending[kind].append((stamp, arrive))
