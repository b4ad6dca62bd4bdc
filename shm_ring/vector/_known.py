"""Which environments are known to keep all their state to themselves, and so may share a process.

They are Gymnasium's and ALE's, under Gymnasium's and Stable-Baselines3's wrappers, with nothing of
the user's inside. Any other may use a global generator, a class's attribute or a library that
allows one instance.
"""

import gc
import types
from typing import Any

import gymnasium
import numpy as np

_MAKERS_OF_ENVS = {"gymnasium", "ale_py"}
_PACKAGES = _MAKERS_OF_ENVS | {
    *("stable_baselines3", "Box2D", "mujoco", "numpy"),
    *("builtins", "collections", "functools", "pathlib", "csv", "_csv", "_io", "encodings"),
    "_thread",
}
_MOST_OBJECTS = 200_000


def keeps_to_itself(env: Any) -> bool:
    core = getattr(env, "unwrapped", env)
    if _package(type(core)) not in _MAKERS_OF_ENVS or core.render_mode == "human":
        return False  # a process has one window
    seen, unvisited = set(), [env]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if len(seen) > _MOST_OBJECTS or not _is_known(value):
            return False
        unvisited += _parts(value)
    return True


def _package(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _is_known(value: Any) -> bool:
    if isinstance(value, type | types.FunctionType):
        return _package(value) in _PACKAGES
    if isinstance(value, np.random.RandomState | gymnasium.wrappers.HumanRendering):
        return False  # np.random's functions are methods of the one that the process has
    return _package(type(value)) in _PACKAGES


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):
        return [value.__closure__, value.__defaults__]
    if isinstance(value, type | types.ModuleType | gymnasium.envs.registration.EnvSpec):
        return []
    if _package(type(value)) == "numpy":
        return [getattr(value, "__self__", None), getattr(value, "pyfunc", None)]
    return gc.get_referents(value)
