"""Pickling that takes lambdas, and keeps the identity of a class that cannot be imported.

A class from a notebook, a script or a function's body usually exists on both sides already, by
`fork` or because it came with the environment. By value alone it would arrive as a second class,
which `except` and `isinstance` do not recognise.
"""

import copyreg
import functools
import io
import pickle
from typing import Any

import cloudpickle
import numpy as np


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def dumps_to_owner(value: Any) -> bytes:
    """Whatever a worker can name, its owner can too, so plain pickle usually does."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {**copyreg.dispatch_table, **_REDUCERS}
    try:
        pickler.dump(value)
    except Exception:
        return dumps(value)
    return file.getvalue()


def _reduce_scalar(value: Any) -> tuple[type, tuple[Any]]:
    """Infos are often full of NumPy's scalars, whose own pickling takes microseconds."""
    kind = type(value)
    return kind, (_SCALARS[kind](value),)


_SCALARS: dict[type, type] = {
    **dict.fromkeys((np.float32, np.float64), float),
    **dict.fromkeys((np.int32, np.int64, np.uint8), int),
    np.bool_: bool,
}


_REDUCERS = dict.fromkeys(_SCALARS, _reduce_scalar)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and (
            value.__module__ == "__main__" or "<locals>" in value.__qualname__
        ):
            return _find_class, _describe_class(value)
        return super().reducer_override(value)


@functools.lru_cache(256)
def _describe_class(cls: type) -> tuple[str, str, int, bytes | None]:
    try:
        definition = cloudpickle.dumps(cls)
    except Exception:  # a forked process has it anyway
        definition = None
    return cls.__module__, cls.__qualname__, id(cls), definition


@functools.lru_cache(256)
def _find_class(module: str, name: str, address: int, definition: bytes | None) -> Any:
    classes: dict[int, type] = {}
    unvisited: list[type] = [object]
    while unvisited:
        if id(cls := unvisited.pop()) not in classes:
            classes[id(cls)] = cls
            unvisited += type.__subclasses__(cls)
    named = [cls for cls in classes.values() if cls.__qualname__ == name]
    namesakes = [cls for cls in named if cls.__module__ == module]
    if not namesakes and module == "__main__":  # a spawned process runs the script by this name
        namesakes = [cls for cls in named if cls.__module__ == "__mp_main__"]
    if classes.get(address) in namesakes:
        return classes[address]
    if len(namesakes) == 1:
        return namesakes[0]
    if definition is None:
        raise pickle.UnpicklingError(f"the class {name} exists only in the sending process")
    return pickle.loads(definition)
