"""Finding out whether a reply depends on anything but its own request.

There are three tests, and each runs the model on two batches that hold the same row.

- *Neighbours.* The row keeps its place, and the rows beside it are swapped for much larger ones.
  The shapes are equal, so a sound model gives it the same bits, even if it samples.
- *Size.* The row runs alone. Other kernels may run, so this test allows for rounding.
- *Padding.* The same rows are padded to a greater length.

A difference counts only if it is still there when both batches start from the same generator
states and attributes, and if the output does not also differ between two runs of one batch.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..._records.convert import Array
from ..._records.field import Field
from ..._transport.stats import Batching
from . import _compare
from ._probes import Probes, Refused, Row

_QUICK = 0.005  # a model that takes no longer than this for two rows is tried on more
_MORE_SIZES = (3, 16)
_REPEATS = 12  # of a batch, to see whether its output changes; a choice may repeat by luck


class Subject(Protocol):
    """One method of a model, as the check needs it."""

    inputs: Sequence[Field]
    outputs: Sequence[Field]

    def run(self, rows: list[Row], length: int) -> list[Array]:
        """Return each output for these rows, whose ragged arrays are padded to `length`."""

    def rewind(self) -> None:
        """Put the model's attributes and the random generators back as they were at the start."""

    def precision(self, run: Callable[[], object]) -> float:
        """Return the machine epsilon of the narrowest float type that `run` computes in, or 0."""


class Finding(NamedTuple):
    batching: Batching
    output: str = ""  # the path of the output that showed it


class _Batch(NamedTuple):
    rows: list[Row]
    length: int


class _Pair(NamedTuple):
    """Two batches, in which the rows `here` of the first are the rows `there` of the second."""

    first: _Batch
    second: _Batch
    here: slice
    there: slice
    may_round: bool  # the shapes differ, here or inside the model
    may_draw_otherwise: bool = False  # from equal generator states


def check_batching(subject: Subject, choices: Iterable[Probes], most_rows: int) -> Finding | None:
    """Check on the first probes that the model accepts. Return None if it refuses them all."""
    for probes in choices:
        try:
            with np.errstate(all="ignore"):
                return _Check(subject, probes, most_rows).run()
        except Refused:
            continue
    return None


class _Check:
    def __init__(self, subject: Subject, probes: Probes, most_rows: int) -> None:
        self._subject, self._probes, self._most_rows = subject, probes, most_rows
        self._ragged = [i for i, field in enumerate(subject.inputs) if field.ragged == "array"]
        self._has_text = any(field.is_text for field in subject.inputs)
        self._rewinds = False  # most models need none, and it takes time
        self._needs_more_rows = False

    def run(self) -> Finding:
        finding = self._round(min(2, self._most_rows))
        for size in _MORE_SIZES if self._needs_more_rows else ():
            if finding.batching is Batching.ALONE:
                break
            try:
                later = self._round(min(size, self._most_rows))
            except Refused:  # it accepted the first round, and that has to do
                continue
            finding = later if later.batching > finding.batching else finding
        return finding

    def _round(self, size: int) -> Finding:
        rows = self._probes.rows(size)
        others = [self._probes.other_than(row) for row in rows]
        base = _Batch(rows, max(map(self._length_of, rows + others)))
        began = time.perf_counter()
        expected = self._run(base)
        is_quick = time.perf_counter() - began < _QUICK
        if any(np.isnan(output).any() for output in expected) and not self._probes.are_real:
            raise Refused
        self._needs_more_rows |= is_quick or any(map(_compare.is_discrete, expected))
        for pair in self._mixing_tests(base, others):
            if (output := self._differing_output(pair, expected)) is not None:
                return Finding(Batching.ALONE, output)
        if self._ragged and (output := self._output_that_padding_changes(rows)) is not None:
            return Finding(Batching.EQUAL_LENGTHS, output)
        return Finding(Batching.ANY)

    def _mixing_tests(self, base: _Batch, others: list[Row]) -> Iterable[_Pair]:
        size = len(base.rows)
        if size == 1:
            return
        # Each row is tried in both places, as a recurrent layer only looks back.
        for kept in slice(0, None, 2), slice(1, None, 2):
            rows = list(others)
            rows[kept] = base.rows[kept]
            yield _Pair(base, _Batch(rows, base.length), kept, kept, may_round=self._has_text)
        for index in range(size - 1, 0, -4):
            place = slice(index, index + 1)
            alone = _Batch(base.rows[place], base.length)
            yield _Pair(base, alone, place, slice(None), may_round=True, may_draw_otherwise=True)

    def _output_that_padding_changes(self, rows: list[Row]) -> str | None:
        length = min(map(self._length_of, rows))
        longest = min(self._subject.inputs[index].max for index in self._ragged)
        if longest == 1:
            return None
        if length == longest:  # there is no room to pad these rows, so nothing is known
            return self._subject.outputs[0].name
        shortest = [row for row in rows if self._length_of(row) == length]
        bare, padded = _Batch(shortest, length), _Batch(shortest, min(2 * length + 1, longest))
        expected = self._run(bare)
        try:
            pair = _Pair(bare, padded, slice(None), slice(None), may_round=True)
            return self._differing_output(pair, expected)
        except Refused:  # it takes these rows, but not with padding
            return self._subject.outputs[0].name

    def _length_of(self, row: Row) -> int:
        return len(row[self._ragged[0]]) if self._ragged else 0

    def _run(self, batch: _Batch, *, may_rewind: bool = True) -> list[Array]:
        if self._rewinds and may_rewind:
            self._subject.rewind()
        try:
            return self._subject.run(batch.rows, batch.length)
        except Exception as error:
            raise Refused from error

    def _differing_output(self, pair: _Pair, expected: list[Array]) -> str | None:
        """Return the path of an output that tells the two batches apart."""
        try:
            actual = self._run(pair.second)
        except Refused:
            if len(pair.second.rows) < len(pair.first.rows):
                return None  # a request that comes alone gets this error too
            raise
        suspects = self._suspects(pair, expected, actual, precision=0)
        if suspects and not self._rewinds:
            self._rewinds = True
            expected[:] = self._run(pair.first)
            return self._differing_output(pair, expected)
        if suspects and pair.may_round:
            precision = self._subject.precision(lambda: self._run(pair.first))
            precision = max(precision, *map(_compare.visible_precision, expected))
            suspects = self._suspects(pair, expected, actual, precision)
        for batch, outputs in (pair.first, expected), (pair.second, actual):
            suspects = self._steady(suspects, batch, outputs, pair.may_draw_otherwise)
        return self._subject.outputs[suspects[0]].name if suspects else None

    def _suspects(
        self, pair: _Pair, expected: list[Array], actual: list[Array], precision: float
    ) -> list[int]:
        """Return the outputs that differ by more than arithmetic of this precision explains."""
        suspects = []
        for index, field in enumerate(self._subject.outputs):
            whole = expected[index]
            one, other = whole[pair.here], actual[index][pair.there]
            if field.ragged:
                lengths = map(self._length_of, pair.first.rows[pair.here])
                length = min(lengths)
                one, other = one[:, :length], other[:, :length]
            tolerance, allowed = _compare.last_digits(whole), 0
            if pair.may_round:
                tolerance = _compare.tolerance_for(whole, precision)
                if precision > _compare.LEAST_TOLERANCE and _compare.is_discrete(whole):
                    allowed = max(1, one.size // 8)  # coarse rounding may turn a close choice
            if _compare.count_differences(one, other, tolerance, whole) > allowed:
                suspects.append(index)
        return suspects

    def _steady(
        self, suspects: list[int], batch: _Batch, outputs: list[Array], with_other_draws: bool
    ) -> list[int]:
        """Return those of the suspects that are the same in each run of the batch."""
        for _ in range(_REPEATS):
            if not suspects:
                break
            again = self._run(batch, may_rewind=not with_other_draws)
            suspects = [index for index in suspects if _is_same(outputs[index], again[index])]
        return suspects


def _is_same(one: Array, other: Array) -> bool:
    return not _compare.count_differences(one, other, _compare.last_digits(one), one)
