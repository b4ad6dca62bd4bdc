"""The Python state that a traced call read, in a form that is quick to compare at each call."""

import collections
import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ... import _core
from ..._records.convert import Array

MISSING: Any = object()

_EQUAL_IF_ALIKE = (int, float, str, torch.device)
_get, _is, _is_set_to = dict.get, operator.is_, torch.Tensor.is_set_to


class Guard:
    """Values are noted before the call can change them, so `holds` also tells whether it did."""

    def __init__(self) -> None:
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sized: list[Any] = []
        self._lengths: list[int] = []
        self._tensors: list[torch.Tensor] = []
        self._aliases: list[torch.Tensor] = []  # each keeps the memory that its tensor had
        self._tests: list[Callable[[], bool]] = []
        self._repairs: list[Callable[[], object]] = []

    def note_entry(self, mapping: Mapping[Any, Any], key: Any) -> Any:
        """Return the value, which may be MISSING."""
        value = mapping.get(key, MISSING)
        if isinstance(mapping, dict):
            self._dicts.append(mapping)
            self._keys.append(key)
            self._values.append(value)
        else:
            self._tests.append(lambda: mapping.get(key, MISSING) is value)
        return value

    def note_class_entry(self, cls: type, name: str) -> Any:
        value = self.note_entry(vars(cls), name)
        if value is not MISSING:
            self._repairs.append(functools.partial(_put_back_member, cls, name, value))
        return value

    def note_length(self, container: Any) -> None:
        self._sized.append(container)
        self._lengths.append(len(container))

    def note_items(self, container: list[Any] | set[Any] | collections.deque[Any]) -> None:
        saved = list(container)
        self.note_length(container)

        def is_same() -> bool:
            return len(container) == len(saved) and all(map(_is, container, saved))

        def repair() -> None:
            if not is_same():
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)

        if saved:
            self._tests.append(is_same)
        self._repairs.append(repair)

    def note_cell(self, cell: Any) -> Any:
        def read() -> Any:
            try:
                return cell.cell_contents
            except ValueError:
                return MISSING

        value = read()
        self._tests.append(lambda: _are_alike(read(), value))
        if value is not MISSING:
            self._repairs.append(lambda: setattr(cell, "cell_contents", value))
        return value

    def note_array(self, array: Array) -> None:
        saved, contents = array.copy(), array.tobytes()
        self._tests.append(lambda: array.tobytes() == contents and array.shape == saved.shape)
        self._repairs.append(functools.partial(_put_back_array, array, saved))

    def note_tensor(self, tensor: torch.Tensor) -> None:
        """Note where its values lie, which changes when it is rebound. Not the values."""
        self._tensors.append(tensor)
        self._aliases.append(tensor.detach())
        if torch.is_grad_enabled():
            requires_grad = tensor.requires_grad
            self._tests.append(lambda: tensor.requires_grad is requires_grad)

    def holds(self) -> bool:
        try:
            return (
                (
                    _core.has_entries(self._dicts, self._keys, self._values, MISSING)
                    or self._entries_are_alike()
                )
                and _core.has_lengths(self._sized, self._lengths)
                and all(map(_is_set_to, self._tensors, self._aliases))
                and all(map(operator.call, self._tests))
            )
        except RuntimeError:  # a tensor has become one with no storage, or a set is being changed
            return False

    def _entries(self) -> Any:
        return map(_get, self._dicts, self._keys, itertools.repeat(MISSING))

    def _entries_are_alike(self) -> bool:
        return all(map(_are_alike, self._entries(), self._values))

    def changed_name(self) -> str | None:
        """Return the key of an entry that has changed, if one has."""
        for key, now, then in zip(self._keys, self._entries(), self._values, strict=True):
            if not _are_alike(now, then):
                return str(key)
        return None

    def forget_what_changed(self) -> None:
        """Keep only what the call left alone, so that its own writes do not count as news."""
        entries = zip(self._dicts, self._keys, self._values, self._entries(), strict=True)
        kept = [entry for entry in entries if _are_alike(entry[3], entry[2])]
        self._dicts, self._keys, self._values = ([entry[i] for entry in kept] for i in range(3))
        sizes = zip(self._sized, self._lengths, strict=True)
        self._sized = [container for container, length in sizes if len(container) == length]
        self._lengths = list(map(len, self._sized))
        self._tests = [test for test in self._tests if test()]
        self._tensors, self._aliases = [], []

    def repair(self) -> None:
        """Undo the changes of a call that only explored."""
        for mapping, key, value in zip(self._dicts, self._keys, self._values, strict=True):
            if value is not MISSING and mapping.get(key, MISSING) is not value:
                mapping[key] = value
            elif value is MISSING:
                mapping.pop(key, None)
        for container, length in zip(self._sized, self._lengths, strict=True):
            while isinstance(container, dict) and len(container) > length:
                container.popitem()
        for repair in self._repairs:
            with contextlib.suppress(ValueError):
                repair()


def _put_back_member(cls: type, name: str, value: Any) -> None:
    if vars(cls).get(name) is not value:
        setattr(cls, name, value)


def _put_back_array(array: Array, saved: Array) -> None:
    if array.tobytes() != saved.tobytes():
        np.copyto(array, saved)


def _are_alike(now: Any, then: Any) -> bool:
    if now is then:
        return True
    return type(now) is type(then) and type(now) in _EQUAL_IF_ALIKE and bool(now == then)
