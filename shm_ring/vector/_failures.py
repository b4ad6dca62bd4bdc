"""Naming the environment that an exception concerns."""

from collections.abc import Iterable

from .._objects.errors import Failure, force_attribute


def name_envs(ids: Iterable[int]) -> str:
    numbers = [str(index) for index in sorted(ids)]
    return f"environment{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def blame(error: BaseException, index: int, detail: str = "") -> BaseException:
    """Name the environment in a note, and also in the message where that is plain text."""
    plain = type(error).__str__ in (BaseException.__str__, AttributeError.__str__)
    if plain and len(error.args) == 1 and isinstance(error.args[0], str):
        force_attribute(error, "args", (f"{error.args[0]} (in environment {index})",))
    note = f"This concerns environment {index}.{detail}"
    force_attribute(error, "__notes__", [*getattr(error, "__notes__", ()), note])
    return error


def revive(failure: Failure, index: int) -> BaseException:
    return blame(failure.rebuild(), index, f" In its worker:\n{failure.trace}")
