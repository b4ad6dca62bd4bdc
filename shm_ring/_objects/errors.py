"""An exception on its way from another process.

A `Failure` brings it back with its own type. A reply in a channel has little room, and may be read
from C, so it gets only the text, from `describe`, and raises `RemoteError`.
"""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from .. import _core
from .._errors import RemoteError


def _trace(error: BaseException) -> str:
    import traceback  # here, so that each actor is that much smaller

    return "".join(traceback.format_exception(error)).rstrip()


def describe(error: BaseException) -> bytes:
    """Return the traceback, with its middle cut out if it is too long for a reply."""
    import traceback

    if not isinstance(error, BaseException):
        raise TypeError(f"error must be an exception, got {type(error).__name__}")
    summary = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0][:500]
    text = f"{summary}\n\nIn the batcher:\n{_trace(error)}"
    data = text.replace("\0", "\\0").encode(errors="backslashreplace")
    half = _core.ERROR_BYTES // 2 - 8
    return data if len(data) <= 2 * half else data[:half] + b"\n[...]\n" + data[-half:]


def force_attribute(error: BaseException, name: str, value: Any) -> None:
    """Set it although the exception may be a frozen dataclass."""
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
        from .code import dumps_to_owner  # here, as a channel never needs it

        if (message := _or_none(str, error)) is None:
            message = type(error).__name__
        state: Any = object.__getstate__(error)
        named = vars(error) | (state[1] if isinstance(state, tuple) else {})  # with its slots
        attributes = {name: _or_none(dumps_to_owner, value) for name, value in named.items()}
        arguments = _builtin(type(error)).__reduce__(error)[1]  # an OSError's file is not in `args`
        whole, kind, args = (_or_none(dumps_to_owner, x) for x in (error, type(error), arguments))
        group = None
        if isinstance(error, BaseExceptionGroup):
            group = error.message, [cls.of(member) for member in error.exceptions]
        return cls(whole, kind, args, attributes, group, message, _trace(error))

    def rebuild(self) -> BaseException:
        """Return the exception. The caller says in a note where `trace` comes from."""
        kind = _or_none(pickle.loads, self.kind)
        whole: BaseException = _or_none(pickle.loads, self.whole)
        if type(whole) is kind and _or_none(str, whole) == self.message:
            return whole
        try:
            error = self._assemble(kind)
            if _or_none(str, error) is None:  # its text needs an attribute that did not pickle
                members = {"__str__": lambda _: self.message, "__module__": kind.__module__}
                error = self._assemble(type(kind.__name__, (kind,), members))
        except (TypeError, AttributeError):
            return RemoteError(self.message)
        return error

    def _assemble(self, kind: type) -> BaseException:
        """Without its constructor, which may not take its own `args`."""
        args = _or_none(pickle.loads, self.args) or (self.message,)
        if self.group:
            args = self.group[0], [member.rebuild() for member in self.group[1]]
        base = _builtin(kind)
        error: BaseException = base.__new__(kind, *args)
        base.__init__(error, *args)
        for name, data in self.attributes.items():
            force_attribute(error, name, _or_none(pickle.loads, data))
        return error


def _or_none(function: Callable[[Any], Any], value: Any) -> Any:
    with contextlib.suppress(Exception):
        return function(value)
    return None
