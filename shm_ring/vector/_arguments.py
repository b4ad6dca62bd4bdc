"""Checks of `VectorEnv`'s arguments, with the error types that `AsyncVectorEnv` uses."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from .._checks import brief


def check_options(worker: Any, observation_mode: Any, max_concurrency: Any) -> None:
    if worker is not None:
        raise ValueError(
            "worker= is not supported, as there are no pipes for it to read: wrap the "
            "environments instead. For the number of processes, pass workers="
        )
    if isinstance(observation_mode, tuple) and len(observation_mode) == 2:
        if not all(isinstance(space, Space) for space in observation_mode):
            raise TypeError(f"observation_mode must hold spaces, got {brief(observation_mode)}")
    elif observation_mode not in ("same", "different"):
        raise ValueError(
            "observation_mode must be 'same', 'different' or (batched space, single space), "
            f"got {brief(observation_mode)}"
        )
    if max_concurrency is not None and not (
        isinstance(max_concurrency, numbers.Integral) and int(max_concurrency) > 0
    ):
        raise ValueError(
            f"max_concurrency must be None or a positive integer, got {brief(max_concurrency)}"
        )


def observation_spaces(mode: Any, spaces: list[Space[Any]]) -> tuple[Space[Any], Space[Any]]:
    """Return the batched space and the single one."""
    if mode == "same":
        require_equal(
            "observation", spaces, ". For other bounds, pass observation_mode='different'"
        )
        return batch_space(spaces[0], len(spaces)), spaces[0]
    single = spaces[0] if mode == "different" else mode[1]
    for index, space in enumerate(spaces):
        if not is_space_dtype_shape_equiv(space, single):
            raise RuntimeError(
                f"environment {index}'s observation space is {space}, which differs in shape or "
                f"dtype from {single}"
            )
    return batch_differing_spaces(spaces) if mode == "different" else mode[0], single


def require_equal(kind: str, spaces: list[Space[Any]], hint: str = "") -> None:
    for index, space in enumerate(spaces):
        if space is not spaces[0] and space != spaces[0]:
            raise RuntimeError(
                f"environment {index}'s {kind} space is {space}, but the first one's is "
                f"{spaces[0]}{hint}"
            )


def resets(count: int, seed: Any, options: dict[str, Any] | None) -> list[dict[str, Any] | None]:
    """Return the arguments of each environment's `reset`, or None if it is outside the mask."""
    if seed is None:
        seed = [None] * count
    elif isinstance(seed, numbers.Integral):
        seed = range(int(seed), int(seed) + count)
    if len(seed) != count:
        raise ValueError(f"expected {count} seeds, one for each environment, got {len(seed)}")
    mask: Any = [True] * count
    if options is not None and "reset_mask" in options:
        # Gymnasium's take it out of the caller's dict, and its wrappers act on what is left.
        mask = options.pop("reset_mask")
        if not isinstance(mask, np.ndarray):
            raise TypeError(f"reset_mask must be a NumPy array, got {brief(mask)}")
        if mask.shape != (count,):
            raise ValueError(f"reset_mask must have shape ({count},), got {mask.shape}")
        if mask.dtype != bool:
            raise TypeError(f"reset_mask must have dtype bool, got {mask.dtype}")
        if not mask.any():
            raise ValueError("reset_mask must be True for at least one environment")
    return [
        {"seed": int(own) if isinstance(own, np.integer) else own, "options": options}
        if chosen
        else None
        for own, chosen in zip(seed, mask, strict=True)
    ]


def env_ids(count: int, given: Sequence[int] | Any) -> list[int]:
    array = np.asarray(given)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"env_ids must be a sequence of integers, got {brief(given)}")
    ids: list[int] = array.tolist()
    if ids and not 0 <= min(ids) <= max(ids) < count:
        raise ValueError(f"env_ids must be from 0 to {count - 1}, got {brief(ids)}")
    if len(set(ids)) < len(ids):
        raise ValueError(f"env_ids names an environment twice: {brief(ids)}")
    return ids
