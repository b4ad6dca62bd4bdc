"""Pickling that takes lambdas, and keeps the identity of a class that cannot be imported.

A class from a notebook, a script or a function's body usually exists on both sides already, by
`fork` or because it came with the environment. By value alone it would arrive as a second class,
which `except` and `isinstance` do not recognise. Its name does not identify it, as a function may
make many classes of one name. So it goes by the random id that cloudpickle gives it.
"""

import copyreg
import functools
import io
import pickle
import sys
from typing import Any

import cloudpickle
import numpy as np

_classes_by_id = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
_id_of_class = cloudpickle.cloudpickle._get_or_create_tracker_id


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


def name_classes() -> None:
    """Before a fork, give each such class its id, so that both sides have the same."""
    seen: set[int] = set()
    unvisited: list[type] = [object]
    while unvisited:
        if id(cls := unvisited.pop()) not in seen:
            seen.add(id(cls))
            unvisited += type.__subclasses__(cls)
            if _cannot_be_imported(cls) and type(cls).__hash__ is not None:
                _id_of_class(cls)


def _cannot_be_imported(cls: type) -> bool:
    return (
        vars(cls).get("__module__") in ("__main__", "__mp_main__") or "<locals>" in cls.__qualname__
    )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and _cannot_be_imported(value):
            return _find_class, _describe_class(value)
        return super().reducer_override(value)


@functools.lru_cache(256)
def _describe_class(cls: type) -> tuple[str, str, str, bytes | None]:
    try:
        definition = cloudpickle.dumps(cls)
    except Exception:  # a forked process has it anyway
        definition = None
    return _id_of_class(cls), cls.__module__, cls.__qualname__, definition


def _find_class(identity: str, module: str, name: str, definition: bytes | None) -> Any:
    if (known := _classes_by_id.get(identity)) is not None:
        return known
    # A spawned worker has run the script itself, under this name.
    if "__mp_main__" in (module, sys.modules["__main__"].__name__):
        found = sys.modules["__main__"]
        for part in name.split("."):
            found = getattr(found, part, None)  # type: ignore[assignment]
        if isinstance(found, type):
            return found
    if definition is None:
        raise pickle.UnpicklingError(f"the class {name} exists only in the sending process")
    return pickle.loads(definition)
