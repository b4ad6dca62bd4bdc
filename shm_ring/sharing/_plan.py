"""A plan: what a batcher needs to run many calls of one kind at once. Also its messages."""

# mypy: allow-untyped-calls
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import _core
from .._records.convert import Array
from ..serving.backends._torch_shared import SharedTensor
from .tracing._source import compile_source

CALL, CONTROL = 0, 1  # the channel's two methods
HEAD_BYTES = 8  # a request and its reply begin with their plan's serial, or the reply with 0
BYTE = np.dtype(np.uint8)


class Form(NamedTuple):
    """One tensor of one call."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


FLAG = Form(torch.bool, ())  # a last output, if torch checks arguments: whether they were valid


def spans_of(forms: Sequence[Form]) -> list[slice]:
    """Return where each tensor lies in a request or a reply."""
    spans, start = [], HEAD_BYTES
    for form in forms:
        spans.append(slice(start, start + form.nbytes))
        start += form.nbytes
    return spans


def bytes_of(tensor: torch.Tensor) -> Array:
    """Return a view of a contiguous tensor. `numpy()` lacks bfloat16, and forbids resizing."""
    return _core.array_at(tensor, tensor.data_ptr(), BYTE, (tensor.nbytes,))


class Constant(NamedTuple):
    """A small tensor that travels by value."""

    form: Form
    contents: bytes

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Constant":
        plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
        return cls(Form.of(plain), bytes_of(plain).tobytes())

    def tensor(self) -> torch.Tensor:
        tensor = torch.empty(self.form.shape, dtype=self.form.dtype, device="cpu")
        bytes_of(tensor)[:] = np.frombuffer(self.contents, BYTE)
        return tensor


class Axis(NamedTuple):
    """How the calls of a batch lie in one tensor: along an axis that it has, or along a new one."""

    index: int  # type: ignore[assignment]
    is_new: bool

    def join(self, column: torch.Tensor) -> torch.Tensor:
        """Go from one call's tensor for each index of the first axis, to the model's batch."""
        moved = column.movedim(0, self.index) if self.index else column
        return (moved if self.is_new else moved.flatten(self.index, self.index + 1)).contiguous()

    def split(self, batch: torch.Tensor, calls: int) -> torch.Tensor:
        apart = batch if self.is_new else batch.unflatten(self.index, (calls, -1))
        return apart.movedim(self.index, 0) if self.index else apart


class Code(NamedTuple):
    """The programs of a plan. One call runs exactly as it was traced, and several as a batch."""

    single: str
    batched: str
    used_inputs: tuple[int, ...]  # the others are not sent
    input_axes: tuple[Axis, ...]
    output_axes: tuple[Axis | None, ...]  # None for an output that is the same for all calls


class Runner:
    """Runs a plan's code on columns, whose first axis counts the calls."""

    def __init__(self, code: Code, weights: Sequence[torch.Tensor], device: Any) -> None:
        self._code = code
        self._single = compile_source(code.single, weights, code.used_inputs, device)
        self._batched = compile_source(code.batched, weights, code.used_inputs, device)

    def __call__(self, columns: Sequence[torch.Tensor], calls: int) -> list[torch.Tensor]:
        """Return a column for each output, and then one of `FLAG`s if there are assertions."""
        if calls == 1:
            outputs, assertions = self._single(1, *[column[0] for column in columns])
            results = [output[None] for output in outputs]
        else:
            outputs, assertions = self._batched(
                calls, *map(Axis.join, self._code.input_axes, columns)
            )
            results = [
                output.expand(calls, *output.shape) if axis is None else axis.split(output, calls)
                for axis, output in zip(self._code.output_axes, outputs, strict=True)
            ]
        if assertions:
            results.append(torch.stack([each.all() for each in assertions]).all().expand(calls))
        return results


class Plan(NamedTuple):
    code: Code
    weights: list[SharedTensor | Constant]
    example: list[Constant]  # one real call's inputs, with which a batch is padded
    outputs: list[Form]


class Ticket(NamedTuple):
    """What a request needs. No two plans have one length, so the channel batches each by itself."""

    serial: int
    length: int


class About(NamedTuple):
    """The model and the call that a control message is about."""

    model: int
    status_path: str
    may_run_in_actors: bool
    call: str


class Lookup(NamedTuple):
    """The answer is a `Ticket`, a `Refusal`, YOURS or BUSY."""

    about: About
    digest: bytes
    pid: int


YOURS, BUSY = "the asker is to make the plan", "another process is making the plan"


class Install(NamedTuple):
    """The answer is a `Ticket` or a `Refusal`."""

    about: About
    digest: bytes
    plan: Plan


class Refusal(NamedTuple):
    reason: str
    is_lasting: bool = True  # or else the same call may be served when it is tried again


class Report(NamedTuple):
    """A call ran in its actor. With a digest, it answers a YOURS."""

    about: About
    refusal: Refusal
    digest: bytes | None = None
