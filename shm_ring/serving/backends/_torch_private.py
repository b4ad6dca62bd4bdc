"""The private parts of torch that this package uses. Any release of torch may change them."""

# mypy: allow-untyped-calls
import mmap
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """While it is entered, this thread's operators go through `call`, even in TorchScript."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first use would import the compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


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


def writes_to(tensor: torch.Tensor) -> int:
    """Return how often this process has changed the tensor in place, other than through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def load_hooks(module: torch.nn.Module) -> dict[Any, Any]:
    return module._load_state_dict_post_hooks


def set_load_hooks(module: torch.nn.Module, hooks: dict[Any, Any]) -> None:
    vars(module)["_load_state_dict_post_hooks"] = hooks
