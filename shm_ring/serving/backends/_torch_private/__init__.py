"""The private parts of torch that serving and sharing use. Any release of torch may change them.

This file has those of operators, storages and modules, and `forms` those of models that were
compiled, exported, scripted or parametrized.
"""

# mypy: allow-untyped-calls
import contextlib
import mmap
import sys
import types
from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

# Where the functions are that a mode can be given.
FUNCTION_NAMESPACES = (
    *(f"torch._C.{name}" for name in ("_nn", "_linalg", "_special", "_fft")),
    *("torch.functional", "torch", "torch.nn.functional"),
)
# A module's attributes that hold its other attributes, and those that its call reads.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# The code that finds or sets the attribute `name`, and the code that reads only the hooks.
MODULE_LOOKUPS = {nn.Module.__getattr__.__code__, nn.Module.__setattr__.__code__}
MODULE_CALLS = {nn.Module._wrapped_call_impl.__code__, nn.Module._call_impl.__code__}

is_autocast_on = torch._C._is_any_autocast_enabled
is_tracing = torch._C._is_tracing


class OperatorMode(TorchDispatchMode):
    """While it is entered, this thread's operators go through `call`, even in TorchScript."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In inference mode, an operator that is made of others comes here whole.
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch.is_inference_mode_enabled() and _is_composite(func, composite):
            with self:
                return func._op_dk(composite, *args, **kwargs or {})
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def _is_composite(operator: Any, key: Any) -> bool:
    return operator.namespace == "aten" and bool(
        torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)
    )


def operator_name(operator: Any) -> str:
    """Return it without its overload, and the same for the version that works in place."""
    return str(operator.overloadpacket.__name__.rstrip("_"))


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return each argument by its name, also those that were left at their defaults."""
    schema = operator._schema.arguments
    named = {each.name: each.default_value for each in schema}
    return named | dict(zip(list(named), args, strict=False)) | dict(kwargs)


def written_arguments(operator: Any, given: dict[str, Any]) -> list[Any]:
    arguments = operator._schema.arguments
    names = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in operator_name(operator) and given.get("training"):  # it does not say so
        names += ["running_mean", "running_var"]
    return [given.get(name) for name in names]


def file_of(storage: torch.UntypedStorage) -> tuple[int | str, int] | None:
    """Return the descriptor or path of a shared storage's file, and where in it the data starts."""
    if storage.device.type != "cpu" or not storage.is_shared():
        return None
    try:
        descriptor = storage._get_shared_fd()  # type: ignore[attr-defined]
    except RuntimeError:  # it was shared under the strategy "file_system"
        _, name, _ = storage._share_filename_cpu_()
        return f"/dev/shm{name.decode()}", storage.data_ptr() % mmap.PAGESIZE
    if descriptor >= 0:
        return descriptor, 0
    return (storage.filename, 0) if storage.filename else None


def open_shared(path: str, size: int) -> Any:
    """Return a storage on the file, which multiprocessing can pass on as it can any shared one."""
    with open(path, "r+b") as file:
        return torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)  # type: ignore[attr-defined]


def storage_id(tensor: torch.Tensor) -> int:
    """Two tensors share a storage if this is equal. An older torch wraps it anew each time."""
    return int(tensor.untyped_storage()._cdata)


def writes_to(tensor: torch.Tensor) -> int:
    """Return how often this process has changed the tensor in place, other than through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def load_hooks(module: torch.nn.Module) -> dict[Any, Any]:
    return module._load_state_dict_post_hooks


def set_load_hooks(module: torch.nn.Module, hooks: dict[Any, Any]) -> None:
    vars(module)["_load_state_dict_post_hooks"] = hooks


def global_forward_hooks() -> list[dict[Any, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def modes_in_force() -> tuple[Any, ...]:
    """Return what tells whether anything stands between a call and torch's ordinary kernels."""
    return (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._are_functorch_transforms_active(),
        forward_ad._current_level,
        torch.get_default_dtype(),
    )


def is_validation(frame: types.FrameType | None) -> bool:
    """Say whether this is a distribution that tests whether all of some arguments are valid."""
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.distributions"):
        if frame.f_code.co_name != "__torch_function__":
            return False
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name in ("__init__", "_validate_sample")


def untraceable_call(frame: types.FrameType) -> str | None:
    """Say why a function of torch's, which is just starting, gives other results under a mode."""
    if frame.f_code is nn.TransformerEncoder.forward.__code__:
        encoder, mask = frame.f_locals["self"], frame.f_locals["src_key_padding_mask"]
        if mask is not None and getattr(encoder, "use_nested_tensor", False):
            return None if encoder.training else "its TransformerEncoder may use nested tensors"
    if frame.f_globals.get("__name__", "").startswith("torch._dynamo"):
        return "it calls a compiled module"
    return None


def leave_pool(device: int, pool: Any) -> None:
    """End the allocator's capture mode, in which it frees nothing, and give up a hold on the pool.

    torch has no public call for either.
    """
    private: Any = torch._C
    if hasattr(private, "_cuda_endAllocateToPool"):
        end_capture_mode = private._cuda_endAllocateToPool
    else:
        end_capture_mode = private._cuda_endAllocateCurrentStreamToPool  # its older name
    with contextlib.suppress(RuntimeError):  # a newer torch has ended it already
        end_capture_mode(device, pool)
    private._cuda_releasePool(device, pool)


def has_compiled() -> bool:
    """Say whether `torch.compile` has compiled anything in this process."""
    dynamo = sys.modules.get("torch._dynamo")
    return bool(dynamo and dynamo.utils.counters["frames"]["total"])
