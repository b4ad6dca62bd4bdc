"""One call of the model: from a batch's columns to its reply's, with state and params between."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ..._errors import SpecError
from ..._records.spec import Field, Spec
from ..._records.tree import join
from .._config import Method
from ..backends._host import shape_of
from ..backends._protocol import Backend
from ._no_arguments import call_for_each_row
from ._outputs import OutputChecker, has_dataclass, spec_of, with_lengths, without_dataclasses
from ._padding import Padding
from ._state import ClientState

_SHORT = 5  # the length of the dry run that is not at the longest


class Checker(Protocol):
    def check(self, value: Any, rows: int, length: int) -> list[Any]:
        """Return the columns of a batch's output, or raise SpecError."""


class Forward:
    """A `Call` of one method. It makes its dry runs when it is made."""

    reply: Spec
    short_length: int  # of a request that the model is known to take, and that can be padded
    _checker: Checker

    def __init__(
        self, backend: Backend, model: Any, method: Method, memory: ClientState | None
    ) -> None:
        self.number, self.name, self.memory = method.number, method.name, memory
        self._backend, self._wrap = backend, backend.wrap
        self._function = backend.method(model, method.name) if method.name else model
        self._request = request = method.request.spec
        self._is_bare = request.tree is None and not (memory or request.fields[0].is_text)
        self._has_dataclass = False
        sizes = () if request.takes_nothing else backend.config.batch_sizes
        self._padding = Padding(backend, sizes) if sizes else None
        self.may_pad = True  # until the check finds that a reply depends on the other rows
        self.inputs = (*request.fields, *(memory.fields if memory else ()))
        self.filler = [*method.request.values, *(memory.filler if memory else ())]
        self.takes_nothing, self.is_ragged = request.takes_nothing, bool(request.max_length)
        # The same as the model sees them: with the params and the state, and not where they lie.
        tables = [table.example for table in memory.tables] if memory else []
        self.row_fields = [
            field for each in (method.request, *tables) for field in each.spec.fields
        ]
        self.example_row = [value for each in (method.request, *tables) for value in each.values]
        if memory and memory.state:
            self._state_checker = OutputChecker(backend, "state", memory.state.spec)
        try:
            self._dry_run()
        except Exception as error:
            example = f"methods[{method.name!r}]" if method.name else "example="
            how = "as its arguments" if request.takes_args else "as one argument (Args gives more)"
            for name in "state", "params":
                if getattr(memory, name, None):
                    how += f", beside {name}="
            error.add_note(
                f"This was a dry run on the values of {example}. The model gets them {how}, with "
                "a leading axis and the example's own dtypes: "
                + ", ".join(map(str, request.fields[:8]))
            )
            raise

    def __call__(self, columns: Sequence[Any], rows: int, length: int) -> list[Any]:
        given, size = columns, rows
        if self._padding and self.may_pad:
            columns, size = self._padding.fill(columns, rows)
        if self._is_bare:
            output, state = self._function(self._wrap(columns[0])), None
        else:
            output, state = self._call_model(columns)
        if self._has_dataclass:
            output, state = without_dataclasses((output, state))
        replies = self._checker.check(output, size, length)
        if (memory := self.memory) and memory.state:
            # Last, so that any error leaves the state unchanged.
            states = self._state_checker.check(state, size, 0)
            memory.state.put(given[-1], states if size == rows else _first(rows, states))
        return replies if size == rows else _first(rows, replies)

    def _padded(self, columns: Sequence[Any], rows: int) -> tuple[Sequence[Any], int]:
        return self._padding.fill(columns, rows) if self._padding else (columns, rows)

    @property
    def output_fields(self) -> list[Field]:
        """The reply's fields, and then those of the next state."""
        state = self.memory.state.spec.fields if self.memory and self.memory.state else ()
        named = (field._replace(name=join("state", field.name).rstrip(".")) for field in state)
        return [*self.reply.fields, *named]

    def run_on_values(self, columns: Sequence[Any], rows: int, length: int) -> list[Any]:
        """Go from columns of `row_fields` to those of `output_fields`, and touch no client."""
        columns, size = self._padded(columns, rows)
        remaining = map(self._wrap, columns[len(self._request.fields) :])
        tables = self.memory.tables if self.memory else []
        extras = {table.name: table.spec.unflatten(remaining) for table in tables}
        output, state = self._call_with(columns, extras)
        if self._has_dataclass:
            output, state = without_dataclasses((output, state))
        outputs = self._checker.check(output, size, length)
        if "state" in extras:
            outputs += self._state_checker.check(state, size, 0)
        return _first(rows, outputs)

    def _call_model(self, columns: Sequence[Any]) -> tuple[Any, Any]:
        tables = self.memory.tables if self.memory else []
        places = zip(tables, columns[len(self._request.fields) :], strict=False)
        return self._call_with(columns, {table.name: table.take(rows) for table, rows in places})

    def _call_with(self, columns: Sequence[Any], extras: dict[str, Any]) -> tuple[Any, Any]:
        """Return the output, and the next state if `extras` has the last one."""
        request, wrap = self._request, self._wrap
        if request.takes_nothing:
            return call_for_each_row(self._function, len(columns[0])), None
        count = len(request.fields)
        inputs = request.unflatten([c if type(c) is list else wrap(c) for c in columns[:count]])
        args, kwargs = (inputs.args, inputs.kwargs) if request.takes_args else ((inputs,), {})
        result = self._function(*args, **kwargs, **extras)
        if "state" not in extras:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            got = type(result).__name__
            raise SpecError(f"with state=, the model must return (output, state), got {got}")
        return result[0], result[1]

    def _dry_run(self) -> None:
        """Learn the reply's layout, and try it at two batch sizes, or at each of `batch_sizes`."""
        config, longest = self._backend.config, self._request.max_length
        # One row shows up a careless squeeze(), but batch norm cannot train on it.
        sizes = (1, 2) if config.eval or config.max_batch == 2 else (3, 2)
        sizes = (1, 1) if config.max_batch == 1 else sizes  # the model may take no more
        if self._padding:
            sizes = self._padding.sizes[0], self._padding.sizes[0]
        short, most = _SHORT, max(field.max for field in self.inputs)
        try:
            self.reply = self._learn(sizes[1], short)
        except Exception:
            if most // 2 <= short:
                raise
            short = most // 2  # a window or a pooling may need more
            self.reply = self._learn(sizes[1], short)
        if most:
            lengths = self._length(short), longest
            self.reply = with_lengths(self.reply, self._learn(sizes[1], None), lengths)
        self.short_length = self._length(short) if longest else short
        self._checker = self._new_checker()
        for rows in self._padding.sizes if self._padding else sizes:
            self._try_size(self._examples(rows, short), rows, self._length(short))

    def _new_checker(self) -> Checker:
        return OutputChecker(self._backend, "output", self.reply)

    def _try_size(self, columns: Sequence[Any], rows: int, length: int) -> None:
        self(columns, rows, length)

    def _learn(self, rows: int, length: int | None) -> Spec:
        columns, _ = self._padded(self._examples(rows, length), rows)
        result = self._call_model(columns)
        spec = spec_of(self._backend, result[0])
        self._has_dataclass = has_dataclass(result)
        return spec

    def _length(self, wanted: int | None, most: int | None = None) -> int:
        """None is the longest, and any other is shorter than that if it can be."""
        most = self._request.max_length if most is None else most
        return most if wanted is None or most <= 1 else min(wanted, most - 1)

    def _examples(self, rows: int, length: int | None) -> list[Any]:
        columns: list[Any] = []
        for field, value in zip(self.inputs, self.filler, strict=True):
            if field.is_text:
                columns.append([value * self._length(length, field.max)] * rows)
            else:
                array = np.empty(shape_of(field, rows, self._length(length)), field.dtype)
                array[...] = value
                columns.append(self._backend.column(array))
        return columns


def _first(rows: int, columns: list[Any]) -> list[Any]:
    return [column[:rows] for column in columns]
