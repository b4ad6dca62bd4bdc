"""An environment's exception, on its way from a worker to the caller."""

import contextlib
import pickle
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from .._errors import RemoteError
from ._pickling import dumps_to_owner


def name_envs(ids: Iterable[int]) -> str:
    numbers = [str(index) for index in sorted(ids)]
    return f"environment{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def blame(error: BaseException, index: int, detail: str = "") -> BaseException:
    """Name the environment in a note, and also in the message where that is plain text."""
    plain = type(error).__str__ in (BaseException.__str__, AttributeError.__str__)
    if plain and len(error.args) == 1 and isinstance(error.args[0], str):
        _force(error, "args", (f"{error.args[0]} (in environment {index})",))
    note = f"This concerns environment {index}.{detail}"
    _force(error, "__notes__", [*getattr(error, "__notes__", ()), note])
    return error


def _force(error: BaseException, name: str, value: Any) -> None:
    """It may be a frozen dataclass."""
    BaseException.__setattr__(error, name, value)


def _builtin(kind: type) -> Any:
    return next(
        c for c in kind.__mro__ if c.__module__ == "builtins" and issubclass(c, BaseException)
    )


class Failure(NamedTuple):
    """Many exceptions do not survive pickling, so this holds what can stand in for one."""

    whole: bytes | None
    kind: bytes | None
    args: bytes | None
    attributes: dict[str, bytes | None]
    group: tuple[str, list[Any]] | None  # of an exception group: its message and its failures
    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        trace = "".join(traceback.format_exception(error)).rstrip()
        if (message := _try_str(error)) is None:
            message = type(error).__name__
        state: Any = object.__getstate__(error)
        named = vars(error) | (state[1] if isinstance(state, tuple) else {})  # with its slots
        attributes = {name: _try_dumps(value) for name, value in named.items()}
        arguments = _builtin(type(error)).__reduce__(error)[1]  # an OSError's file is not in `args`
        whole, kind, args = map(_try_dumps, (error, type(error), arguments))
        group = None
        if isinstance(error, BaseExceptionGroup):
            group = error.message, [cls.of(member) for member in error.exceptions]
        return cls(whole, kind, args, attributes, group, message, trace)

    def revive(self, index: int) -> BaseException:
        return blame(self._rebuild(), index, f" In its worker:\n{self.trace}")

    def _rebuild(self) -> BaseException:
        kind = _try_loads(self.kind)
        whole: BaseException = _try_loads(self.whole)
        if type(whole) is kind and _try_str(whole) == self.message:
            return whole
        try:
            error = self._assemble(kind)
            if _try_str(error) is None:  # its text needs an attribute that did not pickle
                members = {"__str__": lambda _: self.message, "__module__": kind.__module__}
                error = self._assemble(type(kind.__name__, (kind,), members))
        except (TypeError, AttributeError):
            return RemoteError(self.message)
        return error

    def _assemble(self, kind: type) -> BaseException:
        """Without its constructor, which may not take its own `args`."""
        args = _try_loads(self.args) or (self.message,)
        if self.group:
            args = self.group[0], [member._rebuild() for member in self.group[1]]
        base = _builtin(kind)
        error: BaseException = base.__new__(kind, *args)
        base.__init__(error, *args)
        for name, data in self.attributes.items():
            _force(error, name, _try_loads(data))
        return error


def _try_str(error: BaseException) -> str | None:
    with contextlib.suppress(Exception):
        return str(error)
    return None


def _try_dumps(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return dumps_to_owner(value)
    return None


def _try_loads(data: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return data and pickle.loads(data)
