"""How each library resets and steps one environment. This runs in a worker, and imports no torch.

`reset` and `step` write the environment's row, and return what else its owner must be told.
"""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy import ndarray

from ._memory import Array
from ._spaces import Layout, Rows


class Rules:
    same_step = True  # whether the step that ends an episode also starts the next

    def __init__(self) -> None:
        self.envs: dict[int, Any] = {}
        self.observations: dict[int, Any] = {}  # the latest, as the environments returned them
        self.ended: set[int] = set()  # those whose episode is over, and which wait for a reset
        self.lost: set[int] = set()  # those that replace a dead worker's, and have not said so
        self.pickled: dict[int, list[Any]] = {}  # for the next reply: leaves with no fixed shape
        self.rewards: dict[int, Array] = {}  # and rewards that are arrays
        self.has_stepped = False

    def build(self, make: Callable[[], Any]) -> Any:
        return make()

    def bind(self, layout: Layout, rows: Rows) -> None:
        self._tree, self._leaves = layout.observation, rows.leaves
        self._rewards = rows.rewards
        self._terminated, self._truncated = rows.terminated, rows.truncated
        # An observation that is one array, of the right shape and dtype, needs only a copy.
        self._array: Any = rows.leaves[0] if type(self._tree.nesting) is int else None
        self._shape = None if self._array is None else self._array.shape[1:]
        self._views = {} if self._array is None else {i: self._array[i, ...] for i in self.envs}
        self._dtype = None if self._array is None else self._array.dtype

    def take_over(self, observations: dict[int, Any], ended: set[int]) -> None:
        self.observations, self.lost = observations, set(observations)
        self.ended = set() if self.same_step else ended

    def reset(self, index: int, arguments: dict[str, Any] | None) -> Any:
        raise NotImplementedError

    def step(self, index: int, action: Any) -> Any:
        raise NotImplementedError

    def _write_leaf(self, array: Array, index: int, leaf: Any, path: tuple[Any, ...]) -> None:
        raise NotImplementedError

    def _note_rewards(self, index: int, reward: Any) -> None:
        """Deal with a reward that did not go into its row, such as one for each objective."""
        rewards = np.array(reward, self._rewards.dtype)
        if rewards.size == 1:
            self._rewards[index] = rewards.item()
        else:
            self.rewards[index] = rewards

    def _observe(self, index: int, observation: Any) -> None:
        self.observations[index] = observation
        if (
            type(observation) is ndarray
            and observation.dtype == self._dtype
            and observation.shape == self._shape
        ):
            self._views[index][...] = observation
            return
        leaves, tree = self._leaves, self._tree
        for array, leaf, path in zip(leaves, tree.split(observation), tree.paths, strict=True):
            if array is None:
                self.pickled.setdefault(index, []).append(leaf)
            else:
                self._write_leaf(array, index, leaf, path)

    def _start(self, index: int, arguments: dict[str, Any]) -> Any:
        """Reset, and return the info."""
        observation, info = self.envs[index].reset(**arguments)
        self._rewards[index] = self._terminated[index] = self._truncated[index] = False
        self.ended.discard(index)
        self._observe(index, observation)
        if index in self.lost:
            self.lost.remove(index)
            return {**info, "restarted": True}
        return info

    def _cut_short(self, index: int) -> tuple[Any, ...]:
        """Return what stands for the step of an environment that was lost."""
        self.lost.remove(index)
        return self.observations[index], 0.0, False, True, {"restarted": True}


class GymnasiumRules(Rules):
    """`SyncVectorEnv`'s. A report is the infos to add for the environment, or None."""

    def __init__(self, mode: gymnasium.vector.AutoresetMode) -> None:
        super().__init__()
        self.same_step = mode is gymnasium.vector.AutoresetMode.SAME_STEP
        self._disabled = mode is gymnasium.vector.AutoresetMode.DISABLED

    def _write_leaf(self, array: Array, index: int, leaf: Any, path: tuple[Any, ...]) -> None:
        leaf = np.asarray(leaf)
        if leaf.shape != array.shape[1:]:
            raise ValueError(f"{_name(path)}: expected shape {array.shape[1:]}, got {leaf.shape}")
        _store(array[index, ...], leaf, "same_kind", path)

    def reset(self, index: int, arguments: dict[str, Any] | None) -> Any:
        if arguments is None:  # it is outside the mask, and the caller may have written on its row
            if index not in self.observations:
                raise ValueError("reset_mask leaves out an environment that was never reset")
            return self._observe(index, self.observations[index])
        info = self._start(index, arguments)
        return (info,) if len(info) else None

    def step(self, index: int, action: Any) -> Any:
        if index in self.ended:
            if self._disabled:
                raise AssertionError("its episode is over, and autoreset is disabled: reset it")
            return self.reset(index, {})
        if was_lost := index in self.lost:
            result = self._cut_short(index)
        else:
            result, self.has_stepped = self.envs[index].step(action), True
        observation, reward, terminated, truncated, info = result
        try:
            self._rewards[index] = reward
        except (TypeError, ValueError):
            self._note_rewards(index, reward)
        self._terminated[index], self._truncated[index] = terminated, truncated
        if terminated or truncated:
            if self.same_step:
                final = {"final_obs": observation, "final_info": {} if was_lost else _frozen(info)}
                observation, first = self.envs[index].reset()
                self._observe(index, observation)
                return (final, first, info) if was_lost else (final, first)
            self.ended.add(index)
        self._observe(index, observation)
        return (info,) if len(info) else None


def _name(path: tuple[Any, ...]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def _store(row: Array, leaf: Array, casting: Any, path: tuple[Any, ...]) -> None:
    """Cast a leaf into its row. A float may be rounded, but nothing may wrap around or overflow."""
    if leaf.dtype == row.dtype:
        row[...] = leaf
        return
    try:
        with np.errstate(over="raise", invalid="ignore"):
            np.copyto(row, leaf, casting)
        fits = row.dtype.kind not in "iu" or bool((row == leaf).all() or _is_rounded(row, leaf))
    except FloatingPointError:
        fits = False
    if not fits:
        raise ValueError(
            f"{_name(path)}: the space's dtype, {row.dtype}, cannot hold these {leaf.dtype} "
            f"values, from {leaf.min()} to {leaf.max()}"
        )


def _is_rounded(row: Array, leaf: Array) -> bool:
    return leaf.dtype.kind in "fO" and bool((row == np.trunc(leaf.astype(float))).all())


def _frozen(info: Any) -> Any:
    """Copy as much of an info as batching it does, before a reset can change it."""
    if isinstance(info, dict):
        return {key: _frozen(value) for key, value in info.items()}
    return info.copy() if isinstance(info, ndarray) else info


class BaselinesRules(Rules):
    """`DummyVecEnv`'s. A report is the step's info and the reset's, or None if they say nothing."""

    def build(self, make: Callable[[], Any]) -> Any:
        if isinstance(env := make(), gymnasium.Env):
            return env
        from stable_baselines3.common.vec_env.patch_gym import _patch_env

        return _patch_env(env)

    def _write_leaf(self, array: Array, index: int, leaf: Any, path: tuple[Any, ...]) -> None:
        _store(array[index, ...], np.asarray(leaf), "unsafe", path)

    def reset(self, index: int, arguments: dict[str, Any] | None) -> Any:
        return None, self._start(index, arguments or {})

    def step(self, index: int, action: Any) -> Any:
        if index in self.lost:
            result = self._cut_short(index)
        else:
            result, self.has_stepped = self.envs[index].step(action), True
        observation, reward, terminated, truncated, info = result
        try:
            self._rewards[index] = reward
        except (TypeError, ValueError):
            self._note_rewards(index, reward)
        self._terminated[index], self._truncated[index] = terminated, truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        first = None
        if terminated or truncated:
            info["terminal_observation"] = observation
            observation, first = self.envs[index].reset()
        self._observe(index, observation)
        is_usual = type(info) is dict and len(info) == 1 and truncated is False and first is None
        return None if is_usual else (info, first)
