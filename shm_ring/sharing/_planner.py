"""From one traced call to a program for many: finding the batch axes, and checking them.

The method is traced again on two, three and five calls joined along some axes. If the three
programs differ only in integers that grow evenly with the count, that gives the program for any
count. It is accepted if it keeps the calls apart, and gives each what its own program gives.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._plan import Axis, Code, Form, Runner
from ._verify import MIXES_ROWS, probe_weights, verify
from .tracing._source import source_of
from .tracing._trace import Trace, Tracer
from .tracing._trees import Outline, rebuild
from .tracing._trust import words
from .tracing._verdict import Unservable

_MOST_TRIES, _MOST_SECONDS = 64, 5.0
_COUNTS = (2, 3, 5)
# A batch may be shaped by other steps than a single call is, but not computed by others.
_SHAPING = words("""
    squeeze unsqueeze view reshape flatten unflatten expand expand_as contiguous __getitem__
    transpose permute t T
""")
_NO_AXIS = "no axis of its arguments can hold a batch"
_ONE_DRAW = "it draws random numbers once for a whole batch"


class Planner:
    def __init__(
        self,
        function: Callable[..., Any],
        module: Any,
        arguments: Outline,
        inputs: list[torch.Tensor],
        trace: Trace,
    ) -> None:
        self._function, self._module, self._arguments = function, module, arguments
        self._inputs, self._trace = inputs, trace
        self._used = [inputs[index] for index in trace.touched]
        self._weights: list[torch.Tensor] | None = None

    def make_code(self) -> Code:
        """Raises `Unservable`. It leaves the model and torch's generator as they were."""
        threads = torch.get_num_threads()
        # In a forked process torch's thread pool can hang, and a single call may never have met it.
        torch.set_num_threads(1)
        try:
            with torch.random.fork_rng(devices=[]):
                return self._search()
        finally:
            torch.set_num_threads(threads)

    def _search(self) -> Code:
        if not all(tensor.is_contiguous() for tensor in self._used):
            # Such a tensor may have been copied where a contiguous one would be written to.
            self._trace_on([tensor.contiguous() for tensor in self._used])
        reasons, deadline = set(), time.monotonic() + _MOST_SECONDS
        for axes in itertools.islice(_combinations(self._used), _MOST_TRIES):
            try:
                return self._try(axes)
            except Unservable as error:
                reasons.add(str(error))
            if time.monotonic() > deadline:
                break
        telling = sorted(reasons - {_NO_AXIS}, key=lambda reason: (reason != MIXES_ROWS, reason))
        raise Unservable(telling[0] if telling else _NO_AXIS)

    def _try(self, axes: tuple[Axis, ...]) -> Code:
        single, traces = self._trace, []
        for count in _COUNTS:
            columns = [tensor.expand(count, *tensor.shape).clone() for tensor in self._used]
            traces.append(self._trace_on(list(map(Axis.join, axes, columns))))
            self._check_likeness(traces[-1], traces[0], count)
            output_axes = _output_axes(single, traces)
        integers = zip(*(trace.program.integers for trace in traces), strict=True)
        code = Code(
            source_of(single.program, single.program.integers),
            source_of(traces[0].program, list(map(_in_terms_of_n, integers))),
            tuple(single.touched),
            axes,
            output_axes,
        )
        self._weights = self._weights or probe_weights(single.weights)
        outputs = list(map(Form.of, single.outputs))
        verify(Runner(code, self._weights, "cpu"), self._used, outputs)
        return code

    def _trace_on(self, used: list[torch.Tensor]) -> Trace:
        inputs = list(self._inputs)
        for index, tensor in zip(self._trace.touched, used, strict=True):
            inputs[index] = tensor
        args, kwargs = rebuild(self._arguments, inputs)
        try:
            outcome = Tracer(is_real=False).call(self._function, self._module, args, kwargs)
        except Unservable:
            raise
        except Exception:
            raise Unservable(_NO_AXIS) from None
        if outcome.trace is None:
            raise Unservable(outcome.reason)
        return outcome.trace

    def _check_likeness(self, trace: Trace, first: Trace, count: int) -> None:
        single = self._trace
        is_alike = (
            trace.program._replace(integers=()) == first.program._replace(integers=())
            and _computations(trace) == _computations(single)
            and [id(each.tensor) for each in trace.weights]
            == [id(each.tensor) for each in single.weights]
            and set(trace.touched) <= set(single.touched)
            and len(trace.outputs) == len(single.outputs)
            and bool(trace.program.assertions) == bool(single.program.assertions)
        )
        if not is_alike:
            raise Unservable(_NO_AXIS)
        if trace.draws != [count * draws for draws in single.draws]:
            raise Unservable(_ONE_DRAW)
        # No probe need set off an `any()` or a `max()` over the whole batch, but its size shows it.
        if [size * _COUNTS[0] for size in trace.sizes] != [size * count for size in first.sizes]:
            raise Unservable(MIXES_ROWS)


def _computations(trace: Trace) -> list[str]:
    return [name for name in trace.functions if name not in _SHAPING]


def _in_terms_of_n(values: tuple[int, ...]) -> str:
    step = values[1] - values[0]
    start = values[0] - _COUNTS[0] * step
    if values != tuple(start + step * count for count in _COUNTS):
        raise Unservable(_NO_AXIS)
    return f"({start} + {step} * n)" if step else str(start)


def _output_axes(single: Trace, batches: list[Trace]) -> tuple[Axis | None, ...]:
    """Return the axis of each output that has grown with the count, in all the batches so far."""
    axes = []
    for index, one in enumerate(single.outputs):
        many = [batch.outputs[index] for batch in batches]
        shapes, counts = [each.shape for each in many], _COUNTS[: len(many)]
        fitting = (
            axis
            for axis in _all_axes(one)
            if [_joined_shape(one, axis, count) for count in counts] == shapes
        )
        axis = next(fitting, None)
        if one.dtype != many[-1].dtype or (axis is None and set(shapes) != {one.shape}):
            raise Unservable(_NO_AXIS)
        axes.append(axis if one.numel() else None)
    return tuple(axes)


def _all_axes(tensor: torch.Tensor) -> list[Axis]:
    own = [Axis(index, False) for index in range(tensor.ndim)]
    return own + [Axis(index, True) for index in range(tensor.ndim + 1)]


def _joined_shape(tensor: torch.Tensor, axis: Axis, count: int) -> tuple[int, ...]:
    shape = list(tensor.shape)
    if axis.is_new:
        shape.insert(axis.index, count)
    else:
        shape[axis.index] *= count
    return tuple(shape)


def _candidates(tensor: torch.Tensor) -> list[Axis]:
    """Return the axes that may be a tensor's batch axis, the likeliest first."""
    of_size_one = [index for index, size in enumerate(tensor.shape) if size == 1]
    own = [Axis(index, False) for index in (*of_size_one, 0, 1) if index < tensor.ndim]
    new = [Axis(index, True) for index in (0, 1) if index <= tensor.ndim]
    return list(dict.fromkeys(own + new))


def _combinations(tensors: list[torch.Tensor]) -> Iterator[tuple[Axis, ...]]:
    """Yield one axis for all tensors, then one for all of a shape, and then one for each."""
    choices = list(map(_candidates, tensors))
    shapes = list(dict.fromkeys(tensor.shape for tensor in tensors))
    group_of = [shapes.index(tensor.shape) for tensor in tensors]
    by_group = [choices[group_of.index(group)] for group in range(len(shapes))]
    common = [Axis(0, False), Axis(1, False), Axis(0, True), Axis(1, True)]
    every = itertools.chain(
        (tuple(axis if axis in each else each[0] for each in choices) for axis in common),
        (tuple(axes[group] for group in group_of) for axes in _likeliest_first(by_group)),
        _likeliest_first(choices),
    )
    seen = set()
    for axes in every:
        if axes not in seen:
            seen.add(axes)
            yield axes


def _likeliest_first(choices: list[list[Axis]]) -> list[tuple[Axis, ...]]:
    if math.prod(map(len, choices)) > 4096:
        choices = [each[:2] for each in choices]
    ranked = itertools.islice(itertools.product(*map(enumerate, choices)), 4096)
    ordered = sorted(ranked, key=lambda picks: sum(rank for rank, _ in picks))
    return [tuple(axis for _, axis in picks) for picks in ordered]
