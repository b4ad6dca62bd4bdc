"""`serve`'s check of batching, applied to a plan's code."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from .._records.convert import Array
from .._records.field import Field
from ..serving.backends import _torch_probing
from ..serving.checking import Row, check_batching, differ, made_up_probes
from ._plan import Form, Runner
from .tracing._sampling import WithoutDraws
from .tracing._trace import Weight
from .tracing._verdict import Unservable

MIXES_ROWS = "it mixes the rows of a batch"
_LARGE_TABLE = 1 << 20
_PROBE_BYTES = 16 << 20  # of one batch


class WeightsMoved(Exception):
    """A weight changed during the check, which therefore shows nothing."""


def probe_weights(weights: Sequence[Weight]) -> list[torch.Tensor]:
    """Return copies, which no learner changes meanwhile. A large table is used where it lies.

    Weights that are all alike, such as a head of zeros, would hide a fault, so they get some noise.
    """
    copies, generator = [], torch.Generator().manual_seed(0)
    for weight in weights:
        tensor = weight.tensor
        is_kept = weight.is_table and tensor.nbytes > _LARGE_TABLE
        copy = tensor.detach() if is_kept else tensor.detach().clone()
        if not is_kept and copy.is_floating_point() and copy.numel() and copy.min() == copy.max():
            copy += torch.empty_like(copy).uniform_(0.02, 0.2, generator=generator)
        copies.append(copy)
    return copies


def verify(runner: Runner, example: list[torch.Tensor], outputs: list[Form]) -> None:
    """Raise `Unservable`, unless a batch gives each call what that call gets alone."""
    subject = _Subject(runner, example, outputs)
    probes = made_up_probes(subject.inputs, list(map(_to_array, example)), 0)
    most_rows = max(_PROBE_BYTES // max(sum(tensor.nbytes for tensor in example), 1), 2)
    with torch.no_grad():
        finding = check_batching(subject, probes, most_rows)
        if finding is None:
            raise Unservable("it refuses made-up arguments, so its batches cannot be checked")
        if finding.batching or subject.scores_differ:
            raise Unservable(MIXES_ROWS)
        if not subject.repeats_itself():
            raise WeightsMoved


def _to_array(tensor: torch.Tensor) -> Array:
    wide = tensor.float() if tensor.dtype is torch.bfloat16 else tensor
    return wide.clone().numpy(force=True)


def _field(form: Form) -> Field:
    return Field("", _to_array(torch.empty(0, dtype=form.dtype)).dtype, form.shape)


class _Subject:
    """A batch of one runs the program of the real call, and so is what the others must equal."""

    def __init__(self, runner: Runner, example: list[torch.Tensor], outputs: list[Form]) -> None:
        self._runner, self._dtypes, self._forms = runner, [each.dtype for each in example], outputs
        self.inputs: Sequence[Field] = [_field(Form.of(tensor)) for tensor in example]
        self.outputs: Sequence[Field] = list(map(_field, outputs))
        self.scores_differ = False
        self._pairs: list[tuple[list[Row], list[Array]]] = []

    def run(self, rows: list[Row], length: int) -> list[Array]:
        outputs, scores = self._run(rows)
        if len(rows) == 2 and len(self._pairs) < 3:
            self._pairs.append((rows, outputs))
            self.scores_differ |= not self._scores_agree(rows, scores)
        return outputs

    def _run(self, rows: list[Row]) -> tuple[list[Array], list[torch.Tensor]]:
        columns = [
            torch.from_numpy(np.stack(values)).to(dtype)
            for values, dtype in zip(zip(*rows, strict=True), self._dtypes, strict=True)
        ]
        with WithoutDraws() as mode:
            results = self._runner(columns, len(rows))
        outputs, flags = results[: len(self._forms)], results[len(self._forms) :]
        if flags and not flags[0].all():
            raise ValueError("a distribution refuses these arguments")
        if [tuple(each.shape[1:]) for each in outputs] != [form.shape for form in self._forms]:
            self.scores_differ = True
        return list(map(_to_array, outputs)), mode.scores

    def _scores_agree(self, rows: list[Row], together: list[torch.Tensor]) -> bool:
        """Say whether each choice was made among the same numbers as when the calls run alone."""
        if not together:
            return True
        first, second = (self._run([row])[1] for row in rows)
        if not len(first) == len(second) == len(together):
            return False
        precision = self.precision(lambda: self._run(rows[:1]))
        for batch, one, other in zip(together, first, second, strict=True):
            apart = one if one.numel() == batch.numel() else torch.stack([one, other])
            expected, actual = (_to_array(each.flatten().sort()[0]) for each in (apart, batch))
            if expected.shape != actual.shape or differ(expected, actual, precision):
                return False
        return True

    def repeats_itself(self) -> bool:
        rows, before = self._pairs[-1]
        again = self._run(rows)[0]
        return all(
            np.array_equal(*pair, equal_nan=True) for pair in zip(before, again, strict=True)
        )

    def rewind(self) -> None:
        """A program has no state, and here it draws nothing."""

    def precision(self, run: Callable[[], object]) -> float:
        return _torch_probing.precision(run, {"get_float32_matmul_precision": "highest"})
