"""Models as torch users have them: finding the module, and copying or pickling each kind."""

# mypy: allow-untyped-calls
import contextlib
import copy
import functools
import io
import pickle
import types
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch import nn

from ..._errors import SpecError
from ..._objects.code import ModelPickler
from .._objects import reachable
from ._numpy import holder_of
from ._torch_following import FollowedModel, Follower
from ._torch_private import forms
from ._torch_shared import SharedModel, SharedTensor, describe

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Unwrapped(nn.Module):
    """Stands in for a data-parallel wrapper, which needs its peers. It has the same keys."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


def module_of(model: Any) -> nn.Module | None:
    module: nn.Module | None = holder_of(
        forms.bare_callable(model), lambda value: isinstance(value, nn.Module)
    )
    return module


def check_model(model: Any) -> None:
    module = module_of(model)
    if module is None:
        return
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise SpecError(f"the model's {name!r} is lazy: call the model once, to make it")
        if tensor.is_meta:
            raise SpecError(f"the model's {name!r} is on the meta device, and has no values")


def set_mode(module: nn.Module, training: bool) -> None:
    """A module that already trains keeps its frozen parts."""
    if training and getattr(module, "training", True):
        return
    try:
        module.train(training)
    except NotImplementedError:  # it is exported or holds such a part, whose mode is fixed
        module.training = training
        for child in module.children():
            set_mode(child, training)


def private_copy(model: Any) -> Any:
    """Copy a module, so that training it cannot tear a reply. What cannot be copied is shared."""
    if not isinstance(model, SharedModel):
        return _copy(model, {})
    original, follower, followed = module_of(model.model), Follower(), {}
    if original is None:  # a function runs on the owner's own tensors
        return model.model
    for tensor, _ in reachable(original):
        if source := model.source_of(tensor):
            followed[id(tensor)] = follower.add(source, *_kind_of(tensor))
    copied = _copy(model.model, followed)
    scripted = {k: followed[id(v)] for k, v in _script_weights(original) if id(v) in followed}
    _put_weights(module_of(copied), scripted)  # TorchScript makes its copies past the memo
    return FollowedModel(follower, copied, _loads_of(model))


def _kind_of(tensor: torch.Tensor) -> tuple[bool, bool]:
    return isinstance(tensor, nn.Parameter) or tensor.requires_grad, tensor.requires_grad


def _loads_of(model: SharedModel) -> SharedTensor | None:
    return describe(model.loads.word) if model.loads else None


def _script_weights(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            yield from part.named_parameters(prefix, recurse=False)
            yield from part.named_buffers(prefix, recurse=False)


def _put_weights(module: Any, weights: dict[str, torch.Tensor]) -> None:
    for path, tensor in weights.items():
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, module), name, tensor)


def _copy(model: Any, memo: dict[int, Any]) -> Any:
    module = module_of(model)
    if module is None:
        return model
    if isinstance(model, torch.ScriptMethod):
        return getattr(copy.deepcopy(module), model.name)
    if isinstance(model, types.FunctionType):
        context, inner = forms.compiled_parts(model)
        return context(_copy(inner, memo))
    with contextlib.suppress(Exception):
        return _deep_copy(model, module, dict(memo))
    shared: dict[int, Any] = {id(part): part for part in module.modules()}
    stubborn = {}
    for part in module.modules():
        for value in vars(part).values():
            try:
                copy.deepcopy(value, dict(shared))
            except Exception:
                stubborn[id(value)] = value
    return _deep_copy(model, module, stubborn | memo)


def _deep_copy(model: Any, module: nn.Module, memo: dict[int, Any]) -> Any:
    for part in reversed(list(module.modules())):
        if isinstance(part, _PARALLEL):
            memo[id(part)] = Unwrapped(copy.deepcopy(part.module, memo))
    if isinstance(model, types.MethodType) and isinstance(module, _PARALLEL):
        return memo[id(module)]
    return copy.deepcopy(model, memo)


class Pickler(ModelPickler):
    """Knows the parts of a model that torch does not pickle."""

    _shared: SharedModel | None = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, SharedModel):
            self._shared, self._follower = value, Follower()
            return FollowedModel, (self._follower, value.model, _loads_of(value))
        if self._shared and (source := self._shared.source_of(value)):
            arguments = self._follower, source, *_kind_of(value)
            return Follower.add, arguments, vars(value) or None, None, None, _set_attributes
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            archive, followed = io.BytesIO(), {}
            torch.jit.save(value, archive)
            if self._shared and isinstance(value, nn.Module):
                followed = {k: v for k, v in _script_weights(value) if self._shared.source_of(v)}
            return _load_script, (archive.getvalue(), followed)
        if isinstance(value, torch.ScriptMethod):
            return getattr, (module_of(value), value.name)
        if isinstance(value, _PARALLEL):
            return Unwrapped, (value.module,)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, _PARALLEL):
            return forms.as_it_is, (value.__self__,)
        if isinstance(value, torch.Generator):
            return _make_generator, (value.device.type, value.get_state().numpy().tobytes())
        return forms.reduce(value) or super().reducer_override(value)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _load_script(archive: bytes, followed: dict[str, torch.Tensor]) -> Any:
    module = torch.jit.load(io.BytesIO(archive), map_location="cpu")
    _put_weights(module, followed)
    return module


def _make_generator(device: str, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def save(model: Any, file: IO[bytes]) -> None:
    """Through torch.save, because a bare pickle triples the memory and unties shared weights."""
    module = types.SimpleNamespace(__name__="shm_ring", Pickler=Pickler, dump=pickle.dump)
    torch.save(model, file, pickle_module=module)


def load(file: IO[bytes], device: torch.device, stays: bool) -> Any:
    def place(storage: Any, tag: str) -> Any:
        # A module is moved later, but that reaches neither the tensors that a function closes
        # over nor a plain attribute that was on a GPU.
        where = "cpu" if stays and tag == "cpu" else str(device)
        return torch.serialization.default_restore_location(storage, where)

    return torch.load(file, map_location=place, weights_only=False)
