"""A model's weights and plans as the batcher holds them."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._records.field import Field
from ..._records.spec import Spec
from ..._records.tree import Branch
from ...serving.backends._protocol import Backend
from ...serving.backends._torch_following import Follower
from ...serving.backends._torch_shared import SharedTensor
from .. import _status
from .._plan import HEAD_BYTES, About, Constant, Form, Plan, Runner, Ticket, spans_of

_BATCH_BYTES = 16 << 20


class Model:
    def __init__(self, about: About, device: torch.device) -> None:
        self.status = _status.reopen(about.status_path)
        self.may_run_in_actors = about.may_run_in_actors
        self.notes = {tuple(note) for note in self.status.notes()}
        self.follower = Follower()
        self._device = device
        self._weights: dict[SharedTensor, torch.Tensor] = {}

    def weights_for(self, plan: Plan) -> list[torch.Tensor]:
        """Each shared tensor is mapped once, and on a GPU copied once, whatever uses it."""
        weights = list(map(self._weight, plan.weights))
        loads = self.status.path, (0, 0), 8 * (_status.LOADS + 1), torch.int64, _status.LOADS
        self.follower.start(self._device, SharedTensor(*loads, (1,), (1,)))
        return weights

    def _weight(self, source: SharedTensor | Constant) -> torch.Tensor:
        if isinstance(source, Constant):
            return source.tensor().to(self._device)
        key = source._replace(path="")
        if key not in self._weights:
            self._weights[key] = self.follower.add(source, False, False)
        return self._weights[key]


def _field(form: Form) -> Field:
    """NumPy has no bfloat16, so its bits travel as integers."""
    dtype = torch.int16 if form.dtype is torch.bfloat16 else form.dtype
    return Field("", torch.empty(0, dtype=dtype, device="cpu").numpy().dtype, form.shape)


class PlanCall:
    """A plan as a `Call` of the pipeline. Its number is the length of its requests."""

    memory = None

    def __init__(self, backend: Backend, model: Model, plan: Plan, taken: set[int]) -> None:
        self.model, self._backend = model, backend
        self._runner = Runner(plan.code, model.weights_for(plan), backend.device)
        self._input_forms, self._output_forms = [each.form for each in plan.example], plan.outputs
        self.inputs = tuple(map(_field, self._input_forms))
        self.reply = Spec(Branch((None,) * len(plan.outputs)), tuple(map(_field, plan.outputs)))
        self.filler: list[Any] = [
            np.frombuffer(example.contents, field.dtype).reshape(field.shape)
            for example, field in zip(plan.example, self.inputs, strict=True)
        ]
        self.input_spans, self.output_spans = spans_of(self._input_forms), spans_of(plan.outputs)
        self.number = max(self.input_spans[-1].stop, self.output_spans[-1].stop)
        while self.number in taken:
            self.number += 1
        serial = secrets.randbits(8 * HEAD_BYTES) | 1  # its first byte is never 0
        self.ticket, self.head = Ticket(serial, self.number), serial.to_bytes(HEAD_BYTES, "little")
        self.most_rows = min(max(_BATCH_BYTES // self.number, 2), _status.MOST_REQUESTS)
        self.used_at = 0

    def __call__(self, columns: Sequence[Any], rows: int, length: int) -> list[Any]:
        wrap, unwrap = self._backend.wrap, self._backend.unwrap
        inputs = [
            wrap(column).view(form.dtype) if form.dtype is torch.bfloat16 else wrap(column)
            for column, form in zip(columns, self._input_forms, strict=True)
        ]
        replies = []
        for output, form in zip(self._runner(inputs, rows), self._output_forms, strict=True):
            if output.dtype != form.dtype or output.shape != (rows, *form.shape):
                raise RuntimeError(f"an output is {output.dtype} {tuple(output.shape)} here")
            replies.append(
                unwrap(output.view(torch.int16) if form.dtype is torch.bfloat16 else output)[0]
            )
        return replies
