"""State dicts of torch modules: describing their entries, and loading them."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..._errors import SpecError
from ..._records.convert import Array
from .._config import Weight
from .._keys import some, unwrapped
from . import _copies
from ._torch_models import module_of

_LOADERS = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


def state_of(weights: Any) -> Any:
    module = module_of(weights)
    return weights if module is None else module.state_dict()


def as_weight(key: str, value: Any) -> tuple[Any, Weight]:
    if isinstance(value, np.ndarray | np.generic) and not np.ma.is_masked(value):
        with contextlib.suppress(TypeError):  # torch has no such dtype
            value = torch.from_numpy(np.array(value, value.dtype.newbyteorder("="), order="C"))
    if hasattr(value, "to_local") and value.to_local().shape == value.shape:  # a whole DTensor
        value = value.to_local()
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    if not is_dense or value.is_quantized or value.is_meta:
        return value, Weight(key)
    if value.numel() and not value.data_ptr():
        raise SpecError(
            f"weight {key!r} has no memory of its own, as when it is sharded: send the full tensor"
        )
    return value, Weight(key, str(value.dtype), tuple(value.shape), value.nbytes)


def from_memory(memory: Array, weight: Weight) -> torch.Tensor:
    dtype = getattr(torch, weight.dtype.removeprefix("torch."))
    if not weight.nbytes:
        return torch.empty(weight.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(memory).view(dtype).view(weight.shape)


def copy_in(memory: Array, weight: Weight, value: Any) -> None:
    _copies.copy_in(from_memory(memory, weight), value)


def _takes_a_copy(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return False
    overlaps = any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return not (overlaps or tensor.is_quantized or tensor.is_inference())


def has_loader(module: nn.Module) -> bool:
    """Without one, a load only copies tensors that are known to fit, and so cannot fail."""
    return not all(map(_takes_a_copy, (*module.parameters(), *module.buffers()))) or any(
        any(getattr(part, hooks, None) for hooks in _HOOKS)
        or any(
            not getattr(getattr(type(part), name), "__module__", "").startswith("torch.nn.modules.")
            for name in _LOADERS
        )
        for part in module.modules()
    )


def load(module: nn.Module, values: dict[str, Any], metadata: Any, strict: bool) -> None:
    """Copy in place, which keeps graphs valid and an LSTM's weights flat."""
    state: Any = collections.OrderedDict(values)
    if has_loader(module):
        _prepare_for_loaders(module, state, metadata)
    elif metadata is not None:
        state._metadata = _own_metadata(module, metadata)
    large = any(map(_copies.is_large, values.values()))
    try:
        with _copies.StreamingCopies() if large else contextlib.nullcontext():
            result = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        if str(error).startswith("Error(s) in loading state_dict"):
            raise SpecError(str(error)) from None
        raise
    if unexpected := getattr(result, "unexpected_keys", None):
        raise SpecError(f"weights {some(unexpected)} are not in the model")
    if strict and (missing := getattr(result, "missing_keys", None)):
        own = module.state_dict()
        if missing := [key for key in missing if as_weight(key, own.get(key))[1].dtype]:
            raise SpecError(f"weights {some(missing)} are missing; strict=False updates only some")


def _prepare_for_loaders(module: nn.Module, state: Any, metadata: Any) -> None:
    own: Any = module.state_dict()
    for key, value in state.items():
        # A loader may keep what it is given, and the weight store will change.
        if type(value) is torch.Tensor and not value.is_quantized:
            state[key] = value.to(getattr(own.get(key), "device", "cpu"), copy=True)
    state._metadata = _own_metadata(module, metadata or {})
    for name, part in module.named_modules():
        # A quantized layer cannot load only some of its keys.
        if type(part).__module__.startswith("torch.ao."):
            prefix = f"{name}." if name else ""
            state._metadata.setdefault(name, own._metadata.get(name, {}))
            for key in own:
                if key.startswith(prefix):
                    state.setdefault(key, own[key])


def _own_metadata(module: nn.Module, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the versions under this module's names. A wrapper's give way to what it wraps."""
    names = [name for name, _ in module.named_modules(remove_duplicate=False)]
    if metadata.keys() != set(names):
        bare = {unwrapped(name): metadata[name] for name in sorted(metadata, key=len)}
        metadata = {name: bare[unwrapped(name)] for name in names if unwrapped(name) in bare}
    # An earlier load with assign=True leaves its mark in a state dict.
    return {name: dict(entry, assign_to_params_buffers=False) for name, entry in metadata.items()}
