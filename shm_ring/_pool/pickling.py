"""How a pool's functions and values are pickled.

What the other side has under the same name goes by that name, as in the standard pools. So a
script's function sees the globals that an initializer set. All other code goes by value.
"""

import ast
import contextlib
import functools
import inspect
import io
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from multiprocessing import reduction
from typing import Any

import cloudpickle

from .._objects import code, data
from .._objects.lasting import LastingDescriptor
from .._objects.references import Descriptor, Reference, withdraw
from .messages import ITSELF, NAMED, PICKLED, Function

_MAIN = "__main__", "__mp_main__"
_MOST_NAMES = 256
_MOST_COPIED_BYTES = 1 << 20  # of the arrays in a function that is pickled once

_REDUCERS = reduction.ForkingPickler._extra_reducers  # type: ignore[attr-defined]


def definitions_in_workers(start_method: str) -> dict[str, object]:
    """Return the functions and classes of `__main__` that a worker has if it is started now."""
    main = sys.modules["__main__"]
    definitions = {
        name: value
        for name, value in vars(main).copy().items()
        if issubclass(type(value), type | types.FunctionType)
    }
    if start_method == "fork":
        return definitions
    # Any other worker imports the script, but not a notebook or a package's __main__.py.
    spec, file = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    if not file or (spec and spec.name.rpartition(".")[2] == "__main__"):
        return {}
    guarded = _names_under_the_guard(main)
    return {name: value for name, value in definitions.items() if name not in guarded}


@functools.lru_cache(1)
def _names_under_the_guard(main: types.ModuleType) -> set[str]:
    """Return the names that are defined under `if __name__ == "__main__"`."""
    try:
        statements = ast.parse(inspect.getsource(main)).body
    except (OSError, TypeError, SyntaxError):
        return set()
    names = set()
    for statement in statements:
        if isinstance(statement, ast.If) and "__name__ ==" in ast.unparse(statement.test):
            for node in ast.walk(ast.Module(statement.body, [])):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                    names.add(node.name)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.add(node.id)
    return names


def _is_named_in(definitions: Mapping[str, object], value: Any) -> bool:
    """Say whether this is a function or class of `__main__` that `definitions` has too."""
    if not issubclass(type(value), type | types.FunctionType) or value.__module__ not in _MAIN:
        return False
    first, *rest = value.__qualname__.split(".")
    found = definitions.get(first)
    if found is not vars(sys.modules["__main__"]).get(first):
        return False
    for name in rest:
        found = getattr(found, name, None)
    return found is value


class _ItemPickler(code.ItemPickler):
    def __init__(self, definitions: Mapping[str, object], *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.definitions = definitions

    def reducer_override(self, value: Any) -> Any:
        if _is_named_in(self.definitions, value):
            return NotImplemented
        return super().reducer_override(value)


class _ReusablePickler(_ItemPickler):
    """For a pickle that many tasks load."""

    def _reduce_reference(self, reference: Reference) -> Any:
        if not isinstance(reference, Descriptor):
            raise pickle.PicklingError(f"a {type(reference).__name__} is for one receiver")
        self.references.append(lasting := LastingDescriptor(reference))
        return lasting.__reduce__()


class _ResultPickler(_ItemPickler):
    """Refuses a closure that a module made in the worker, as the standard pools do.

    It would take copies of the worker's globals along. The owner's own code can come back.
    """

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.FunctionType and value.__module__ not in _MAIN:
            module = sys.modules.get(value.__module__)
            if value.__globals__ is getattr(module, "__dict__", None):
                return NotImplemented
        return super().reducer_override(value)


def wrap_result(value: Any) -> object:
    pickler: Any = functools.partial(_ResultPickler, vars(sys.modules["__main__"]))
    return data.Wrapped(pickler, value)


class _StartPickler(code.WorkerPickler):
    """For what a process is started with, which may hold locks and shared values."""

    definitions: Mapping[str, object]

    def reducer_override(self, value: Any) -> Any:
        if _is_named_in(self.definitions, value):
            return NotImplemented
        reducer = _REDUCERS.get(type(value))
        return reducer(value) if reducer else super().reducer_override(value)


class Codec:
    """The owner's way to pickle, given the definitions of `__main__` that its workers have."""

    def __init__(self, definitions: Mapping[str, object]) -> None:
        self._definitions = definitions
        self._named: dict[object, Function] = {}
        pickler: Any = functools.partial(_ItemPickler, definitions)
        self.wrap: Callable[[Any], object] = functools.partial(data.Wrapped, pickler)

    def for_one_task(self, function: Any) -> Function:
        """Return a function's form, and what is sent for it."""
        kind = type(function)
        is_builtin = kind is types.BuiltinFunctionType and inspect.ismodule(function.__self__)
        if not (kind is types.FunctionType or kind is type or is_builtin):
            return ITSELF, function
        if known := self._named.get(function):
            return known
        if not self._is_in_workers(function):
            return ITSELF, function
        try:
            name = pickle.dumps(function)
        except Exception:  # it has no name by which it can be imported
            return ITSELF, function
        if len(self._named) >= _MOST_NAMES:
            self._named.clear()
        self._named[function] = NAMED, name
        return NAMED, name

    def _is_in_workers(self, function: Any) -> bool:
        if function.__module__ in _MAIN:
            return _is_named_in(self._definitions, function)
        return not cloudpickle.list_registry_pickle_by_value()

    def for_many_tasks(self, function: Any, references: list[Reference]) -> Function:
        """The same, but it is pickled only once if that can be done.

        What is added to `references` must be withdrawn when the last of those tasks has ended.
        """
        packed = self.for_one_task(function)
        if packed[0] == NAMED:
            return packed
        with contextlib.suppress(Exception):  # each task meets a true error again
            pieces = self._dumps_for_reuse(function, references)
            if all(isinstance(each, LastingDescriptor) for each in references):
                if isinstance(pieces, bytes):
                    return PICKLED, pieces
                head, *arrays = pieces
                if sum(array.nbytes for array in arrays) <= _MOST_COPIED_BYTES:
                    return PICKLED, [head, *(array.copy() for array in arrays)]
        withdraw(references)
        return packed

    def _dumps_for_reuse(self, function: Any, references: list[Reference]) -> bytes | list[Any]:
        pickler: Any = functools.partial(_ReusablePickler, self._definitions)
        return data.dumps(data.Wrapped(pickler, function), references)

    def for_start(self, value: Any) -> Any:
        return AtStart(value, self._definitions)


class AtStart:
    """Carries a `value` to a new worker. A forked one has the very same."""

    def __init__(self, value: Any, definitions: Mapping[str, object]) -> None:
        self.value, self._definitions = value, definitions

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        pickler = _StartPickler(file)
        pickler.definitions = self._definitions
        pickler.dump(self.value)
        return _load_at_start, (file.getvalue(),)


def _load_at_start(pickled: bytes) -> AtStart:
    return AtStart(pickle.loads(pickled), {})
