"""Pickling a model for a fresh interpreter, which may not be able to import its code."""

import contextlib
import importlib
import pickle
import sys
import traceback
import types
from typing import Any

try:
    import cloudpickle
except ModuleNotFoundError:  # `make gpu` runs from a checkout, beside torch and NumPy alone
    cloudpickle = None

_Base: Any = cloudpickle.Pickler if cloudpickle else pickle._Pickler


# The modules whose import has sent code to another process. If that process imported one of them,
# it would start a process in its turn, and so on without end.
_start_processes: set[str] = set()


def modules_being_imported() -> set[str]:
    """Return the modules whose top-level code this thread is running."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    names = (f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>")
    return {name for name in names if isinstance(name, str)} - {"__main__"}


class Pickler(_Base):  # type: ignore[misc]
    """Sends by value the code of `__main__`, and of modules that cannot be imported anew."""

    def dump(self, model: Any) -> None:
        _start_processes.update(modules_being_imported())
        self._seen: set[str] = set()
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
        return super().reducer_override(value) if cloudpickle else NotImplemented

    def _note(self, name: str) -> None:
        if name in self._seen or not cloudpickle:
            return
        self._seen.add(name)
        module = sys.modules.get(name)
        is_news = module and name not in cloudpickle.list_registry_pickle_by_value()
        if is_news and module.__name__ == name != "__main__" and not _can_import(name):  # type: ignore[union-attr]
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
