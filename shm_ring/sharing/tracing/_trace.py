"""One traced call, from its arguments to its program and its guard."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _core
from ..._records.convert import Array
from ...serving.backends import _torch_private
from ...serving.backends._torch_private import storage_id
from ._guard import Guard
from ._lines import LineWatcher
from ._reads import Reads
from ._recorder import Recorder
from ._source import Program
from ._trees import Outline, outline_of
from ._verdict import Unservable, Verdict


class Weight(NamedTuple):
    """A tensor that a program takes from the model or from a global."""

    tensor: torch.Tensor
    label: str
    is_registered: bool  # as a module's parameter or buffer
    is_table: bool  # the program only looks rows up in it


class Trace(NamedTuple):
    program: Program
    weights: list[Weight]
    touched: list[int]  # the inputs that the program may use
    functions: list[str]
    draws: list[int]  # how many numbers each random operator gave
    sizes: list[int]  # of each tensor that was computed from the inputs
    result: Outline  # its tensors are counted through the inputs and then the outputs
    outputs: list[torch.Tensor]  # those that the program made


class Outcome(NamedTuple):
    result: Any
    guard: Guard
    trace: Trace | None
    reason: str  # why there is no trace


class Tracer:
    """Traces one call. One that is not `is_real` is stopped before, or undone after, any effect."""

    def __init__(self, *, is_real: bool) -> None:
        self._is_real = is_real
        self._verdict = Verdict(stops_the_call=not is_real)
        self._watchers = contextlib.ExitStack()
        self._modes: tuple[Any, ...] | None = None  # in force while it watches

    def call(self, function: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Outcome:
        inputs: list[torch.Tensor] = []
        arguments, verdict = outline_of((args, kwargs), inputs), self._verdict
        reads = Reads(verdict)
        recorder = Recorder(inputs, reads, verdict)
        had_gradients = torch.is_grad_enabled()
        try:
            with verdict.judging():
                for root in module, function, *_torch_private.global_forward_hooks():
                    reads.add(root, "self")
            with self._watchers:
                self._watchers.enter_context(recorder)
                self._watchers.enter_context(recorder.operators)
                self._modes = _torch_private.modes_in_force()
                self._watchers.enter_context(LineWatcher(reads, verdict).watching())
                result = function(module, *args, **kwargs)
            if not verdict.reason:
                with verdict.judging():
                    _check_nothing_changed(
                        reads.guard, (args, kwargs), arguments, inputs, had_gradients
                    )
                    return Outcome(
                        result, reads.guard, _finish(recorder, reads, inputs, result), ""
                    )
            return Outcome(result, reads.guard, None, verdict.reason)
        finally:
            if not self._is_real:
                reads.guard.repair()
                torch.set_grad_enabled(had_gradients)

    def has_given_up(self) -> bool:
        """Once a real call is known to be unservable, stop watching it, however long it goes on."""
        # Modes are left in order, so not while the call is inside one of its own.
        is_over = self._is_real and self._verdict.reason
        if is_over and _torch_private.modes_in_force() == self._modes:
            self._watchers.close()
            self._modes = None
        return self._modes is None


def _check_nothing_changed(
    guard: Guard, call: Any, before: Outline, inputs: list[torch.Tensor], had_gradients: bool
) -> None:
    if not guard.holds():
        name = guard.changed_name()
        raise Unservable(f"it writes to {name!r}" if name else "it writes to self or to a global")
    now: list[torch.Tensor] = []
    if outline_of(call, now) != before or list(map(id, now)) != list(map(id, inputs)):
        raise Unservable("it writes to an argument")
    if any(vars(tensor) for tensor in inputs) or torch.is_grad_enabled() != had_gradients:
        raise Unservable("it uses a tensor's attributes, or changes the grad mode")


def _finish(recorder: Recorder, reads: Reads, inputs: list[torch.Tensor], result: Any) -> Trace:
    tensors = list(inputs)
    outline = outline_of(result, tensors)
    outputs = tensors[len(inputs) :]
    if not outputs or not recorder.touched:
        raise Unservable("it computes no tensor from its arguments")
    if _holds_state(result, reads):
        raise Unservable("it returns a part of the model itself")
    for index, output in enumerate(outputs):
        if owner := recorder.owners.get(storage_id(output)):
            raise Unservable(f"it returns a view of {owner}")
        if any(_overlap(output, other) for other in outputs[:index]):
            raise Unservable("it returns two tensors that share memory")
    names = tuple(map(recorder.name_of, outputs))
    program = Program(
        tuple(recorder.lines), tuple(recorder.integers), names, tuple(recorder.assertions)
    )
    weights = [
        Weight(
            tensor,
            reads.tensors[id(tensor)],
            is_registered=reads.is_registered(tensor),
            is_table=id(tensor) not in recorder.computed_with,
        )
        for tensor in recorder.weights
    ]
    sizes = [size for name, size in recorder.sizes.items() if name not in recorder.assertions]
    touched, draws = sorted(recorder.touched), recorder.operators.draws
    return Trace(program, weights, touched, recorder.functions, draws, sizes, outline, outputs)


def _holds_state(value: Any, reads: Reads) -> bool:
    """A served call returns copies, through which the caller could not change the model."""
    if isinstance(value, torch.Tensor | list | dict) and reads.has_reached(value):
        return True
    items = value.values() if isinstance(value, dict) else value
    return isinstance(value, tuple | list | dict) and any(_holds_state(i, reads) for i in items)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    if storage_id(one) != storage_id(other) or not (one.numel() and other.numel()):
        return False
    return bool(np.shares_memory(_elements(one), _elements(other)))


def _elements(tensor: torch.Tensor) -> Array:
    storage, size = tensor.untyped_storage(), tensor.element_size()
    memory = _core.array_at(storage, storage.data_ptr(), np.dtype(np.uint8), (storage.nbytes(),))
    strides = [size * stride for stride in tensor.stride()]
    return np.ndarray(tensor.shape, f"V{size}", memory, size * tensor.storage_offset(), strides)
