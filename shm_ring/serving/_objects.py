"""The objects that a model is made of."""

import collections
import contextlib
import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._records.convert import is_tensor

_SCALARS = (int, float, complex, str, bytes, type(None), np.generic)
CONTAINERS = (dict, list, set, collections.deque)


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
        if isinstance(value, (*CONTAINERS, tuple)):
            items = list(value.values() if isinstance(value, dict) else value)
            stack += [(item, in_object) for item in items if type(item) not in _SCALARS]
        elif (parts := parts_of_function(value)) is not None:
            stack += [(part, False) for part in parts]
        else:
            stack += [(part, True) for part in _parts_of_object(value)]


def parts_of_function(value: Any) -> list[Any] | None:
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
    if is_installed(value.__code__.co_filename):
        return [getattr(value, "__wrapped__", None), *_modules_in(value.__closure__ or ())]
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    return [value.__closure__, value.__defaults__, value.__kwdefaults__, *named]


def _modules_in(cells: tuple[types.CellType, ...]) -> list[Any]:
    return [part for cell in cells for part in parts_of_function(cell) or () if is_module(part)]


def _parts_of_object(value: Any) -> list[Any]:
    if is_module(value):
        # A scripted module keeps these outside its attributes.
        return [vars(value), *value.children(), *value.parameters(False), *value.buffers(False)]
    if isinstance(value, type | types.ModuleType) or is_array(value):
        return []
    attributes = getattr(value, "__dict__", None)
    if not isinstance(attributes, dict):
        return []
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
    if not is_installed(file or "") or isinstance(value, types.SimpleNamespace):
        return [attributes]
    # A library's object may mirror state that cannot be seen from here, such as compiled code.
    items = list(attributes.values())
    is_data = all(isinstance(item, _SCALARS) or is_array(item) for item in items)
    return [attributes] if is_data else list(filter(is_module, items))


@functools.cache
def is_installed(file: str) -> bool:
    return "-packages/" in file or file.startswith(sysconfig.get_path("stdlib"))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)
