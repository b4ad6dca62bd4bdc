"""Weights that nest, as a JAX pytree does. They travel flat, each under its dotted path."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from .._errors import SpecError


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _holds_arrays(value: Any) -> bool:
    children = (_children(value) or {}).values()
    return any(hasattr(child, "__array__") or _holds_arrays(child) for child in children)


def _flatten(tree: Any, is_branch: Callable[[str, Any], bool]) -> dict[str, Any]:
    flat: dict[str, Any] = {}

    def add(prefix: str, children: dict[Any, Any]) -> None:
        for key, child in children.items():
            path = f"{prefix}{key}"
            if is_branch(path, child) and (inner := _children(child)) is not None:
                add(f"{path}.", inner)
            elif path in flat:
                raise SpecError(f"two weights have the path {path!r}")
            else:
                flat[path] = child

    add("", _children(tree) or {})
    return flat


def flatten_own(tree: Any) -> dict[str, Any]:
    """Flatten a model's state. A part that holds no array, such as a list of names, stays whole."""
    if _children(tree) is None:
        raise TypeError(f"state_dict() must return a dict or a pytree, got {type(tree).__name__}")
    return _flatten(tree, lambda _, value: _holds_arrays(value))


def flatten_sent(tree: Any, own: Collection[str]) -> Any:
    """Flatten an update as far as the model's own paths go. What is no tree stays as it is."""
    if _children(tree) is None:
        return tree
    branches = {path[:end] for path in own for end, mark in enumerate(path) if mark == "."}
    return _flatten(tree, lambda path, _: path in branches and path not in own)


def with_leaves(tree: Any, leaves: Mapping[str, Any], prefix: str = "") -> Any:
    """Return a tree of the same types, in which these paths have these values."""
    children = _children(tree) or {}
    for key, child in children.items():
        path = f"{prefix}{key}"
        if path in leaves:
            children[key] = leaves[path]
        elif _holds_arrays(child):
            children[key] = with_leaves(child, leaves, f"{path}.")
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(children.values())
    if isinstance(tree, Mapping) and not isinstance(tree, dict):
        return type(tree)(children)  # type: ignore[call-arg]
    changed = copy.copy(tree)
    for key, child in children.items():
        if isinstance(changed, dict):
            changed[key] = child
        else:
            object.__setattr__(changed, key, child)  # a dataclass may be frozen
    return changed
