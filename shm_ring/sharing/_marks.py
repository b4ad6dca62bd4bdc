"""How a module is known to be shared, wherever it goes.

Each module of a shared model has a `Mark` in the place of its dict of load hooks. So it gains no
attribute, and `pickle` and `deepcopy` turn the mark back into a plain dict. Only multiprocessing's
pickler, which also shares the weights, sends it on. There, and after a fork, it makes a stand-in.
"""

import os
import weakref
from multiprocessing import reduction
from typing import Any

import torch
from torch import nn

from ..serving.backends import _torch_private
from ..serving.backends._torch_shared import LoadCounter, LoadHooks
from . import _mirror, _status
from ._link import Link
from ._stand_in import make_stand_in


class Mark(LoadHooks):
    link: Link
    path: str
    module: "weakref.ref[nn.Module]"


_owners_marks: weakref.WeakValueDictionary[int, Mark] = weakref.WeakValueDictionary()


def link_of(module: Any) -> Link | None:
    hooks = _torch_private.load_hooks(module) if isinstance(module, nn.Module) else None
    return hooks.link if isinstance(hooks, Mark) else None


def mark(model: nn.Module, link: Link) -> None:
    """Mark the model, and each part of it that has weights and no link of its own."""
    for path, module in model.named_modules():
        has_weights = any(True for _ in module.parameters()) or any(True for _ in module.buffers())
        if module is model or (has_weights and link_of(module) is None):
            hooks = _new_mark(module, link, path)
            hooks.update(_torch_private.load_hooks(module))
            _torch_private.set_load_hooks(module, hooks)


def _new_mark(module: nn.Module, link: Link, path: str) -> Mark:
    new = Mark()
    new.link, new.path, new.module = link, path, weakref.ref(module)
    if link.facts.is_on_gpu:
        new[LoadCounter] = LoadCounter(link.words[_status.LOADS :])
    if link.is_owners:
        _owners_marks[id(new)] = new
    elif not isinstance(module, torch.jit.ScriptModule):
        make_stand_in(module, link, path)
    return new


def reduce_mark(hooks: Mark) -> tuple[Any, ...]:
    module, plain = hooks.module(), hooks.__reduce__()
    if module is None:  # a shallow copy has outlived the module that was marked
        return plain
    return _new_mark, (module, hooks.link, hooks.path), *plain[2:]


def _after_fork() -> None:
    _mirror.move_to_mirrors()
    for hooks in list(_owners_marks.values()):
        module = hooks.module()
        if module is not None and not isinstance(module, torch.jit.ScriptModule):
            make_stand_in(module, hooks.link, hooks.path)
    _owners_marks.clear()


reduction.ForkingPickler.register(Mark, reduce_mark)
os.register_at_fork(after_in_child=_after_fork)
