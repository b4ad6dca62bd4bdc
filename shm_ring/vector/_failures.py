"""An environment's exception, on its way from a worker to the caller."""

import contextlib
import pickle
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, cast

from .._errors import RemoteError
from ._pickling import dumps_to_owner


def name_envs(ids: Iterable[int]) -> str:
    numbers = [str(index) for index in sorted(ids)]
    return f"environment{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def blame(error: BaseException, index: int, detail: str = "") -> BaseException:
    """Name the environment in a note, and also in the message where that is plain text."""
    plain = type(error).__str__ in (BaseException.__str__, AttributeError.__str__)
    if plain and len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} (in environment {index})",)
    error.add_note(f"This concerns environment {index}.{detail}")
    return error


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
        try:
            message = str(error)
        except Exception:
            message = type(error).__name__
        attributes = {name: _try_dumps(value) for name, value in vars(error).items()}
        whole, kind, args = map(_try_dumps, (error, type(error), error.args))
        group = None
        if isinstance(error, BaseExceptionGroup):
            group = error.message, [cls.of(member) for member in error.exceptions]
        return cls(whole, kind, args, attributes, group, message, trace)

    def revive(self, index: int) -> BaseException:
        return blame(self._rebuild(), index, f" In its worker:\n{self.trace}")

    def _rebuild(self) -> BaseException:
        kind = _try_loads(self.kind)
        whole: BaseException = _try_loads(self.whole)
        if self._reads_the_same(whole, kind):
            return whole
        try:  # without its constructor, which may not take its own `args`
            if self.group:
                members = [member._rebuild() for member in self.group[1]]
                error = kind.__new__(kind, self.group[0], members)
            else:
                error = kind.__new__(kind)
                error.args = _try_loads(self.args) or (self.message,)
        except (TypeError, AttributeError):
            return RemoteError(self.message)
        vars(error).update({name: _try_loads(data) for name, data in self.attributes.items()})
        return cast(BaseException, error)

    def _reads_the_same(self, error: BaseException, kind: Any) -> bool:
        with contextlib.suppress(Exception):
            return type(error) is kind and str(error) == self.message
        return False


def _try_dumps(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return dumps_to_owner(value)
    return None


def _try_loads(data: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return data and pickle.loads(data)
