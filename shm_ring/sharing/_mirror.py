"""A module that lives on a GPU: its weights are copied to shared memory, for stand-ins on the CPU.

A stand-in maps that mirror privately. So it sees each copy that the owner makes, and its own writes
harm nobody. They could never reach the GPU either, so its next call says so.
"""

# mypy: allow-untyped-calls
import functools
import os
import threading
import time
import weakref
from multiprocessing import reduction
from typing import Any

import torch
from torch import nn
from torch.multiprocessing import reductions
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import Misuse
from ..serving.backends import _torch_private
from ..serving.backends._torch_following import Samples
from ..serving.backends._torch_shared import LoadCounter, describe

_POLL, _LONGEST_LAG = 0.05, 0.4
_REST = 3  # times as long as a copy took, before an optimizer's step causes another

# Each tensor on the owner's GPU, and each private view in a stand-in, with its shared memory.
_shared: Any = WeakIdKeyDictionary()
_mirrors: weakref.WeakSet["Mirror"] = weakref.WeakSet()
_left_on_gpu: list[Any] = []  # a forked child must not free the memory of its parent's GPU


def shared_version_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the mirror that a stand-in's tensor still shows, or else the tensor itself."""
    pair = _shared.get(tensor) if _shared else None
    return pair.shared if pair and pair.address == tensor.data_ptr() else tensor


def is_mirrored(tensor: torch.Tensor) -> bool:
    """Say whether it is the owner's tensor on a GPU, or a stand-in's view of that one's mirror."""
    return tensor in _shared and (not tensor.is_cpu or shared_version_of(tensor) is not tensor)


class _Pair:
    def __init__(self, tensor: torch.Tensor, shared: torch.Tensor) -> None:
        self.shared, self.address = shared, tensor.data_ptr()
        self.writes = _torch_private.writes_to(tensor)


class Mirror(LoadCounter):
    """Keeps shared copies of a module's GPU tensors up to date. It is one of its load hooks."""

    def __init__(self, tensors: list[torch.Tensor], loads: Any) -> None:
        super().__init__(loads)
        self._tensors, self._lock = tensors, threading.RLock()
        self._ids = set(map(id, tensors))
        self._copied_at = self._took = 0.0
        self._writes, self._is_due = -1, False
        for tensor in tensors:
            shared = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").share_memory_()
            _shared[tensor] = _Pair(tensor, shared)
        self.copies = [_shared[tensor].shared for tensor in tensors]
        self._copy()
        _mirrors.add(self)
        _intercept()
        name, reference = "shm_ring mirror", weakref.ref(self)
        threading.Thread(target=_keep_up, args=(reference,), name=name, daemon=True).start()

    def __call__(self, *hook_arguments: Any) -> None:
        if self in _mirrors and self.copy_if_written():
            super().__call__()

    def copy_if_written(self) -> bool:
        is_written = self._is_due or self._count_writes() != self._writes
        if is_written:
            self._copy()
        return is_written

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = (each for group in optimizer.param_groups for each in group["params"])
        if any(id(each) in self._ids for each in stepped):
            self._is_due = True  # a fused step raises no tensor's count of writes
            if self._has_rested():
                self._copy()

    def tick(self) -> None:
        """A write through `.data` shows nowhere, so everything is copied now and then."""
        self._is_due |= time.monotonic() - self._copied_at > _LONGEST_LAG
        if self._has_rested():
            self.copy_if_written()

    def _has_rested(self) -> bool:
        return time.monotonic() - self._copied_at >= _REST * self._took

    def _count_writes(self) -> int:
        return sum(map(_torch_private.writes_to, self._tensors))

    def _copy(self) -> None:
        with self._lock, torch.no_grad():
            began, self._writes, self._is_due = time.monotonic(), self._count_writes(), False
            for tensor, shared in zip(self._tensors, self.copies, strict=True):
                if tensor.shape == shared.shape:
                    shared.copy_(tensor)
            self._copied_at = time.monotonic()
            self._took = self._copied_at - began


def _keep_up(reference: "weakref.ref[Mirror]") -> None:
    while (mirror := reference()) is not None:
        mirror.tick()
        del mirror
        time.sleep(_POLL)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for mirror in list(_mirrors):
        mirror.after_step(optimizer)


def _copy_all_written() -> None:
    for mirror in list(_mirrors):
        mirror.copy_if_written()


@functools.cache
def _intercept() -> None:
    """From now on, multiprocessing sends a mirrored tensor as a view of its mirror."""
    for kind in torch.Tensor, nn.Parameter:
        reduction.ForkingPickler.register(kind, reduce_tensor)
    register_optimizer_step_post_hook(_after_step)
    os.register_at_fork(before=_copy_all_written)


def reduce_tensor(tensor: torch.Tensor) -> Any:
    if not is_mirrored(tensor):
        return reductions.reduce_tensor(tensor)
    pair = _shared[tensor]
    if pair.writes != _torch_private.writes_to(tensor):
        _copy_all_written()
    return _arrive, (pair.shared, isinstance(tensor, nn.Parameter), tensor.requires_grad)


def _private_view(shared: torch.Tensor) -> torch.Tensor:
    source = describe(shared)
    return source.view_of(source.map(shared=False)) if source else shared.clone()


def _arrive(shared: torch.Tensor, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    view = _private_view(shared)
    tensor = nn.Parameter(view, requires_grad) if is_parameter else view
    _shared[tensor] = _Pair(tensor, shared)
    _intercept()
    return tensor


def move_to_mirrors() -> None:
    """In a forked child, which cannot use the GPU."""
    for mirror in list(_mirrors):
        for tensor, shared in zip(mirror._tensors, mirror.copies, strict=True):
            _left_on_gpu.append((tensor.data, tensor.grad))
            tensor.grad = None
            tensor.data = _private_view(shared)
            _shared[tensor] = _Pair(tensor, shared)
    _mirrors.clear()


class WriteWatch:
    """Notices a stand-in's writes to the mirror, and its gradients."""

    def __init__(self, module: nn.Module) -> None:
        named = [*module.named_parameters(), *module.named_buffers()]
        self._named = [(name, each, _shared[each]) for name, each in named if each in _shared]
        views = [each for _, each, pair in self._named if each.numel()]
        views = [each for each in views if shared_version_of(each) is not each]
        self._own = Samples(views)
        self._theirs = Samples(list(map(shared_version_of, views)))

    def refuse_if_written(self) -> None:
        for name, tensor, pair in self._named:
            if tensor.grad is not None:
                raise _misuse(f"{name!r} has a gradient in this process")
            if _torch_private.writes_to(tensor) != pair.writes:
                raise _misuse(f"this process has written to {name!r}")
        # The owner may be copying, so the two must differ while the mirror itself stands still.
        before, own, after = self._theirs.read(), self._own.read(), self._theirs.read()
        if before == after != own:
            raise _misuse("this process has written to a weight")


def _misuse(what: str) -> Misuse:
    return Misuse(
        f"{what}, but the model lives on its owner's GPU, which no write from here can reach. "
        "Train in the owner, share a model that is on the CPU, or work on a copy.deepcopy"
    )
