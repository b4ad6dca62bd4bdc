"""What is asked of an environment. It is here so that a worker need not import SB3 and torch."""

from typing import Any

import gymnasium


def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


def call_method(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def get_attr(env: Any, name: str) -> Any:
    return env.get_wrapper_attr(name)


def has_attr(env: Any, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def set_attr(env: Any, name: str, value: Any) -> tuple[str, int]:
    """Return the name, and how many wrappers lie around the one that took the value."""
    env.set_wrapper_attr(name, value)
    depth = 0
    while isinstance(env, gymnasium.Wrapper) and not hasattr(env, name):
        env, depth = env.env, depth + 1
    return name, depth


def set_outer_attr(env: Any, name: str, value: Any) -> tuple[str, int]:
    """The same, where the outermost wrapper always takes it."""
    setattr(env, name, value)
    return name, 0
