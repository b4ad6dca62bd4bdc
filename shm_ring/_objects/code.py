"""The codec for code: lambdas, closures, and classes that cannot be imported.

    ModelPickler   for a fresh interpreter, which has none of this process's code
    dumps          for a worker or its owner, which may have some of it already
    with_code      the same as `dumps`, for an item of a Queue or a Ring

`pickle.loads` reads what the first two write.
"""

import contextlib
import copyreg
import functools
import importlib
import io
import pickle
import sys
import traceback
import types
from typing import Any

import cloudpickle
import numpy as np

from . import data

_classes_by_id = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
_id_of_class = cloudpickle.cloudpickle._get_or_create_tracker_id

# The modules whose import has sent code to another process. If that process imported one of them,
# it would start a process in its turn, and so on without end.
_start_processes: set[str] = set()


class ModelPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends by value the code of `__main__`, and of modules that cannot be imported anew."""

    def dump(self, model: Any) -> None:
        for frame, _ in traceback.walk_stack(None):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
                _start_processes.add(frame.f_globals.get("__name__", ""))
        self._seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        with contextlib.ExitStack() as self._cleanup:
            super().dump(model)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType):
            self._note(value.__name__)
            if type(value) is not types.ModuleType:  # as torch.backends.cudnn is not
                return importlib.import_module, (value.__name__,)
        elif isinstance(value, type | types.FunctionType):
            self._note(value.__module__)
            if isinstance(value, types.FunctionType) and _is_made_by_a_library(value):
                return _reduce_library_function(value)
        return super().reducer_override(value)

    def _note(self, name: str) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        module = sys.modules.get(name)
        if module and module.__name__ == name and not _can_import(name):
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)


def _is_made_by_a_library(function: types.FunctionType) -> bool:
    """Say whether this is a nested function of an installed package, such as a hook."""
    name, code = function.__globals__.get("__name__"), function.__code__
    return (
        function.__qualname__ == code.co_qualname  # a decorator's wrapper has another's name
        and "<locals>" in code.co_qualname
        and "-packages/" in code.co_filename
        and isinstance(name, str)
        and getattr(sys.modules.get(name), "__dict__", None) is function.__globals__
        and _can_import(name)
    )


def _reduce_library_function(function: types.FunctionType) -> tuple[Any, ...]:
    """It keeps its module's globals, where cloudpickle would give it copies of them."""
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            cells[index] = cell.cell_contents
    state = cells, function.__defaults__, function.__kwdefaults__, vars(function)
    arguments = function.__globals__["__name__"], function.__code__
    return _make_library_function, arguments, state, None, None, _fill_library_function


def _make_library_function(module: str, code: types.CodeType) -> types.FunctionType:
    closure = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _fill_library_function(function: Any, state: tuple[Any, ...]) -> None:
    cells, function.__defaults__, function.__kwdefaults__, attributes = state
    for index, contents in cells.items():
        function.__closure__[index].cell_contents = contents
    vars(function).update(attributes)


def _can_import(name: str) -> bool:
    """Say whether `import name` would find this same file anew, and start no process."""
    if name in _start_processes:
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    parent = name.rpartition(".")[0]
    if parent and (parent not in sys.modules or not _can_import(parent)):
        return False
    if not (parent or file or getattr(sys.modules.get(name), "__spec__", True)):
        return False  # it was made by hand, and filled by exec()
    if not isinstance(file, str) or not file.endswith(".py"):
        return True  # there is no source to send in its place
    path = getattr(sys.modules[parent], "__path__", None) if parent else None
    if parent and path is None:
        return True  # its parent is a plain module that sets it up
    for finder in sys.meta_path:
        if spec := finder.find_spec(name, path):
            return spec.origin in (file, "frozen", None)
    return bool(parent) and "-packages/" in file


class WorkerPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the identity of a class from a notebook, a script or a function's body.

    Such a class usually exists on both sides already. By value alone it would arrive as a second
    class, which `except` and `isinstance` do not recognise. Its name does not identify it, as a
    function may make many classes of one name. So it goes by the random id that cloudpickle gives.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and _cannot_be_imported(value):
            return _find_class, _describe_class(value)
        return super().reducer_override(value)


class ItemPickler(data.Pickler, WorkerPickler):
    def reducer_override(self, value: Any) -> Any:
        reduced = data.Pickler.reducer_override(self, value)
        if reduced is NotImplemented:
            return WorkerPickler.reducer_override(self, value)
        return reduced


def with_code(value: Any) -> object:
    """Put this, and `value` arrives: its code as by `dumps`, and its data as on any Queue."""
    return data.Wrapped(ItemPickler, value)


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    WorkerPickler(file).dump(value)
    return file.getvalue()


def dumps_to_owner(value: Any) -> bytes:
    """Whatever a worker can name, its owner can too, so plain pickle usually does."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = {**copyreg.dispatch_table, **_SCALAR_REDUCERS}
    try:
        pickler.dump(value)
    except Exception:
        return dumps(value)
    return file.getvalue()


def _reduce_scalar(value: Any) -> tuple[type, tuple[Any]]:
    """Results are often full of NumPy's scalars, whose own pickling takes microseconds."""
    kind = type(value)
    return kind, (_SCALARS[kind](value),)


_SCALARS: dict[type, type] = {
    **dict.fromkeys((np.float32, np.float64), float),
    **dict.fromkeys((np.int32, np.int64, np.uint8), int),
    np.bool_: bool,
}
_SCALAR_REDUCERS = dict.fromkeys(_SCALARS, _reduce_scalar)


def name_classes() -> None:
    """Before a fork, give an id to each class that needs one, so that both sides have the same."""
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
