"""Pickling a model for a fresh interpreter, which may not be able to import its code."""

import contextlib
import importlib
import pickle
import sys
import types
from typing import Any

try:
    import cloudpickle
except ModuleNotFoundError:  # `make gpu` runs from a checkout, beside torch and NumPy alone
    cloudpickle = None

_Base: Any = cloudpickle.Pickler if cloudpickle else pickle._Pickler


class Pickler(_Base):  # type: ignore[misc]
    """Sends by value the code of `__main__`, and of modules that were loaded from a path."""

    def dump(self, model: Any) -> None:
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


def _can_import(name: str) -> bool:
    """Say whether `import name` would find this same file anew."""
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
