"""The source text of a traced call: writing each torch function down, and running the result.

A program is one line for each function, such as `t2 = torch.nn.functional.linear(x0, w0, w1)`. Its
inputs are `x0, x1, ...` and its weights `w0, w1, ...`. While it is being compared with others, each
integer in it is a `HOLE`, since that is all that may differ between two sizes of batch.
"""

import functools
import math
import re
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...serving.backends import _torch_private
from ._verdict import Unservable

HOLE = "\0"  # which `repr` never writes
_CPU = torch.device("cpu")


class Program(NamedTuple):
    lines: tuple[str, ...]
    integers: tuple[int, ...]  # one for each hole
    outputs: tuple[str, ...]
    assertions: tuple[str, ...]  # tensors that torch's own checks of arguments found to be true


@functools.cache
def _function_names() -> dict[Any, str]:
    names = {}
    for path in _torch_private.FUNCTION_NAMESPACES:
        namespace = functools.reduce(getattr, path.split(".")[1:], torch)
        for name, value in vars(namespace).items():
            if isinstance(value, types.BuiltinFunctionType | types.FunctionType):
                names[value] = f"{path}.{name}"
    for name in dir(torch.Tensor):
        value = getattr(torch.Tensor, name, None)
        if callable(value) and not isinstance(value, type):
            names[value] = f"torch.Tensor.{name}"
    return names


def name_of(function: Any) -> str:
    """Return the expression by which a program finds one of torch's functions."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = function.__self__
        return f"torch.Tensor.{getattr(descriptor, '__name__', '')}.{name}"
    if function not in _function_names():
        raise Unservable(f"it calls {name or function}, which is not one of torch's own functions")
    return _function_names()[function]


def literal(value: Any, tensor_name: Callable[[torch.Tensor], str], integers: list[int]) -> str:
    """Return an argument's source text, and add the values of its holes to `integers`."""

    def each(items: Any) -> str:
        return "".join(f"{literal(item, tensor_name, integers)}, " for item in items)

    if isinstance(value, torch.Tensor):
        return tensor_name(value)
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if type(value) is int:
        integers.append(value)
        return HOLE
    if type(value) in (str, torch.device) and value in ("cpu", _CPU):
        return "device"
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or value is ... or type(value) in (bool, float, str):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, tuple):
        return f"({each(value)})"
    if isinstance(value, list):
        return f"[{each(value)}]"
    if isinstance(value, slice):
        return f"slice({each((value.start, value.stop, value.step))})"
    if isinstance(value, range):
        return f"range({each((value.start, value.stop, value.step))})"
    if isinstance(value, type) and value in (int, float, bool):
        return str(value.__name__)
    raise Unservable(f"it passes a {type(value).__name__} to torch")


def source_of(program: Program, integers: Sequence[object]) -> str:
    """Return a function's text, with these numbers or expressions of `n` in the program's holes."""
    kept = {*program.outputs, *program.assertions}
    last_use = {name: i for i, line in enumerate(program.lines) for name in _temporaries(line)}
    body = []
    for index, line in enumerate(program.lines):
        body.append(line)
        done = sorted({name for name in _temporaries(line) if last_use[name] == index} - kept)
        body += [f"{name} = None" for name in done]  # so that its memory is free for the next line
    body.append(f"return [{', '.join(program.outputs)}], [{', '.join(program.assertions)}]")
    first, *pieces = "\n    ".join(["def run():", *body]).split(HOLE)
    filled = (f"{integer}{piece}" for integer, piece in zip(integers, pieces, strict=True))
    return first + "".join(filled)


def _temporaries(line: str) -> list[str]:
    return re.findall(r"\bt\d+\b", line)


Run = Callable[..., tuple[list[torch.Tensor], list[torch.Tensor]]]


def compile_source(source: str, weights: Sequence[Any], inputs: Sequence[int], device: Any) -> Run:
    """Return `run(n, *inputs)`, which gives the outputs and the assertions for `n` calls."""
    namespace = {f"w{index}": weight for index, weight in enumerate(weights)}
    namespace |= {"torch": torch, "device": device}
    parameters = ", ".join(["n", *(f"x{index}" for index in inputs)])
    text = source.replace("run()", f"run({parameters})", 1)
    exec(compile(text, "<shm_ring plan>", "exec"), namespace)
    run: Run = namespace.pop("run")  # or it would be in a cycle with its globals, and the weights
    return run
