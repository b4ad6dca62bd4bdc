"""Models that torch has compiled, exported, scripted or parametrized: what they are made of."""

# mypy: allow-untyped-calls
import contextlib
import inspect
import types
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

_EXPORT = "torch.export._unlift"
_GRAPH_PARTS = {
    "_graph",
    "_tracer_cls",
    "_tracer_extras",
    "meta",
    "range_constraints",
    "train",
    "eval",
}


def bare_callable(model: Any) -> Any:
    """Return the module of a scripted method, or the method that `torch.compile` was given."""
    if isinstance(model, torch.ScriptMethod):
        return torch.jit._recursive.wrap_cpp_module(model.owner)
    if isinstance(model, types.FunctionType):
        return getattr(model, "_torchdynamo_orig_callable", model)
    return model


def reduce(value: Any) -> tuple[Any, ...] | None:
    """Return how to pickle a value of one of these forms, which torch itself does not."""
    if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
        base: Any = type(value).__bases__[0]
        return _new, (base,), base.__getstate__(value), None, None, _parametrize
    if isinstance(value, torch.fx.GraphModule):
        return _new, (Generated,), _generated_state(value)
    if isinstance(value, nn.Module) and type(value).__module__ == _EXPORT:
        return _new, (type(value),), vars(value) | {"forward": _bare(value.forward)}
    if isinstance(value, types.FunctionType) and _is_compiled_here(value):
        return _apply, compiled_parts(value)
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return _find_operator, (str(value),)
    return None


class Generated(nn.Module):
    """A traced or exported module as its generated code. torch would trace that again, and fail."""

    _function: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self, *args, **kwargs)


def _generated_state(module: torch.fx.GraphModule) -> dict[str, Any]:
    module.code  # noqa: B018 (a lazy one generates it now)
    state = {key: value for key, value in vars(module).items() if key not in _GRAPH_PARTS}
    for kind in "_forward_hooks", "_forward_pre_hooks":  # export's own need the graph
        hooks = state[kind].items()
        state[kind] = type(state[kind])(
            (key, hook) for key, hook in hooks if getattr(hook, "__module__", "") != _EXPORT
        )
    return state | {"_function": type(module).forward}


def compiled_parts(function: Any) -> tuple[Any, Any]:
    """Return the context that `torch.compile` made a function with, and what it was made of."""
    from torch._dynamo.eval_frame import _TorchDynamoContext

    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            if isinstance(cell.cell_contents, _TorchDynamoContext):
                return cell.cell_contents, function._torchdynamo_orig_callable
    return as_it_is, function._torchdynamo_orig_callable


def as_it_is(value: Any) -> Any:
    return value


def _apply(function: Any, value: Any) -> Any:
    return function(value)


def _is_compiled_here(function: Any) -> bool:
    """A decorated function of a module is imported by its name, compiled as it is."""
    if "_dynamo" not in function.__code__.co_filename:
        return False
    return hasattr(function, "_torchdynamo_orig_callable") and (
        compiled_parts(function)[0] is not as_it_is
    )


def _bare(checks: Any) -> Any:
    """Return an export's checks of its inputs' shapes, without their wrappers for the compiler."""
    while "/torch/_dynamo/" in getattr(getattr(checks, "__code__", None), "co_filename", ""):
        held = inspect.getclosurevars(checks).nonlocals.values()
        checks = next(each for each in held if isinstance(each, types.FunctionType))
    return checks


def _new(cls: type) -> Any:
    return object.__new__(cls)


def _parametrize(module: Any, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)
    module.__setstate__(attributes)


def _find_operator(name: str) -> Any:
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    return found
