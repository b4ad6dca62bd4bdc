"""How an update reaches a NumPy model: each weight as the kind of value that it replaces.

Weights travel as NumPy arrays. JAX would compile a model again if such an array took the place of a
Python number, and would copy it to its device at every call.
"""

import contextlib
import copy
import sys
from typing import Any

import numpy as np

from .._nested import flatten_own, with_leaves


def load(holder: Any, state: dict[str, Any]) -> None:
    """Call `load_state_dict` with all the weights. If it raises, put the old ones back."""
    before = _copy(holder.state_dict())
    own = flatten_own(before)
    leaves = {key: _copy_like(own.get(key), value) for key, value in state.items()}
    try:
        holder.load_state_dict(with_leaves(_copy(before), leaves))
    except Exception:
        with contextlib.suppress(Exception):
            holder.load_state_dict(before)
        raise


def _is_jax_array(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def _copy(tree: Any) -> Any:
    """JAX's arrays never change, so they need no copy."""
    unchanging = {id(leaf): leaf for leaf in flatten_own(tree).values() if _is_jax_array(leaf)}
    return copy.deepcopy(tree, unchanging)


def _copy_like(old: Any, new: Any) -> Any:
    if not isinstance(new, np.ndarray):
        return new
    if type(old) in (bool, int, float, complex, list):
        return new.tolist()
    if isinstance(old, np.generic):
        return new.copy()[()]
    if not _is_jax_array(old):
        return new.copy()
    if old.weak_type:  # as `jnp.array(0.5)` is. Only an operation on the old array keeps that.
        return old.at[...].set(new.copy())
    return sys.modules["jax"].device_put(new.copy(), old.sharding if old.committed else None)
