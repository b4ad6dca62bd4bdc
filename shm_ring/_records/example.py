"""Reading an example: the spec that it describes, and its values."""

import reprlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._errors import SpecError
from . import tree as _tree
from .call import Args as Args
from .call import Ragged as Ragged
from .convert import NUMERIC, as_array, convert, is_tensor
from .ragged import check_room
from .spec import NO_ARGUMENTS, Field, Spec


class Example(NamedTuple):
    spec: Spec
    values: list[Any]  # an array for each field, or for a ragged one its item; or a text


def read_example(
    argument: str, example: Any, *, allow_none: bool = False, call: bool = False
) -> Example:
    """Describe `example`, or raise a SpecError that names the argument it came as.

    With `allow_none`, a None in a dict or tuple stands for itself, and takes no field. With `call`,
    it may be an Args, and have Ragged fields.
    """
    if call and isinstance(example, Args) and not example.args and not example.kwargs:
        return Example(NO_ARGUMENTS, [np.empty(0, np.uint8)])
    reader = _Reader(allow_none, call)
    try:
        tree = reader.read_root(example)
        if not reader.fields:
            raise SpecError("it has no fields")
    except SpecError as error:
        raise SpecError(f"{argument}: {error}") from None
    return Example(Spec(tree, tuple(reader.fields)), reader.values)


class _Reader:
    def __init__(self, allow_none: bool, call: bool) -> None:
        self.call = call
        self.allow_none = allow_none
        self.fields: list[Field] = []
        self.values: list[Any] = []
        self.branches = 0

    def read_root(self, value: Any) -> _tree.Tree:
        if not (self.call and isinstance(value, Args)):
            return self.read(value, "", 0)
        if "timeout" in value.kwargs:
            raise SpecError("the keyword 'timeout' is the client's own, so Args cannot have it")
        tree = self.read(dict(enumerate(value.args)) | value.kwargs, "", 0)
        return tree and tree._replace(positional=len(value.args))

    def read(self, value: Any, path: str, depth: int) -> _tree.Tree:
        value = _unwrap_space(value, path)
        if isinstance(value, Args) or (isinstance(value, Ragged) and not self.call):
            what = "a whole request" if isinstance(value, Args) else "a field of a call"
            raise SpecError(f"{_tree.where(path)}: {type(value).__name__} can only be {what}")
        if isinstance(value, Ragged):
            self.read_ragged(value, path)
            return None
        if value is None and self.allow_none:
            return _tree.NONE
        if self.call and type(value) in (str, bytes):
            raise SpecError(
                f"{_tree.where(path)}: for text, the example is "
                f"Ragged({type(value).__name__}, max=...), with the most bytes that it can have"
            )
        if not isinstance(value, Mapping | tuple):
            self.read_field(value, path)
            return None
        self.branches += 1
        if depth >= _tree.MAX_DEPTH:
            raise SpecError(f"it is nested deeper than the limit of {_tree.MAX_DEPTH}")
        if self.branches > _tree.MAX_BRANCHES:
            raise SpecError(f"it has more dicts and tuples than the limit of {_tree.MAX_BRANCHES}")
        if len(value) > _tree.MAX_BRANCHES:
            raise SpecError(f"it has more fields than the limit of {_core.MAX_FIELDS}")
        items = list(value.values() if isinstance(value, Mapping) else value)
        branch = _tree.Branch((None,) * len(items))
        if isinstance(value, Mapping):
            branch = branch._replace(keys=tuple(_plain_key(key, path) for key in value))
        elif hasattr(value, "_fields") and hasattr(value, "_make"):
            branch = branch._replace(named=_tree.remember(type(value)))
        children = (
            self.read(item, _tree.join(path, label), depth + 1)
            for label, item in zip(branch.labels, items, strict=True)
        )
        return branch._replace(children=tuple(children))

    def read_ragged(self, ragged: Ragged, path: str) -> None:
        if ragged.item is str or ragged.item is bytes:
            self.read_field(np.uint8(0), path)
            self.fields[-1] = self.fields[-1]._replace(ragged=ragged.item.__name__, max=ragged.max)
            self.values[-1] = "a" if ragged.item is str else b"a"
            return
        item = _unwrap_space(ragged.item, path)
        if isinstance(item, Mapping | tuple | Ragged | Args | type):
            raise SpecError(
                f"{_tree.where(path)}: the item of a Ragged is a scalar, an array, str or bytes; "
                f"got {reprlib.repr(item)}"
            )
        self.read_field(item, path)
        field = self.fields[-1]
        try:
            pad = convert(path, as_array(path, ragged.pad), field.dtype)
        except SpecError as error:
            raise SpecError(f"pad= of {error}") from None
        if pad.ndim:
            raise SpecError(f"pad= of {_tree.where(path)}: expected a scalar, got {pad.shape}")
        self.fields[-1] = field._replace(ragged="array", max=ragged.max, pad=pad[()])
        check_room(self.fields[-1], 2, "lower its max=")  # a server's dry runs have two rows

    def read_field(self, value: Any, path: str) -> None:
        if len(self.fields) == _core.MAX_FIELDS:
            raise SpecError(f"it has more fields than the limit of {_core.MAX_FIELDS}")
        if not path.isprintable() or len(path.encode()) > _core.MAX_FIELD_NAME:
            raise SpecError(
                f"field {reprlib.repr(path)}: a name must be printable, and at most "
                f"{_core.MAX_FIELD_NAME} bytes"
            )
        if is_tensor(value) and "bfloat16" in str(value.dtype):
            raise SpecError(f"{_tree.where(path)}: NumPy has no bfloat16; use float32")
        dtype = value.dtype if isinstance(value, np.ndarray) else None
        array = as_array(path, value) if dtype is None else np.asarray(value)
        if array.dtype.kind not in NUMERIC:
            raise SpecError(
                f"{_tree.where(path)}: expected a numeric or bool dtype, got {array.dtype}"
            )
        if array.ndim > _core.MAX_DIMENSIONS:
            raise SpecError(
                f"{_tree.where(path)}: more dimensions than the limit of {_core.MAX_DIMENSIONS}"
            )
        native = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
        self.fields.append(Field(path, native, array.shape))
        self.values.append(array.astype(native, copy=False))


def _plain_key(key: Any, path: str) -> _tree.Key:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int | np.integer):
        return int(key)
    raise SpecError(
        f"{_tree.where(path)}: a key must be a string or an integer, got {reprlib.repr(key)}"
    )


def _unwrap_space(value: Any, path: str) -> Any:
    """Stand a member in for a Gymnasium space, without drawing from its random generator."""
    spaces = sys.modules.get("gymnasium.spaces")
    if spaces is None or not isinstance(value, spaces.Space):
        return value
    if isinstance(value, spaces.Dict | spaces.Tuple):
        return value.spaces
    if isinstance(value, spaces.Box):
        return np.clip(np.zeros(value.shape, value.dtype), value.low, value.high)
    if isinstance(value, spaces.Discrete | spaces.MultiDiscrete):
        return np.asarray(value.start, value.dtype)
    if isinstance(value, spaces.MultiBinary):
        return np.zeros(value.shape, value.dtype)
    raise SpecError(f"{_tree.where(path)}: a {type(value).__name__} space has no fixed size")
