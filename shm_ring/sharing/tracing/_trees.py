"""A call's arguments or result, taken apart into its tensors and a hashable outline of the rest."""

import collections
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ._verdict import GRADIENTS, Unservable

Outline = tuple[Any, ...]  # begins with the value's class

_PLAIN = {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
_DICTS = (dict, collections.OrderedDict)
_Tensor = torch.Tensor


def outline_of(value: Any, tensors: list[torch.Tensor]) -> Outline:
    """Add the value's tensors to the list, each once, and describe where they stand."""
    kind = type(value)
    if kind is _Tensor:
        if value.requires_grad:
            raise Unservable(GRADIENTS)
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            raise Unservable("it takes or returns a tensor that is not a dense one on the CPU")
        if value.is_conj() or value.is_neg():
            raise Unservable("it takes or returns a conjugated view")
        for index, known in enumerate(tensors):
            if known is value:
                return kind, index
        tensors.append(value)
        return kind, len(tensors) - 1, value.shape, value.dtype, value.is_contiguous()
    if kind is tuple and len(value) == 1:  # the usual arguments, without the cost of a list
        return kind, outline_of(value[0], tensors)
    if kind is tuple or kind is list:
        return kind, *[outline_of(item, tensors) for item in value]
    if kind in _PLAIN or isinstance(value, enum.Enum | np.number | np.bool_):
        return kind, value
    if kind in _DICTS and all(type(key) in _PLAIN for key in value):
        return kind, tuple(value), *[outline_of(item, tensors) for item in value.values()]
    if _is_named_tuple(kind):
        return kind, *[outline_of(item, tensors) for item in value]
    if (
        dataclasses.is_dataclass(kind)
        and hasattr(value, "__dict__")
        and not isinstance(value, dict)
    ):
        return kind, outline_of(vars(value), tensors)
    raise Unservable(f"it takes or returns a {kind.__name__}, which is not tensors or plain values")


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))


def rebuild(outline: Outline, tensors: Sequence[torch.Tensor]) -> Any:
    """Undo `outline_of`, with these tensors in the places of the original ones."""
    kind = outline[0]
    if kind is _Tensor:
        return tensors[outline[1]]
    if kind is tuple or kind is list:
        return kind([rebuild(item, tensors) for item in outline[1:]])
    if kind in _DICTS:
        return kind(zip(outline[1], [rebuild(item, tensors) for item in outline[2:]], strict=True))
    if _is_named_tuple(kind):
        items = [rebuild(item, tensors) for item in outline[1:]]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if type(outline[1]) is tuple:  # a dataclass's attributes, since no plain value is a tuple
        value = object.__new__(kind)
        vars(value).update(rebuild(outline[1], tensors))
        return value
    return outline[1]
