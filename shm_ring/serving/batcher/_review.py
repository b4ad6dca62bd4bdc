"""What some servers must do between gathering a batch and running it."""

from collections.abc import Sequence
from typing import Any

from ..._records.convert import Array
from ..backends._host import head
from ..backends._protocol import Backend
from ._batching import BatchingRules
from ._forward import Forward


class Review:
    """Catches up with weights that are followed, and shows real rows to a check that needs them."""

    def __init__(self, backend: Backend, rules: BatchingRules) -> None:
        self._backend, self._rules = backend, rules
        self._changes = 0

    def is_needed(self) -> bool:
        return bool(self._backend.follower or self._rules.unchecked)

    def is_behind(self) -> bool:
        follower = self._backend.follower
        return follower is not None and follower.is_behind()

    def catch_up(self) -> bool:
        """Say whether a rule became stricter, so that a gathered batch has to be split."""
        assert self._backend.follower
        has_tightened = False
        if self._backend.follower.catch_up():
            self._changes += 1
            has_tightened = self._rules.is_due(self._changes) and self._rules.check_again()
        self._backend.synchronize()
        return has_tightened

    def wants_rows(self, call: Forward) -> bool:
        return call in self._rules.unchecked

    def note(
        self,
        call: Forward,
        gathered: list[Array | None],
        texts: Sequence[list[Any]],
        positions: Array,
        length: int,
    ) -> None:
        """Pass on the rows of one request, each with its client's params and state."""
        if call.is_ragged and not length:
            return
        tables = call.memory.tables if call.memory else []
        added = len(call.memory.fields) if call.memory else 0
        remaining_texts, columns = iter(texts), list[Any]()
        for field, memory in zip(call.inputs[: len(call.inputs) - added], gathered, strict=False):
            if memory is None:
                columns.append(next(remaining_texts))
            else:
                columns.append(head(memory, field, len(positions), length).copy())
        for table in tables:
            columns += table.spec.flatten(table.read(positions))
        self._rules.note(call, [list(row) for row in zip(*columns, strict=True)])
        self._backend.synchronize()
