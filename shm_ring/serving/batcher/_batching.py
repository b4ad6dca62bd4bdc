"""Which requests may share a batch: when each method is checked, and what follows from that."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._records.convert import Array
from ..._records.field import Field
from ..._transport.batcher import Batcher
from ..._transport.segment import Segment
from ..._transport.stats import Batching
from ..backends._protocol import Backend
from ..checking import Finding, Probes, RealProbes, Row, are_equal, check_batching, made_up_probes
from ._forward import Forward
from ._trials import Trials

_logger = logging.getLogger("shm_ring")

# A method that refused all probes is checked on this many real rows, or on two if that many
# requests have brought no more.
_REAL_ROWS, _REQUESTS_FOR_TWO = 4, 8


class BatchingRules:
    """Checks each method, and tells the batcher its rule. A rule that was found only tightens."""

    def __init__(
        self,
        backend: Backend,
        model: Any,
        trials: Trials,
        calls: list[Forward],
        segment: Segment,
        batcher: Batcher,
    ) -> None:
        self._backend, self._model, self._trials = backend, model, trials
        self._batcher = batcher
        self._most_rows = max((batcher._max_batch, *backend.config.batch_sizes))
        self._said = segment.core.counters(backend.config.index).batching  # by a predecessor
        self._calls = list(filter(self._needs_check, calls))
        self._found: dict[Forward, Batching] = {}
        self._real_rows: dict[Forward, list[Row]] = {call: [] for call in self._calls}
        self._requests = dict.fromkeys(self._calls, 0)
        self.unchecked = set(self._calls)  # these run alone, and `note` is to get their rows

    def _needs_check(self, call: Forward) -> bool:
        may_be_affected = call.is_ragged or self._most_rows > 1
        return self._backend.config.check_batching and may_be_affected and not call.takes_nothing

    def is_due(self, changes: int) -> bool:
        """A head of zeros hides a fault, so changes 1, 2, 4, 8 and so on are checked again."""
        return bool(self._calls) and changes.bit_count() == 1

    def check(self) -> dict[Forward, Finding]:
        """Check the model as it is now. With graphs, whose shapes are padded, a fault is raised."""
        findings = self._examine(self._calls)
        if self._backend.config.cuda_graphs:
            for call in self._calls:
                self._refuse_unless_fit_for_graphs(call, findings.get(call))
        return findings

    def adopt(self, findings: dict[Forward, Finding]) -> bool:
        """Make the findings the rules. Say whether any rule became stricter."""
        has_tightened = False
        for call, finding in findings.items():
            self.unchecked.discard(call)
            if finding.batching > self._found.setdefault(call, Batching.ANY):
                self._found[call], has_tightened = finding.batching, True
                self._say_once(call, finding)
        for call in self._calls:
            batching = self._found.get(call, Batching.ALONE)
            call.may_pad = batching is not Batching.ALONE
            self._batcher._set_batching(call.number, batching)
        return has_tightened

    def check_again(self) -> bool:
        """For weights that changed unasked, and so cannot be refused. Return as `adopt` does."""
        findings = self._examine(self._calls)
        for call, finding in findings.items():
            if self._backend.config.cuda_graphs and call.is_ragged:
                self._refuse_unless_fit_for_graphs(call, finding)
        return self.adopt(findings)

    def note(self, call: Forward, rows: list[Row]) -> None:
        """Keep an unchecked method's real rows, and check it once they are enough."""
        kept = self._real_rows[call]
        for row in rows:
            if len(kept) < _REAL_ROWS and not any(are_equal(row, other) for other in kept):
                kept.append(row)
        self._requests[call] += 1
        has_waited = len(kept) > 1 and self._requests[call] >= _REQUESTS_FOR_TWO
        if len(kept) == _REAL_ROWS or has_waited:
            self.adopt(self._examine([call]))
            if call in self.unchecked:  # it refused these too, so wait longer for others
                kept.clear()
                self._requests[call] = 0

    def _examine(self, calls: list[Forward]) -> dict[Forward, Finding]:
        findings = {}
        calls = [call for call in calls if self._found.get(call) is not Batching.ALONE]
        if calls:
            with self._trials.running() as rewind, self._backend.guarded(), self._quietly():
                for call in calls:
                    subject = _Subject(self._backend, call, rewind, self._batcher)
                    finding = check_batching(subject, self._probes(call), self._most_rows)
                    if finding:
                        findings[call] = finding
        return findings

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """What a model logs about a probe is no news. A thread cannot silence only its own log."""
        before = logging.root.manager.disable
        if not self._backend.config.in_process:
            logging.disable()
        try:
            yield
        finally:
            logging.disable(before)

    def _probes(self, call: Forward) -> Iterable[Probes]:
        if len(self._real_rows[call]) > 1:
            return [RealProbes(self._real_rows[call])]
        if self._trials.may_leave_traces or not self._backend.config.makes_up_probes:
            return []
        return made_up_probes(call.row_fields, call.example_row, call.short_length)

    def _refuse_unless_fit_for_graphs(self, call: Forward, finding: Finding | None) -> None:
        if finding and finding.batching:
            problem = self._describe(call, finding)
        elif not finding and call.is_ragged and call not in self._found:
            problem = f"{_name(call)} refused every probe, so padding may change its replies"
        else:
            return
        raise RuntimeError(
            f"cuda_graphs=True pads each batch, but {problem}. Serve it with cuda_graphs=False"
        )

    def _say_once(self, call: Forward, finding: Finding) -> None:
        """The first batcher speaks for all, and its successors do not repeat it."""
        if self._backend.config.index or self._said[call.number] >= finding.batching:
            return
        if finding.batching is Batching.ALONE:
            remedy = "it runs one request at a time"
            if self._backend.config.batch_sizes:
                remedy += ", and is not padded to batch_sizes"
        else:
            remedy = "only requests of equal length are batched"
        problem = self._describe(call, finding)
        _logger.warning("%s. So %s; check_batching=False would not", problem, remedy)

    def _describe(self, call: Forward, finding: Finding) -> str:
        output = f"output {finding.output!r}" if finding.output else "the output"
        if finding.batching is Batching.EQUAL_LENGTHS:
            cause = "a pooling, a convolution or a layer that looks ahead has no mask"
            return f"{output} of {_name(call)} depends on padding (likely cause: {cause})"
        cause = self._backend.likely_cause_of_mixing(self._model)
        return f"{output} of {_name(call)} depends on the other requests (likely cause: {cause})"


def _name(call: Forward) -> str:
    return f"the method {call.name!r}" if call.name else "the model"


class _Subject:
    """A method as the check sees it. Its state and params are inputs, and its next state output."""

    def __init__(
        self, backend: Backend, call: Forward, rewind: Callable[[], None], batcher: Batcher
    ) -> None:
        self._backend, self._call, self._batcher = backend, call, batcher
        self.rewind, self.precision = rewind, backend.precision
        self.inputs: Sequence[Field] = call.row_fields
        self.outputs: Sequence[Field] = call.output_fields

    def run(self, rows: list[Row], length: int) -> list[Array]:
        columns = [
            self._column(field, [row[index] for row in rows], length)
            for index, field in enumerate(self.inputs)
        ]
        self._batcher._restart_clock()  # a batch that waits for the check is not late
        outputs = self._call.run_on_values(columns, len(rows), length)
        return [np.array(self._backend.to_host(output)) for output in outputs]

    def _column(self, field: Field, values: list[Any], length: int) -> Any:
        if field.is_text:
            return values
        if not field.ragged:
            return self._backend.column(np.stack(values))
        column = np.full((len(values), length, *field.shape), field.pad, field.dtype)
        for padded, value in zip(column, values, strict=True):
            padded[: len(value)] = value
        return self._backend.column(column)
