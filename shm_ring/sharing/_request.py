"""A served call in its actor: getting its plan to the batcher, and then its tensors."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import _core
from ..serving.backends import _torch_private
from ..serving.backends._torch_shared import SharedTensor, describe
from . import _mirror, _status
from ._link import Link, digest_of
from ._plan import BYTE, FLAG, HEAD_BYTES, Constant, Form, Plan, Refusal, Ticket, bytes_of, spans_of
from ._planner import Planner
from ._verify import WeightsMoved
from .tracing._guard import Guard
from .tracing._reads import SMALL_BYTES
from .tracing._source import compile_source, source_of
from .tracing._trace import Outcome, Weight
from .tracing._trees import rebuild
from .tracing._verdict import Unservable

CHANGES_TOO_OFTEN = "its shapes, plain arguments or attributes change too often"
NO_REPLY: Any = object()
_data_ptr = torch.Tensor.data_ptr
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


class UnknownPlan(Exception):
    """The batcher is a new one, or has dropped the plan."""


class Request:
    """Sends the calls of one traced kind. Making it gets a ticket, or raises `Unservable`."""

    def __init__(
        self, link: Link, call: str, inputs: list[torch.Tensor], outcome: Outcome, planner: Planner
    ) -> None:
        trace, guard = outcome.trace, outcome.guard
        assert trace
        self._link, self._result = link, trace.result
        used = [inputs[index] for index in trace.touched]
        forms, outputs = list(map(Form.of, used)), list(map(Form.of, trace.outputs))
        replied = [*outputs, FLAG] if trace.program.assertions else outputs
        _check_forms(forms, replied, link.facts.most_bytes)
        weights = [_weight_for_batcher(weight, link, guard) for weight in trace.weights]
        placeless = [w._replace(path="") if isinstance(w, SharedTensor) else w for w in weights]
        self._digest = digest_of(trace.program, trace.touched, forms, replied, placeless)

        def make_plan() -> Plan:
            return Plan(planner.make_code(), weights, list(map(Constant.of, used)), replied)

        answer = link.known.get(self._digest) or self._get_ticket(call, make_plan)
        if isinstance(answer, Refusal):
            raise Unservable(answer.reason) if answer.is_lasting else NotNow(answer.reason)
        self._length = answer.length
        self._head = np.frombuffer(answer.serial.to_bytes(HEAD_BYTES, "little"), BYTE)
        self._used, self._input_sizes = trace.touched, [form.nbytes for form in forms]
        self._is_contiguous = all(tensor.is_contiguous() for tensor in used)
        self._output_sizes = [form.nbytes for form in outputs]
        self._templates = [
            torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in outputs
        ]
        self._flag_at = spans_of(replied)[-1].start if trace.program.assertions else None
        source = source_of(trace.program, trace.program.integers)
        own_weights = [each.tensor for each in trace.weights]
        self._program = compile_source(source, own_weights, range(len(inputs)), torch.device("cpu"))
        self._client = link.client()
        # On a GPU the batcher has a copy of the weights, and must hear of this process's writes.
        self._weights = own_weights if link.facts.is_on_gpu else []
        self._writes = -1 if any(map(_torch_private.writes_to, self._weights)) else 0

    def _get_ticket(self, call: str, make_plan: Callable[[], Plan]) -> Ticket | Refusal:
        link = self._link
        if not link.allowance.is_available():
            return Refusal(CHANGES_TOO_OFTEN, is_lasting=False)
        with link.allowance.used():
            if answer := link.look_up(call, self._digest):
                return answer
            refusal = Refusal("it was interrupted while it was planned", is_lasting=False)
            try:
                plan = make_plan()
            except Unservable as error:
                refusal = Refusal(str(error))
            except (RuntimeError, MemoryError) as error:  # such as no room for the probes' weights
                refusal = Refusal(f"it cannot be checked ({str(error)[:200]})")
            except WeightsMoved:
                refusal = Refusal("its weights changed while it was checked", is_lasting=False)
            except BaseException:
                link.give_up(call, self._digest, refusal)
                raise
            else:
                return link.install(call, self._digest, plan)
            link.give_up(call, self._digest, refusal)
            return refusal

    def send(self, inputs: list[torch.Tensor]) -> Any:
        """Return the result, or NO_REPLY if torch's check of the batch's arguments failed."""
        if self._weights:
            self._announce_own_writes()
        used = inputs if len(inputs) == len(self._used) else [inputs[i] for i in self._used]
        if not self._is_contiguous:
            used = [tensor.contiguous() for tensor in used]
        request = np.empty(self._length, BYTE)
        request[:HEAD_BYTES] = self._head
        _core.join_pieces(request, HEAD_BYTES, list(map(_data_ptr, used)), self._input_sizes)
        reply = self._client(request)
        if not reply[0]:
            self._link.known.pop(self._digest, None)
            raise UnknownPlan
        if self._flag_at is not None and not reply[self._flag_at]:
            return NO_REPLY
        outputs = list(map(torch.empty_like, self._templates))
        _core.split_pieces(reply, HEAD_BYTES, list(map(_data_ptr, outputs)), self._output_sizes)
        return rebuild(self._result, inputs + outputs)

    def run_here(self, inputs: list[torch.Tensor]) -> Any:
        """Run the traced program, which is faster than the module. Return as `send` does."""
        try:
            outputs, assertions = self._program(1, *inputs)
        except Exception:  # the module itself is to raise it
            return NO_REPLY
        return rebuild(self._result, inputs + outputs) if all(assertions) else NO_REPLY

    def _announce_own_writes(self) -> None:
        writes = sum(map(_torch_private.writes_to, self._weights))
        if writes != self._writes:
            self._writes = writes
            self._link.words[_status.LOADS] = time.monotonic_ns()


class NotNow(Unservable):
    """This call runs in its actor, but the next of its kind may be served."""


def _check_forms(inputs: list[Form], outputs: list[Form], most_bytes: int) -> None:
    for forms in inputs, outputs:
        if odd := next((form.dtype for form in forms if form.dtype not in _DTYPES), None):
            raise Unservable(f"it takes or returns {odd}")
        if spans_of(forms)[-1].stop > most_bytes:
            raise Unservable(f"it takes or returns more than {most_bytes:,} bytes")
    if not any(form.nbytes for form in inputs):
        raise Unservable("its arguments are empty")


def _weight_for_batcher(weight: Weight, link: Link, guard: Guard) -> SharedTensor | Constant:
    """A tensor that is no shared weight travels by value, and is compared at each call."""
    tensor = weight.tensor
    shared = describe(_mirror.shared_version_of(tensor))
    if shared and shared.file in link.facts.files:
        return shared
    if (weight.is_registered or isinstance(tensor, torch.nn.Parameter)) and tensor.numel():
        raise Unservable(f"its weight {weight.label!r} was rebound, and is this process's own")
    if tensor.nbytes > SMALL_BYTES or not tensor.is_contiguous():
        raise Unservable(f"it uses {weight.label!r}, a large tensor that is not a shared weight")
    if tensor.numel():
        guard.note_array(bytes_of(tensor))
    return Constant.of(tensor)
