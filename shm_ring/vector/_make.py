"""`make_vec`: `gymnasium.make_vec`, on `VectorEnv`."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec, VectorizeMode

from .. import _checks
from ._env import VectorEnv

_Env: TypeAlias = gymnasium.Env[Any, Any]


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Callable[[_Env], _Env]] | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """Make a `VectorEnv` of a registered environment, as `gymnasium.make_vec` would.

    >>> envs = make_vec("CartPole-v1", 4)
    >>> envs.reset(seed=0)[0].shape
    (4, 4)
    >>> envs.close()

    Args:
        id: The environment's name, or its spec.
        num_envs: How many to make.
        vectorization_mode: Checked, and otherwise ignored: the result is always a `VectorEnv`.
        vector_kwargs: Arguments of `VectorEnv`, such as `autoreset_mode` or `workers`.
        wrappers: Functions that are applied to each environment, in order.
        kwargs: Arguments of `gymnasium.make`.
    """
    spec = copy.deepcopy(_spec_of(id))
    # The spec of a vector environment holds the arguments that made it.
    options, spec.kwargs = spec.kwargs, {}
    num_envs = _checks.count("num_envs", options.pop("num_envs", num_envs), 2**31)
    if mode := options.pop("vectorization_mode", vectorization_mode):
        VectorizeMode(mode)
    vector_kwargs = options.pop("vector_kwargs", vector_kwargs) or {}
    wrappers = options.pop("wrappers", wrappers) or []
    options |= kwargs
    if spec.entry_point is None:
        raise gymnasium.error.Error(f"{spec.id} has no entry point for a single environment")

    envs = VectorEnv([partial(_make, spec, options, wrappers)] * num_envs, **vector_kwargs)

    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs = options | {"vectorization_mode": VectorizeMode.ASYNC.value}
    if num_envs != 1:
        envs.spec.kwargs["num_envs"] = num_envs
    if vector_kwargs:
        envs.spec.kwargs["vector_kwargs"] = vector_kwargs
    if wrappers:
        envs.spec.kwargs["wrappers"] = wrappers
    return envs


def _spec_of(id: str | EnvSpec) -> EnvSpec:
    if isinstance(id, EnvSpec):
        return id
    if not isinstance(id, str):
        raise gymnasium.error.Error(f"id must be a str or an EnvSpec, not {type(id).__name__}")
    # The public `gymnasium.spec` takes neither "module:Name-v0" nor a name without its version.
    return registration._find_spec(id)


def _make(
    spec: EnvSpec, options: dict[str, Any], wrappers: Sequence[Callable[[_Env], _Env]]
) -> _Env:
    env = gymnasium.make(spec, **options)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
