"""Putting a model back as it was, after runs or loads that must leave no trace."""

import functools
import random
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._records.convert import is_tensor
from ._objects import CONTAINERS, is_array, is_module, parts_of_function, reachable


class _Saved(NamedTuple):
    has_changed: Callable[[], bool]
    put_back: Callable[[], object]
    is_parameter: bool = False


class Snapshot:
    """A model's attributes, arrays and generators as they are now. It can be restored many times.

    Arrays are saved from the smallest up while they fit `budget` bytes, parameters last. Where the
    model runs `beside_owner`, in a thread, its parameters and its functions' own variables are left
    out, since those are the owner's.
    """

    def __init__(self, model: Any, *, budget: float, beside_owner: bool) -> None:
        self._saved: list[_Saved] = []
        self._generators: list[Callable[[], object]] = []
        self.displaced: list[Any] = []  # what `restore` took out, which a CUDA graph may point to
        parts = list(reachable(model))
        unborn = {id(lazy) for part, _ in parts for lazy in _lazy_parts(part)}
        arrays = []
        for part, in_object in parts:
            is_variable = not in_object and isinstance(part, (*CONTAINERS, types.CellType))
            if id(part) in unborn or (is_variable and beside_owner):
                continue
            if is_tensor(part) and part.is_sparse and not beside_owner:
                put_back = functools.partial(part.copy_, part.detach().clone())
                self._saved.append(_Saved(lambda: True, put_back))
            elif not is_array(part):
                self._save_object(part)
            elif _can_save(part, beside_owner):
                arrays.append(part)
        for array in sorted(arrays, key=lambda each: (_is_parameter(each), each.nbytes)):
            if array.nbytes <= budget:
                budget -= array.nbytes
                self._save_array(array)

    def has_changed(self) -> bool:
        """Say whether anything but a generator differs from what was saved."""
        return any(saved.has_changed() for saved in self._saved)

    def restore(self, *, parameters: bool = True) -> None:
        for saved in reversed(self._saved):
            if (parameters or not saved.is_parameter) and saved.has_changed():
                saved.put_back()
        self.restore_generators()

    def restore_generators(self) -> None:
        for restore in self._generators:
            restore()

    def _save_object(self, part: Any) -> None:
        torch = sys.modules.get("torch")
        if isinstance(part, CONTAINERS):
            self._save_container(part)
        elif isinstance(part, types.CellType):
            for held in parts_of_function(part) or ():
                self._save_attribute(part, "cell_contents", held)
        elif torch and isinstance(part, torch.jit.ScriptModule):
            for name, buffer in part.named_buffers(recurse=False):
                self._save_attribute(part, name, buffer)
        elif restore := _save_generator(part):
            self._generators.append(restore)

    def _save_attribute(self, holder: Any, name: str, value: Any) -> None:
        def put_back() -> None:
            self.displaced.append(getattr(holder, name, None))
            setattr(holder, name, value)

        self._saved.append(_Saved(lambda: getattr(holder, name, None) is not value, put_back))

    def _save_container(self, container: Any) -> None:
        saved = _contents(container)

        def has_changed() -> bool:
            return list(map(id, _contents(container))) != list(map(id, saved))

        def put_back() -> None:
            self.displaced.append(_contents(container))
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(saved[::2], saved[1::2], strict=True):
                    container[key] = value
            elif isinstance(container, set):
                container.update(saved)
            else:
                container.extend(saved)

        self._saved.append(_Saved(has_changed, put_back))

    def _save_array(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            copy = array.copy()
            put_back = functools.partial(np.copyto, array, copy)
            self._saved.append(_Saved(lambda: array.tobytes() != copy.tobytes(), put_back))
            return
        memory, saved = array.detach(), array.detach().to("cpu", copy=True)

        def has_moved() -> bool:
            return bool(array.data_ptr() != memory.data_ptr() or array.shape != memory.shape)

        def put_tensor_back() -> None:
            if has_moved():
                self.displaced.append(array.detach())
                array.data = memory
            memory.copy_(saved)

        def has_changed() -> bool:
            return has_moved() or not memory.cpu().equal(saved)

        self._saved.append(_Saved(has_changed, put_tensor_back, _is_parameter(array)))


def _save_generator(generator: Any) -> Callable[[], object] | None:
    """Return what puts a random generator back in its present state, or None if it is none."""
    torch = sys.modules.get("torch")
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return functools.partial(setattr, bits, "state", bits.state)
    if type(generator) is random.Random:
        return functools.partial(generator.setstate, generator.getstate())
    is_numpys = isinstance(generator, np.random.RandomState)
    if is_numpys or (torch and isinstance(generator, torch.Generator)):
        return functools.partial(generator.set_state, generator.get_state())
    return None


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


def _can_save(array: Any, beside_owner: bool) -> bool:
    """Beside the owner, memory that other processes may be writing to is never put back."""
    if isinstance(array, np.ndarray):
        owner = array.base if isinstance(array.base, np.ndarray) else array
        return array.flags.writeable and (owner.flags.owndata or not beside_owner)
    torch = sys.modules["torch"]
    return (
        type(array) in (torch.Tensor, torch.nn.Parameter)
        and array.layout is torch.strided
        and not (array.is_meta or array.is_quantized or array.is_nested or array.is_inference())
        and 0 not in array.stride()
        and not (beside_owner and (_is_parameter(array) or (array.is_cpu and array.is_shared())))
    )
