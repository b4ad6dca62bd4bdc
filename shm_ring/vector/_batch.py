"""For `VectorEnv` and `sb3.VecEnv`: batches of arguments become tasks, and rows become batches."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import concatenate, create_empty_array

from .._objects.code import dumps
from . import _worker
from ._checkpoint import Checkpoint
from ._engine import Engine
from ._failures import blame
from ._memory import Array
from ._spaces import Layout, Rows, are_columns, is_array, pack_column, read_space
from ._task import Command

_ByWorker = dict[int, list[int]]
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhilBHILefdFD"))


class EnvBatch:
    """`bind` must come before a reset or a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._runs = engine.runs
        self.worker_of = [number for number, run in self._runs.items() for _ in run]
        self.count = len(self.worker_of)
        self._slices = [(n, slice(run[0], run[-1] + 1)) for n, run in self._runs.items()]
        self.reward_rows: Array | None = None  # once a reward has been an array
        found, engine.described = engine.described, {}
        pickles = {data for description in found.values() for data in description[:2]}
        spaces = {data: pickle.loads(data) for data in pickles}
        self.observation_spaces = [spaces[found[index][0]] for index in range(self.count)]
        self.action_spaces = [spaces[found[index][1]] for index in range(self.count)]
        self.metadata, self.render_mode = found[0][2:]

    def bind(
        self,
        observation_space: Space[Any],
        reward: type,
        is_fixed: Callable[[Space[Any]], bool] = is_array,
        action_batch: Space[Any] | None = None,
    ) -> None:
        """Nested actions come as a value of `action_batch`, or else one for each environment."""
        self.tree, self._leaf_spaces = read_space(observation_space)
        self._action_tree, action_leaves = read_space(self.action_spaces[0])
        are_arrays = all(map(is_array, action_leaves))
        is_one_array = are_arrays and type(self._action_tree.nesting) is int
        self._takes_columns = is_one_array
        if are_arrays and not is_one_array and action_batch is not None:
            # Batching may sort a Dict's keys, and an environment sees them in the batch's order.
            self._action_tree, self._takes_columns = read_space(action_batch)[0], True
        fields = [
            (leaf.shape or (), np.dtype(leaf.dtype)) if is_fixed(leaf) else None
            for leaf in self._leaf_spaces
        ]
        shape = action_leaves[0].shape if is_one_array else None
        self._batch_shape = None if shape is None else (self.count, *shape)
        layout = Layout(self.count, self.tree, fields, np.dtype(reward), self._action_tree, shape)
        engine = self.engine
        self.rows = Rows(engine.file, layout)
        self.only_leaf = self.rows.leaves[0] if type(self.tree.nesting) is int else None
        engine.run(engine.for_all(_worker.BIND, layout))
        if engine.restart:
            engine.checkpoint = Checkpoint(layout, self.rows)

    def _share_out(self, ids: Sequence[int] | None) -> tuple[_ByWorker, _ByWorker]:
        """Return each worker's environments among `ids`, and their places in `ids`."""
        if ids is None:
            return self._runs, self._runs
        places: _ByWorker = {}
        for place in sorted(range(len(ids)), key=ids.__getitem__):
            places.setdefault(self.worker_of[ids[place]], []).append(place)
        return {number: [ids[place] for place in own] for number, own in places.items()}, places

    def command(self, code: int, arguments: list[Any], ids: list[int] | None = None) -> Command:
        shares, places = self._share_out(ids)
        if code != _worker.STEP:  # so that neighbours in a worker do not come to share an object
            arguments = _dumps_each(range(self.count) if ids is None else ids, arguments)
        bodies = {n: _dumps(shares[n], [arguments[p] for p in own]) for n, own in places.items()}
        return code, shares, bodies

    def step_command(
        self, actions: Any, iterate: Callable[[Any], Iterable[Any]], ids: list[int] | None = None
    ) -> Command:
        """`iterate` gives each environment's action, where the batch is not plain arrays."""
        if (
            ids is None
            and type(actions) is np.ndarray
            and actions.shape == self._batch_shape
            and actions.dtype in _PLAIN_DTYPES
        ):
            bodies = {}
            for number, run in self._slices:
                bodies[number] = actions[run].tobytes()
            return _worker.STEP_ARRAY + actions.dtype.num, self._runs, bodies
        count = self.count if ids is None else len(ids)
        try:
            leaves = self._action_tree.split(actions) if self._takes_columns else []
        except (LookupError, TypeError):  # `iterate` knows what to make of it
            leaves = []
        if are_columns(leaves, count):
            shares, places = self._share_out(ids)
            bodies = {
                number: pickle.dumps((shares[number], [pack_column(leaf[own]) for leaf in leaves]))
                for number, own in places.items()
            }
            return _worker.STEP_COLUMNS, shares, bodies
        each = list(iterate(actions))
        if len(each) != count:
            raise ValueError(f"expected {count} actions, one for each environment, got {len(each)}")
        return self.command(_worker.STEP, each, ids)

    def observations(
        self, pickled: dict[int, list[Any]], ids: Sequence[int], read: Callable[[Array], Any]
    ) -> Any:
        """Batch the observations of `ids`. `read` takes their rows from a shared array."""
        leaves, place = [], 0
        for array, space in zip(self.rows.leaves, self._leaf_spaces, strict=True):
            if array is None:
                items = [pickled[index][place] for index in ids]
                empty: Any = create_empty_array(space, len(ids))
                leaves.append(concatenate(space, items, empty))
                place += 1
            else:
                leaves.append(read(array))
        return self.tree.join(leaves)

    def rewards(self, arrays: dict[int, Array], ids: Sequence[int]) -> Array:
        """Return an array with a row for each environment, which is right for those in `ids`.

        `arrays` holds the rewards that are not numbers. A reset's reward of 0 fits any shape.
        """
        rows = self.reward_rows
        for index in ids if arrays or rows is not None else ():
            reward = arrays.get(index, self.rows.rewards[index])
            if rows is None:
                shape = arrays[min(arrays)].shape
                rows = np.zeros((self.count, *shape), self.rows.rewards.dtype)
            if reward.shape != rows.shape[1:] and (reward.shape or reward):
                text = f"reward: expected shape {rows.shape[1:]}, got {reward.shape}"
                raise blame(ValueError(text), index)
            rows[index] = reward
        self.reward_rows = rows
        return self.rows.rewards if rows is None else rows


def _dumps(ids: list[int], arguments: list[Any]) -> bytes:
    try:
        return dumps((ids, arguments))
    except Exception:
        _dumps_each(ids, arguments)
        raise


def _dumps_each(ids: Sequence[int], arguments: list[Any]) -> list[bytes]:
    pickles = {}
    for index, argument in zip(ids, arguments, strict=True):
        if id(argument) not in pickles:
            try:
                pickles[id(argument)] = dumps(argument)
            except Exception as error:
                raise blame(error, index, " What it is sent must pickle.") from None
    return [pickles[id(argument)] for argument in arguments]
