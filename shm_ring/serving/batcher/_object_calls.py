"""Calls whose replies are objects, and perhaps their requests too.

An object that cannot be pickled or unpickled fails its own request, and the batch goes on.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from ... import _core
from ..._errors import SpecError
from ..._objects import references
from ..._objects.errors import describe
from ..._records.spec import OBJECT_REPLY, Field, Spec
from .._config import Method
from ..backends._protocol import Backend
from ..checking import Summaries
from ._forward import Forward


class ObjectCall:
    """A `Call` of a method that takes a list of objects. It has no example, so no dry run."""

    memory = None
    reply = OBJECT_REPLY

    def __init__(self, backend: Backend, model: Any, method: Method) -> None:
        self.number, self.inputs = method.number, method.request.spec.fields
        self.filler: list[Any] = [None]
        self._function = backend.method(model, method.name) if method.name else model

    def __call__(self, columns: Sequence[Any], rows: int, length: int) -> list[Any]:
        requests, failures = _unpickle(columns[0])
        # A descriptor or a shared tensor can be claimed only once.
        received = references.received
        claimed = received.pop(threading.get_native_id(), None) if received else None
        count = len(requests)  # the model may empty the list
        try:
            replies = _pack(_as_replies(self._function(requests), count)) if count else []
        except Exception:
            if claimed and rows > 1:  # the batch's halves run again
                references.kept.update(claimed)
            raise
        for row, text in failures:
            replies.insert(row, text)
        return [replies]


class ObjectReplies(Forward):
    """A `Forward` for `returns=object`. The check of batching sees a summary of each reply."""

    _summaries: Summaries

    def __call__(self, columns: Sequence[Any], rows: int, length: int) -> list[Any]:
        return [_pack(super().__call__(columns, rows, length)[0])]

    @property
    def output_fields(self) -> list[Field]:
        return self._summaries.fields

    def run_on_values(self, columns: Sequence[Any], rows: int, length: int) -> list[Any]:
        return self._summaries.of(super().run_on_values(columns, rows, length)[0])

    def _learn(self, rows: int, length: int | None) -> Spec:
        columns, size = self._padded(self._examples(rows, length), rows)
        self._summaries = Summaries(_as_replies(self._call_model(columns)[0], size)[0])
        return OBJECT_REPLY

    def _new_checker(self) -> "_Counter":
        return _Counter()

    def _try_size(self, columns: Sequence[Any], rows: int, length: int) -> None:
        """A reply that is pickled may hold on to something until it is received."""
        super().__call__(columns, rows, length)


class _Counter:
    def check(self, value: Any, rows: int, length: int) -> list[Any]:
        return [_as_replies(value, rows)]


def _as_replies(output: Any, count: int) -> list[Any]:
    if type(output) is list:
        replies = output
    elif isinstance(output, str | bytes | Mapping | Set) or not isinstance(output, Iterable):
        raise SpecError(
            "the model must return a list with one reply for each request, "
            f"got {type(output).__name__}"
        )
    else:
        replies = list(output)
    if len(replies) != count:
        raise SpecError(
            f"the model must return one reply for each request: it got {count} and "
            f"returned {len(replies)}"
        )
    return replies


def _unpickle(parcels: list[Any]) -> tuple[list[Any], list[tuple[int, str]]]:
    """Return the requests, and the row and the error of each that is not among them."""
    requests, failures = [], []
    for row, pieces in enumerate(parcels):
        if isinstance(pieces, str):
            failures.append((row, pieces))
            continue
        try:
            requests.append(_core.unpack_object(pieces))
        except (Exception, SystemExit) as error:  # it may import a script
            failures.append((row, _text("the request cannot be unpickled", error)))
    return requests, failures


def _pack(replies: list[Any]) -> list[Any]:
    packed: list[Any] = []
    for reply in replies:
        try:
            packed.append(_core.pack_object(reply))
        except Exception as error:
            packed.append(_text("the reply cannot be pickled", error))
    return packed


def _text(what: str, error: BaseException) -> str:
    return f"{what}: {describe(error).decode(errors='replace')}"
