"""The functions that make environments. Each has its own copy of what it refers to.

A forked process has such a copy of everything. Functions that are to run in one process are copied
here, by pickling them there before any of them has run.
"""

import dis
import io
import mmap
import pickle
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

_SMALL_BYTES = 1 << 20
_SMALL_OBJECTS = 20_000
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset})
_SHARING_PACKAGES = "multiprocessing", "shm_ring"  # whose objects a fork shares with its parent


class Maker:
    """An `env_fn`. `fork` hands it over as it is; otherwise it is unpickled when it is called."""

    def __init__(self, source: Callable[[], Any] | bytes, kept: list[Any] | None = None) -> None:
        self._source = source
        self._kept = kept or []  # what the pickle only refers to

    def __reduce__(self) -> tuple[Any, ...]:
        return Maker, (cloudpickle.dumps(self._source),)

    def __call__(self) -> Any:
        if not isinstance(self._source, bytes):
            return self._source()
        return _Loader(self._source, self._kept).load()()

    def copy(self, *, only_if_exact: bool) -> "Maker | None":
        """Return a maker that is independent of all others, as far as that can be had.

        With `only_if_exact`, return None unless the copy is small and as good as a fork's.
        """
        if isinstance(self._source, bytes):
            return self
        file = io.BytesIO()
        copier = _Copier(file, only_if_exact)
        try:
            copier.dump(self._source)
        except Exception:
            return None if only_if_exact else self
        return Maker(file.getvalue(), copier.kept)


class _Copier(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, only_if_exact: bool) -> None:
        super().__init__(file)
        self.kept: list[Any] = []
        self._only_if_exact, self._count = only_if_exact, 0

    def persistent_id(self, value: Any) -> int | None:
        self._count += 1
        if self._only_if_exact and (self._count > _SMALL_OBJECTS or _is_heavy(value)):
            raise pickle.PicklingError("a fork copies this better")
        if type(value) in _PLAIN or type(value) is pickle.PickleBuffer:
            return None
        if not isinstance(value, type | types.ModuleType) and type(value) is not object:
            if self._can_copy(value):
                return None
            if self._only_if_exact:
                raise pickle.PicklingError("only a fork can copy this")
        self.kept.append(value)
        return len(self.kept) - 1

    def _can_copy(self, value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:  # a copy would write to globals that nothing else sees
            return all(step.opname != "STORE_GLOBAL" for step in dis.get_instructions(value))
        if kind in self.dispatch_table:
            return not isinstance(value, io.IOBase) and not _is_shared(value)
        if _is_shared(value):
            return False
        try:
            return isinstance(value, np.ndarray) or bool(value.__reduce_ex__(self.proto))
        except Exception:
            return False


class _Loader(pickle.Unpickler):
    def __init__(self, data: bytes, kept: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._kept = kept

    def persistent_load(self, place: int) -> Any:
        return self._kept[place]


def _is_heavy(value: Any) -> bool:
    """An environment counts, as some are built anew when they are unpickled."""
    if isinstance(value, np.ndarray) or type(value).__module__ == "torch":
        return bool(getattr(value, "nbytes", 0) > _SMALL_BYTES)
    return isinstance(value, gymnasium.Env)


def _is_shared(value: Any) -> bool:
    """Say whether it is meant to be one thing for all processes, as shared memory is."""
    package = type(value).__module__.partition(".")[0]
    if package == "torch" and hasattr(value, "is_shared"):
        return bool(value.is_shared())
    while isinstance(value, np.ndarray | memoryview):
        value = value.obj if isinstance(value, memoryview) else value.base
    is_memory = isinstance(value, mmap.mmap) or hasattr(type(value), "from_buffer")  # of ctypes
    return is_memory or package in _SHARING_PACKAGES
