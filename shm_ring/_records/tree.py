"""How a record's fields nest, as plain data that can live in a segment."""

import collections
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from .._errors import SpecError
from .call import Args

MAX_DEPTH = 32
MAX_BRANCHES = 4096

Key: TypeAlias = str | int


class Named(NamedTuple):
    """Identifies a named tuple's class without importing it."""

    module: str
    name: str
    fields: tuple[str, ...]


class Branch(NamedTuple):
    """A dict if it has keys, and otherwise a tuple. A child that is None is a field."""

    children: tuple["Branch | None", ...]
    keys: tuple[Key, ...] | None = None
    named: Named | None = None
    is_none: bool = False  # it stands for None, and has no children
    positional: int | None = None  # of an Args: so many keys are positions, and the rest keywords

    @property
    def labels(self) -> tuple[Key, ...]:
        if self.keys is not None:
            return self.keys
        return self.named.fields if self.named else tuple(range(len(self.children)))


Tree: TypeAlias = Branch | None

NONE = Branch((), is_none=True)

_classes: dict[Named, type] = {}


def remember(cls: Any) -> Named:
    named = Named(cls.__module__, cls.__qualname__, tuple(cls._fields))
    _classes[named] = cls
    return named


def class_of(named: Named) -> type:
    """Return the user's own class if this process has it, or else one with the same fields."""
    found: Any = sys.modules.get(named.module)
    for part in named.name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    is_tuple = isinstance(found, type) and issubclass(found, tuple)
    if is_tuple and getattr(found, "_fields", None) == named.fields:
        _classes[named] = found  # the newest, as a notebook cell may define it again
    elif named not in _classes:
        short = named.name.rpartition(".")[2]
        factory: Any = collections.namedtuple
        made = factory(short, named.fields, rename=True)
        made.__reduce__ = lambda self: (_make_named, (named, tuple(self)))
        _classes[named] = made
    return _classes[named]


def _make_named(named: Named, items: Any) -> Any:
    return tuple.__new__(_classes.get(named) or class_of(named), items)


def join(path: str, label: Key) -> str:
    return f"{path}.{label}" if path else str(label)


def where(path: str) -> str:
    return f"field {path!r}" if path else "record"


def flatten(tree: Tree, value: Any, path: str = "", *, in_order: bool = False) -> list[Any]:
    """Return the value's fields in the tree's order, or raise SpecError if it nests otherwise.

    A named tuple is matched by name. With `in_order`, its order must be the tree's too.
    """
    if tree is None:
        return [value]
    if tree.is_none:
        if value is not None:
            raise SpecError(f"{where(path)}: expected None, got {type(value).__name__}")
        return []
    if tree.positional is not None and isinstance(value, Args):
        value = dict(enumerate(value.args)) | value.kwargs
    if tree.keys is None:
        items = _tuple_items(tree, value, path, in_order)
    else:
        items = _dict_items(tree.keys, value, path)
    if not any(tree.children):  # all are fields, as in most models' output, so it needs no paths
        return list(items)
    return [
        leaf
        for label, child, item in zip(tree.labels, tree.children, items, strict=True)
        for leaf in flatten(child, item, join(path, label), in_order=in_order)
    ]


def _dict_items(keys: tuple[Key, ...], value: Any, path: str) -> list[Any]:
    if type(value) is dict and tuple(value) == keys:
        return list(value.values())
    if not isinstance(value, Mapping):
        raise SpecError(
            f"{where(path)}: expected a dict with keys {list(keys)}, got {type(value).__name__}"
        )
    given = dict.fromkeys(value.keys())  # a TensorDict's length and iteration are of its rows
    missing = [key for key in keys if key not in given]
    if missing or len(given) != len(keys):
        odd = missing or [key for key in given if key not in keys]
        raise SpecError(
            f"{where(join(path, odd[0]))} {'is missing' if missing else 'is not in the example'}: "
            f"expected keys {list(keys)}, got {list(given)[: len(keys) + 8]}"
        )
    return [value[key] for key in keys]


def _tuple_items(tree: Branch, value: Any, path: str, in_order: bool) -> Any:
    if not isinstance(value, tuple | list) or len(value) != len(tree.children):
        length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
        raise SpecError(
            f"{where(path)}: expected a tuple of {len(tree.children)}, "
            f"got {type(value).__name__}{length}"
        )
    names = getattr(value, "_fields", None)
    if not tree.named or not names or names == tree.named.fields:
        return value
    if in_order:
        raise SpecError(f"out= {where(path)}: expected fields {tree.named.fields}, got {names}")
    return _dict_items(tree.named.fields, dict(zip(names, value, strict=True)), path)


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    if tree.is_none:
        return None
    items = [unflatten(child, leaves) if child else next(leaves) for child in tree.children]
    if tree.positional is not None:
        call = Args(*items[: tree.positional])
        call.kwargs = dict(zip(keywords(tree), items[tree.positional :], strict=True))
        return call
    if tree.keys is not None:
        return dict(zip(tree.keys, items, strict=True))
    return _make_named(tree.named, items) if tree.named else tuple(items)


def keywords(tree: Tree) -> tuple[Any, ...]:
    return tree.labels[tree.positional :] if tree and tree.positional is not None else ()


def walk(tree: Tree) -> Iterator[Tree]:
    """Yield every node, each before its children."""
    yield tree
    for child in tree.children if tree else ():
        yield from walk(child)


def from_json(data: Any, depth: int = 0) -> Tree:
    """Undo `json.dumps(tree)`. The data is untrusted: rubbish raises ValueError or TypeError."""
    if data is None:
        return None
    children, keys, named, is_none, positional = data
    if is_none:
        return NONE
    if depth >= MAX_DEPTH or not isinstance(children, list):
        raise ValueError("bad nesting")
    if named is not None:
        module, name, fields = named
        named = Named(module, name, tuple(fields))
        if not all(isinstance(text, str) for text in (module, name, *fields)):
            raise ValueError("bad named tuple")
    branch = Branch(
        tuple(from_json(child, depth + 1) for child in children),
        None if keys is None else tuple(keys),
        named,
        positional=positional,
    )
    labels = branch.labels
    if not all(isinstance(label, str | int) for label in labels):
        raise ValueError("bad keys")
    if not len(labels) == len(set(labels)) == len(children):
        raise ValueError("bad keys")
    if positional is not None and (depth or not _is_call(branch, positional)):
        raise ValueError("bad arguments")
    return branch


def _is_call(branch: Branch, positional: Any) -> bool:
    if branch.keys is None or branch.named or type(positional) is not int:
        return False
    if not 0 <= positional <= len(branch.keys):
        return False
    positions = branch.keys[:positional] == tuple(range(positional))
    return positions and all(isinstance(key, str) for key in keywords(branch))
