"""The objects that a model is made of, and putting them back as they were."""

import collections
import contextlib
import functools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._records.convert import is_tensor

_SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (dict, list, set, collections.deque)


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def reachable(model: Any) -> Iterator[tuple[Any, bool]]:
    """Yield each part of the model once, and whether it belongs to an object or to a function."""
    seen: dict[int, Any] = {}
    stack = [(model, False)]
    while stack:
        value, in_object = stack.pop()
        if isinstance(value, _SCALARS) or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value, in_object
        if isinstance(value, (*_CONTAINERS, tuple)):
            items = list(value.values() if isinstance(value, dict) else value)
            stack += [(item, in_object) for item in items if type(item) not in _SCALARS]
        elif (parts := _parts_of_function(value)) is not None:
            stack += [(part, False) for part in parts]
        else:
            stack += [(part, True) for part in _parts_of_object(value)]


def _parts_of_function(value: Any) -> list[Any] | None:
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return [value.cell_contents]
        return []
    if not isinstance(value, types.FunctionType):
        return None
    if _is_installed(value.__code__.co_filename):
        return [getattr(value, "__wrapped__", None), *_modules_in(value.__closure__ or ())]
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]


def _modules_in(cells: tuple[types.CellType, ...]) -> list[Any]:
    return [part for cell in cells for part in _parts_of_function(cell) or () if is_module(part)]


def _parts_of_object(value: Any) -> list[Any]:
    if is_module(value):
        # A scripted module keeps these outside its attributes.
        return [vars(value), *value.children(), *value.parameters(False), *value.buffers(False)]
    if isinstance(value, type | types.ModuleType) or _is_array(value):
        return []
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return []
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    if not _is_installed(file or "") or isinstance(value, types.SimpleNamespace):
        return [attributes]
    # A library's object may mirror state that cannot be seen from here, such as compiled code.
    items = list(attributes.values())
    is_data = all(isinstance(item, _SCALARS) or _is_array(item) for item in items)
    return [attributes] if is_data else list(filter(is_module, items))


@functools.cache
def _is_installed(file: str) -> bool:
    return "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


class Snapshot:
    """A model's attributes, arrays and generators as they are now.

    Arrays are saved from the smallest up while they fit `budget` bytes, parameters last. Where the
    model is `shared` with its owner, its parameters and its functions' own variables are left out:
    other threads may be using them.
    """

    def __init__(self, model: Any, *, budget: float, shared: bool) -> None:
        self._undo: list[Callable[[], None]] = []
        self.displaced: list[Any] = []  # what `restore` took out, which a CUDA graph may point to
        parts = list(reachable(model))
        unborn = {id(part) for part, _ in parts for part in _lazy_parts(part)}
        arrays = []
        for part, in_object in parts:
            if id(part) in unborn:
                continue
            if is_tensor(part) and part.is_sparse and not shared:
                self._undo.append(functools.partial(part.copy_, part.detach().clone()))
            elif _is_array(part):
                arrays += [part] * _can_save(part, shared)
            elif in_object or not shared or not isinstance(part, (*_CONTAINERS, types.CellType)):
                self._save_object(part)
        for array in sorted(arrays, key=lambda each: (_is_parameter(each), each.nbytes)):
            if array.nbytes <= budget:
                budget -= array.nbytes
                self._save_array(array)

    def restore(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _save_object(self, part: Any) -> None:
        torch, later = sys.modules.get("torch"), self._undo.append
        if isinstance(part, _CONTAINERS):
            later(functools.partial(self._refill, part, _contents(part)))
        elif isinstance(part, types.CellType):
            for held in _parts_of_function(part) or ():
                later(functools.partial(self._rebind, part, "cell_contents", held))
        elif isinstance(part, np.random.Generator):
            later(functools.partial(setattr, part.bit_generator, "state", part.bit_generator.state))
        elif type(part) is random.Random:
            later(functools.partial(part.setstate, part.getstate()))
        elif isinstance(part, np.random.RandomState) or (
            torch and isinstance(part, torch.Generator)
        ):
            later(functools.partial(part.set_state, part.get_state()))
        elif torch and isinstance(part, torch.jit.ScriptModule):
            for name, buffer in part.named_buffers(recurse=False):
                later(functools.partial(self._rebind, part, name, buffer))

    def _rebind(self, holder: Any, name: str, value: Any) -> None:
        self.displaced.append(getattr(holder, name, None))
        setattr(holder, name, value)

    def _refill(self, container: Any, saved: list[Any]) -> None:
        now = _contents(container)
        if list(map(id, now)) == list(map(id, saved)):
            return
        self.displaced.append(now)
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(saved[::2], saved[1::2], strict=True):
                container[key] = value
        else:
            (container.update if isinstance(container, set) else container.extend)(saved)

    def _save_array(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            self._undo.append(functools.partial(np.copyto, array, array.copy()))
            return
        memory, saved = array.detach(), array.detach().to("cpu", copy=True)

        def restore() -> None:
            if array.data_ptr() != memory.data_ptr() or array.shape != memory.shape:
                self.displaced.append(array.detach())
                array.data = memory
            if not memory.cpu().equal(saved):
                memory.copy_(saved)

        self._undo.append(restore)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [each for pair in list(container.items()) for each in pair]
    return list(container)


def _lazy_parts(part: Any) -> list[Any]:
    """A lazy module's first call makes its weights, and there is no way back from that."""
    if not (is_module(part) and getattr(part, "has_uninitialized_params", bool)()):
        return []
    return [each for each, _ in reachable(part)]


def _is_parameter(array: Any) -> bool:
    return is_tensor(array) and isinstance(array, sys.modules["torch"].nn.Parameter)


def _can_save(array: Any, shared: bool) -> bool:
    if isinstance(array, np.ndarray):  # memory that is not its own may be another process's too
        owner = array.base if isinstance(array.base, np.ndarray) else array
        return array.flags.writeable and (owner.flags.owndata or not shared)
    torch = sys.modules["torch"]
    return (
        type(array) in (torch.Tensor, torch.nn.Parameter)
        and array.layout is torch.strided
        and not (array.is_meta or array.is_quantized or array.is_nested or array.is_inference())
        and 0 not in array.stride()
        and not (shared and (_is_parameter(array) or (array.is_cpu and array.is_shared())))
    )
