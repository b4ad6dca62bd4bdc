"""All that a call could have read: what can be reached from its roots by the names in its code.

Python does not say which object a line takes an attribute from. So each name is tried on every
object that the call is known to reach, and what it leads to is reached too. That is more than the
call reads, and never less. Whatever cannot be put in a `Guard` makes the call unservable.
"""

import collections
import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ...serving.backends import _torch_private
from ...serving.backends._torch_shared import LoadCounter
from . import _trust
from ._guard import MISSING, Guard
from ._verdict import Verdict

SMALL_BYTES = 4096  # of an array that is compared at each call
_MOST_ITEMS, _MOST_ENTRIES = 512, 20_000


class Reads:
    """Is told of each root and each name before the call uses it."""

    def __init__(self, verdict: Verdict) -> None:
        self.guard = Guard()
        self.tensors: dict[int, str] = {}  # those reached, with the name of each
        self._verdict = verdict
        self._reached: dict[int, Any] = {}
        self._entries: set[tuple[int, Any]] = set()
        self._instances: list[Any] = []
        self._namespaces: list[Any] = []  # classes and Python modules
        self._user_names: set[str] = set()
        self._all_names: set[str] = set()  # with those of trusted code, which apply to instances
        self._uses_any_name = False

    def add_names(self, names: Iterable[str], *, by_user: bool) -> None:
        for name in names:
            if name not in self._all_names:
                self._all_names.add(name)
                for instance in list(self._instances):
                    self._follow_attribute(instance, name)
            if by_user and name not in self._user_names:
                self._user_names.add(name)
                for namespace in list(self._namespaces):
                    self._follow_member(namespace, name)

    def allow_any_name(self) -> None:
        """The code uses `getattr` or the like, so every attribute of an instance counts."""
        if not self._uses_any_name:
            self._uses_any_name = True
            for holder in [*self._instances, *self._namespaces]:
                self._follow_everything(holder)

    def add_global(self, frame: types.FrameType, name: str) -> None:
        if name in frame.f_globals:
            self.add_entry(frame.f_globals, name)
        elif not _trust.is_trusted_member(name):
            self._verdict.refuse(f"it uses {name}()")
        elif self._is_new(frame.f_globals, name):
            self.guard.note_entry(frame.f_globals, name)

    def add_entry(self, mapping: dict[Any, Any], key: Any, label: str = "") -> None:
        if self._is_new(mapping, key):
            self.add(self.guard.note_entry(mapping, key), label or str(key))

    def is_registered(self, tensor: torch.Tensor) -> bool:
        """Say whether it is a parameter or a buffer of a module, or stands in the place of one."""
        modules = (each for each in self._instances if isinstance(each, torch.nn.Module))
        tables = (table for module in modules for table in self._tables_of(module)[1:])
        return any(value is tensor for table in tables for value in table.values())

    def has_reached(self, value: Any) -> bool:
        return id(value) in self._reached

    def _is_new(self, holder: Any, key: Any) -> bool:
        count = len(self._entries)
        self._entries.add((id(holder), key))
        if count > _MOST_ENTRIES:
            self._verdict.refuse("it reads too much Python state to compare at each call")
        return len(self._entries) > count

    def add(self, value: Any, label: str) -> None:
        """Note that the call can reach this value, which `label` names in a reason."""
        if self._verdict.reason or value is MISSING or id(value) in self._reached:
            return
        self._reached[id(value)] = value
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = label
            self._add_instance(value) if vars(value) else self.guard.note_length(vars(value))
        elif isinstance(value, type | types.ModuleType):
            self._add_namespace(value, label)
        elif _trust.is_constant(value):
            pass
        elif isinstance(value, tuple | list | set | dict | collections.deque | np.ndarray):
            self._add_container(value, label)
        elif (parts := self._parts_of_callable(value)) is not None:
            for part in parts:
                self.add(part, label)
        elif _trust.keeps_all_in_its_dict(type(value)):
            self._add_instance(value)
        else:
            self._refuse(value, label)

    def _refuse(self, value: Any, label: str) -> None:
        kind = type(value).__name__
        self._verdict.refuse(f"it uses {label!r}, a {kind} whose state cannot be compared cheaply")

    def _add_container(self, container: Any, label: str) -> None:
        if isinstance(container, np.ndarray):
            if container.nbytes > SMALL_BYTES or container.dtype.hasobject:
                return self._refuse(container, label)
            return self.guard.note_array(container)
        if len(container) > _MOST_ITEMS:
            return self._refuse(container, label)
        if isinstance(container, dict):
            self.guard.note_length(container)
            for key in list(container):
                self.add_entry(container, key, key if isinstance(key, str) else label)
        else:
            if not isinstance(container, tuple):
                self.guard.note_items(container)
            for item in list(container):
                self.add(item, label)
        if getattr(container, "__dict__", None) is not None and not is_ours(type(container)):
            self._add_instance(container)

    def _parts_of_callable(self, value: Any) -> list[Any] | None:
        """Return what a function or the like holds, or None if it is no such thing."""
        if is_ours(type(value)):
            return [getattr(value, "__func__", None)]
        if isinstance(value, types.FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, types.MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
            return [value.__wrapped__]
        if isinstance(value, weakref.ref):
            return [value()]
        is_in_c = not _trust.keeps_all_in_its_dict(type(value))
        if not is_in_c or not (callable(value) or hasattr(type(value), "__get__")):
            return None
        holder = getattr(value, "__self__", None)
        if holder is not None and not isinstance(holder, types.ModuleType):
            return [holder]
        origin = getattr(value, "__module__", None) or getattr(holder, "__name__", None)
        origin = origin or getattr(value, "__objclass__", type(value)).__module__
        is_known = _trust.is_trusted(origin) and not isinstance(value, torch.ScriptFunction)
        return [] if is_known and _trust.is_trusted_member(getattr(value, "__name__", "")) else None

    def _parts_of_function(self, function: types.FunctionType) -> list[Any] | None:
        module = function.__globals__.get("__name__")
        if _trust.is_trusted(module):
            return [getattr(function, "__wrapped__", None)]
        if vars(function):
            self._add_instance(function)
        cells = [self.guard.note_cell(cell) for cell in function.__closure__ or ()]
        return [*cells, function.__defaults__, function.__kwdefaults__]

    def _add_instance(self, instance: Any) -> None:
        self._instances.append(instance)
        self.add(type(instance), type(instance).__name__)
        if hasattr(instance, "__dict__"):
            self.guard.note_length(vars(instance))
        if isinstance(instance, torch.jit.ScriptModule):
            return self._verdict.refuse("it uses a scripted module")
        if isinstance(instance, torch.nn.Module):
            for name in _torch_private.MODULE_TABLES:
                self.guard.note_length(self.guard.note_entry(vars(instance), name))
            for name in _torch_private.MODULE_HOOKS:
                self.add_entry(vars(instance), name)
        for name in list(self._all_names):
            self._follow_attribute(instance, name)
        if self._uses_any_name:
            self._follow_everything(instance)

    @staticmethod
    def _tables_of(instance: Any) -> list[dict[str, Any]]:
        attributes = getattr(instance, "__dict__", {})
        if not isinstance(instance, torch.nn.Module):
            return [attributes]
        return [attributes, *(attributes[name] for name in _torch_private.MODULE_TABLES)]

    def _follow_attribute(self, instance: Any, name: str) -> None:
        for table in self._tables_of(instance):
            if name in table:
                self.add_entry(table, name)
        if name == "forward":  # even on torch's own classes, a program may replace this one
            self._follow_class_member(type(instance), name)

    def _add_namespace(self, namespace: Any, label: str) -> None:
        is_class = isinstance(namespace, type)
        origin = namespace.__module__ if is_class else namespace.__name__
        if is_class and (_trust.is_trusted(origin) or is_ours(namespace)):
            if not _trust.is_trusted_member(namespace.__name__):
                self._refuse(namespace, label)
            return
        if not _trust.is_trusted(origin):
            is_foreign = _trust.is_standard_library(origin) or origin.startswith("numpy")
            if is_foreign and not is_class:
                return self._verdict.refuse(f"it uses the module {origin}")
            if is_class and _is_made_in_c(namespace):
                return self._refuse(namespace, label)
        self._namespaces.append(namespace)
        for name in list(self._user_names):
            self._follow_member(namespace, name)
        if self._uses_any_name:
            self._follow_everything(namespace)

    def _follow_member(self, namespace: Any, name: str) -> None:
        if isinstance(namespace, type):
            self._follow_class_member(namespace, name)
        elif not _trust.is_trusted(namespace.__name__):
            if not name.startswith("__"):
                self.add_entry(vars(namespace), name)
        elif not _trust.is_trusted_member(name) and hasattr(namespace, name):
            self._verdict.refuse(f"it uses {namespace.__name__}.{name}")
        elif name in vars(namespace) and not name.startswith("__"):
            self.add_entry(vars(namespace), name)

    def _follow_class_member(self, cls: type, name: str) -> None:
        defining = next((base for base in cls.__mro__ if name in vars(base)), None)
        is_relevant = defining and (name == "forward" or not _trust.is_trusted(defining.__module__))
        if not is_relevant or name in _CLASS_BOOKKEEPING:
            return
        for base in cls.__mro__:
            is_needed = name in vars(base) or not _trust.is_trusted(base.__module__)
            if is_needed and base is not torch.nn.Module and self._is_new(base, name):
                self.add(self.guard.note_class_entry(base, name), name)

    def _follow_everything(self, holder: Any) -> None:
        if isinstance(holder, type):
            names = [name for base in holder.__mro__ for name in vars(base)]
            for name in names:
                if not callable(getattr(holder, name, None)):  # a method counts once it runs
                    self._follow_class_member(holder, name)
        elif isinstance(holder, types.ModuleType):
            for name, value in list(vars(holder).items()):
                if not _trust.is_trusted(holder.__name__) and _trust.is_constant(value):
                    self._follow_member(holder, name)
        else:
            for table in self._tables_of(holder):
                for name in list(table):
                    self.add_entry(table, name)


_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__annotations__", "_abc_impl", "__orig_bases__"}


def is_ours(cls: type) -> bool:
    """Say whether this is one of the classes that make a module a stand-in."""
    return cls.__module__.startswith("shm_ring.sharing") or cls is LoadCounter


def _is_made_in_c(cls: type) -> bool:
    """Such a class can do anything when it is called, as `datetime` reads the clock."""
    return isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
