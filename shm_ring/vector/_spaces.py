"""Values of a Gymnasium space as a flat list of leaves, and batches of them as plain memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate

from ._memory import Array, Field, SharedFile

Column = tuple[str, tuple[int, ...], bytes]  # a dtype, a shape, and the data


def _batches_as(space: Space[Any], kind: type) -> bool:
    """A subclass that registers a batching of its own does not count."""
    return concatenate.dispatch(type(space)) is concatenate.dispatch(kind)


def is_array(space: Space[Any]) -> bool:
    return _batches_as(space, spaces.Box)


def _nest(space: Any, path: tuple[Any, ...], found: list[tuple[tuple[Any, ...], Any]]) -> Any:
    if _batches_as(space, spaces.Dict):
        return {key: _nest(part, (*path, key), found) for key, part in space.spaces.items()}
    if _batches_as(space, spaces.Tuple):
        return tuple(_nest(part, (*path, key), found) for key, part in enumerate(space.spaces))
    found.append((path, space))
    return len(found) - 1


def _fill(nesting: Any, leaves: Sequence[Any]) -> Any:
    if type(nesting) is int:
        return leaves[nesting]
    if type(nesting) is dict:
        return {key: _fill(part, leaves) for key, part in nesting.items()}
    return tuple(_fill(part, leaves) for part in nesting)


class Tree(NamedTuple):
    """How a space nests. It holds no space, so it is small and always pickles."""

    nesting: Any  # dicts and tuples of leaf numbers
    paths: list[tuple[Any, ...]]

    def split(self, value: Any) -> list[Any]:
        leaves = []
        for path in self.paths:
            leaf = value
            for key in path:
                leaf = leaf[key]
            leaves.append(leaf)
        return leaves

    def join(self, leaves: Sequence[Any]) -> Any:
        return _fill(self.nesting, leaves)


def read_space(space: Space[Any]) -> tuple[Tree, list[Space[Any]]]:
    found: list[tuple[tuple[Any, ...], Any]] = []
    nesting = _nest(space, (), found)
    return Tree(nesting, [path for path, _ in found]), [leaf for _, leaf in found]


class Layout(NamedTuple):
    count: int  # type: ignore[assignment]
    observation: Tree
    fields: list[Field | None]  # for each leaf of an observation; None if it travels pickled
    reward: np.dtype[Any]
    action: Tree
    action_shape: tuple[int, ...] | None  # if an action is one array


class Rows:
    """The latest result of every environment. A row is its worker's while a task is open on it."""

    def __init__(self, file: SharedFile, layout: Layout) -> None:
        # As three arrays, these would share a few cache lines that every worker writes at once.
        outcome = np.dtype(
            [("reward", layout.reward.str), ("ended", bool), ("cut", bool)], align=True
        )
        # A dtype that was pickled is a copy, and NumPy is quicker with the original.
        fields = [(shape, np.dtype(dtype.str)) for shape, dtype in filter(None, layout.fields)]
        outcomes, *arrays = file.rows(layout.count, [((), outcome), *fields])
        self.rewards, self.terminated, self.truncated = (
            outcomes[key] for key in outcome.names or ()
        )
        remaining = iter(arrays)
        self.leaves: list[Array | None] = [field and next(remaining) for field in layout.fields]


def are_columns(leaves: Sequence[Any], count: int) -> bool:
    """Say whether these are plain arrays with a row for each of `count` environments."""
    for leaf in leaves:
        if type(leaf) is not np.ndarray or leaf.dtype.kind not in "biufc":
            return False
        if leaf.shape[:1] != (count,):
            return False
    return bool(leaves)


def pack_column(array: Array) -> Column:
    dtype = array.dtype
    return dtype.char if dtype.isnative else dtype.str, array.shape, array.tobytes()


def unpack_actions(tree: Tree, columns: Iterable[Column]) -> Iterator[Any]:
    """Each step's actions have memory of their own, so an environment may keep or change them."""
    arrays = [np.ndarray(shape, dtype, bytearray(data)) for dtype, shape, data in columns]
    if type(tree.nesting) is int:
        return iter(arrays[0])
    return map(tree.join, zip(*arrays, strict=True))
