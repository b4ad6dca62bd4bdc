"""The owner's side of following: which tensors are shared, and where a batcher finds them."""

# mypy: allow-untyped-calls
import collections
import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._process.linux import descriptor_path
from .._objects import reachable
from . import _torch_private
from ._torch_private import storage_id


class SharedTensor(NamedTuple):
    """How any process of this user can map a tensor, while the one that described it holds it."""

    path: str
    file: tuple[int, int]  # its device and inode, which are the same in every process
    file_bytes: int
    dtype: torch.dtype
    offset: int  # in elements, from the start of the file
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def map(self, *, shared: bool) -> Any:
        return torch.UntypedStorage.from_file(self.path, shared, self.file_bytes)

    def view_of(self, storage: Any) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(storage, self.offset, self.shape, self.stride)


def describe(tensor: Any) -> SharedTensor | None:
    """Return None unless it is a plain tensor in shared memory."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or not tensor.is_cpu:
        return None
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    storage = tensor.untyped_storage()
    if not (found := _torch_private.file_of(storage)):
        return None
    file, start = found
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return SharedTensor(
        descriptor_path(file, os.getpid()) if isinstance(file, int) else os.path.abspath(file),
        (status.st_dev, status.st_ino),
        start + storage.nbytes(),
        tensor.dtype,
        start // tensor.element_size() + int(tensor.storage_offset()),
        tuple(tensor.shape),
        tuple(tensor.stride()),
    )


class SharedModel:
    """A model that its batchers are to follow. It keeps the shared files open for them."""

    def __init__(self, model: Any, modules: list[nn.Module], tensors: list[torch.Tensor]) -> None:
        self.model, self._modules = model, modules
        self._storages = {storage_id(tensor): tensor.untyped_storage() for tensor in tensors}
        self.loads: LoadCounter | None = None

    def source_of(self, tensor: Any) -> SharedTensor | None:
        """Describe a tensor that is to be followed, which is any view of a shared weight."""
        source = describe(tensor)
        return source if source and storage_id(tensor) in self._storages else None

    def count_loads(self) -> None:
        """A batcher on a GPU must be told of a load, which may change none of its samples."""
        self.loads = LoadCounter(torch.zeros(1, dtype=torch.int64, device="cpu").share_memory_())
        self.loads.watch(self._modules)

    def release(self) -> None:
        if self.loads:
            self.loads.unwatch(self._modules)
        self._storages.clear()


def find_shared(model: Any, module: nn.Module | None) -> SharedModel | None:
    """Find the modules whose parameters are all shared, and the shared tensors outside modules."""
    parts: list[Any] = [module] if module is not None else [part for part, _ in reachable(model)]
    modules = [part for part in parts if isinstance(part, nn.Module)]
    inner = {id(child) for each in modules for child in each.children()}
    followed = [each for each in modules if id(each) not in inner and _is_all_shared(each)]
    in_modules = {id(tensor) for each in modules for tensor in _weights(each)}
    loose = [part for part in parts if id(part) not in in_modules]
    candidates = loose + [tensor for each in followed for tensor in _weights(each)]
    tensors = [tensor for tensor in candidates if describe(tensor)]
    return SharedModel(model, followed, tensors) if tensors else None


def _weights(module: nn.Module) -> list[torch.Tensor]:
    return [*module.parameters(), *module.buffers()]


def _is_all_shared(module: nn.Module) -> bool:
    return all(describe(each) for each in module.parameters() if each.numel())


class LoadCounter:
    """A word of shared memory that changes with each `load_state_dict` of the modules watched."""

    def __init__(self, word: Any) -> None:
        self.word = word

    def __call__(self, *hook_arguments: Any) -> None:
        # A count could lose an addition to another process's, and come back to a value seen before.
        self.word[0] = time.monotonic_ns()

    def watch(self, modules: Iterable[nn.Module]) -> None:
        for part in _hookable(modules):
            hooks = _torch_private.load_hooks(part)
            if not isinstance(hooks, LoadHooks):
                _torch_private.set_load_hooks(part, hooks := LoadHooks(hooks))
            hooks[self] = self

    def unwatch(self, modules: Iterable[nn.Module]) -> None:
        for part in _hookable(modules):
            _torch_private.load_hooks(part).pop(self, None)


def _hookable(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [part for module in modules for part in module.modules() if _weights(part)]


class LoadHooks(collections.OrderedDict[Any, Any]):
    """A module's load hooks. A copy or a pickle of it has only the user's own."""

    def __reduce__(self) -> tuple[Any, ...]:
        others = ((key, hook) for key, hook in self.items() if not isinstance(hook, LoadCounter))
        return collections.OrderedDict, (), None, None, others
