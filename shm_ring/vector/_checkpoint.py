"""With `restart=True`, what the owner keeps for the successor of a worker.

That is a copy of the last results, as a worker may die in mid-row, and each attribute's last value.
"""

import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from ._spaces import Layout, Rows
from ._task import Task
from ._worker import RESET, Handover, Setting


class Checkpoint:
    def __init__(self, layout: Layout, rows: Rows) -> None:
        self._layout, self._rows = layout, rows
        self._leaves = [None if array is None else array.copy() for array in rows.leaves]
        self._pickled: dict[int, list[Any]] = {}
        self._ended = np.zeros(layout.count, bool)
        self._settings: list[dict[str, Setting]] = [{} for _ in range(layout.count)]

    def keep(self, task: Task, worker: int) -> None:
        if task.code < RESET:
            return
        rows = self._rows
        ids: Any = [index for index in task.shares[worker] if index not in task.failures]
        self._pickled |= {index: task.pickled[index] for index in ids if index in task.pickled}
        if ids and ids[-1] - ids[0] + 1 == len(ids):
            ids = slice(ids[0], ids[-1] + 1)  # one copy, and not two
        for kept, array in zip(self._leaves, rows.leaves, strict=True):
            if kept is not None and array is not None:
                kept[ids] = array[ids]
        self._ended[ids] = rows.terminated[ids] | rows.truncated[ids]

    def keep_settings(self, task: Task, worker: int) -> None:
        """For a SET_ATTR that the worker has answered."""
        for index, calls in zip(*pickle.loads(task.bodies[worker]), strict=True):
            if index not in task.failures:
                name, depth = task.values[index][0]
                self._settings[index].pop(name, None)  # so that they stay in the order of setting
                self._settings[index][name] = Setting(calls, depth)

    def hand_over(self, ids: Iterable[int]) -> Handover:
        observations = {}
        for index in ids:
            pickled = iter(self._pickled.get(index, ()))
            leaves = [
                next(pickled, None) if kept is None else kept[index].copy() for kept in self._leaves
            ]
            observations[index] = self._layout.observation.join(leaves)
        ended = {index for index in observations if self._ended[index]}
        settings = {index: list(self._settings[index].values()) for index in observations}
        return Handover(self._layout, observations, ended, settings)
