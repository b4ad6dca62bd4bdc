"""Named tuples and dataclasses, which the C half of the codec sends without pickle's fixed costs.

csrc/python/objects/instance.h says how.
"""

import io
import pickle
from typing import Any

_MOST_CLASSES = 1024  # so that classes which are defined again and again are not all kept

# Each with the name of its module, and its own.
plain_classes: dict[type, tuple[str, str]] = {}


def note_class(kind: type) -> None:
    """List the class, if taking an instance apart runs none of the user's code.

    That matters because an instance with a field that is not plain is taken apart again, by pickle.
    """
    if type(kind) is not type or kind in plain_classes:
        return
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if not (is_named_tuple or hasattr(kind, "__dataclass_fields__")):
        return
    if any(_is_custom(kind, name) for name in _PICKLING_METHODS):
        return
    if len(plain_classes) >= _MOST_CLASSES:
        plain_classes.clear()
    plain_classes[kind] = kind.__module__, kind.__qualname__


_PICKLING_METHODS = (
    *("__reduce__", "__reduce_ex__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"),
    *("__getattr__", "__getattribute__"),
)


def _is_custom(kind: type, name: str) -> bool:
    method = getattr(kind, name, None)
    if method is getattr(object, name, None) or method is getattr(tuple, name, None):
        return False
    return getattr(method, "__module__", None) not in ("collections", "dataclasses")


def find_class(module: str, name: str) -> Any:
    return pickle.Unpickler(io.BytesIO()).find_class(module, name)


def set_state(instance: Any, state: Any) -> None:
    """Do what pickle does with a state that is more than a `__dict__`."""
    if hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
        return
    attributes, slots = state
    if attributes:
        instance.__dict__.update(attributes)
    for name, value in slots.items():
        setattr(instance, name, value)
