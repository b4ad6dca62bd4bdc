"""Shared models that have a name, by which any process of the same user can attach to them.

A thread of the owner answers a small channel of that name. The asker gives the path of a file of
its own, and the owner pickles the model into it: as it is now, with paths in place of its weights.
"""

import errno
import os
import pickle
import threading
import weakref
from typing import Any

import torch
from torch import nn

from .._errors import SegmentError
from .._objects.code import ModelPickler
from .._process import linux
from .._records.example import Args
from .._transport.channel import Channel
from ..serving.backends import _torch_private
from ..serving.backends._torch_shared import SharedTensor, describe
from . import _link, _marks, _mirror, _status

_REQUEST = Args(process=0, descriptor=0)


def publish(module: nn.Module, name: str) -> None:
    """The name lasts for as long as this process holds the module."""
    channel = Channel(_REQUEST, False, name=name)
    arguments = channel.batcher(max_batch=1), weakref.ref(module)
    threading.Thread(target=_answer, args=arguments, name="shm_ring name", daemon=True).start()
    weakref.finalize(module, channel.close).atexit = False


def _answer(batcher: Any, reference: "weakref.ref[nn.Module]") -> None:
    with batcher:
        for batch in batcher:
            given = batch.inputs.kwargs
            try:
                path = linux.descriptor_path(int(given["descriptor"][0]), int(given["process"][0]))
                with open(path, "wb") as file:
                    _Pickler(file).dump(reference())
            except Exception as error:
                batch.fail(error)
            else:
                batch.reply([True])


def attach(name: str, timeout: float | None) -> Any:
    with Channel.attach(name, timeout=timeout) as channel:
        if channel._attached().call_specs(0)[0].keywords != tuple(_REQUEST.kwargs):
            raise SegmentError(errno.EINVAL, f"{name!r} is no shared model: use Channel.attach")
        with open(linux.memory_file("model"), "rb") as file, channel.client() as client:
            client(process=os.getpid(), descriptor=file.fileno())
            return pickle.load(file)


class _Pickler(ModelPickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _marks.Mark):
            return _marks.reduce_mark(value)
        if isinstance(value, _link.Link):
            return _join, (value.facts, value.status.path)
        if isinstance(value, torch.Tensor):
            if _mirror.is_mirrored(value):
                return _mirror.reduce_tensor(value)
            if source := describe(value):
                kind = isinstance(value, nn.Parameter), value.requires_grad
                return _map_tensor, (source, *kind)
        return super().reducer_override(value)


def _join(facts: _link.Facts, status_path: str) -> _link.Link:
    return _link.link_to(facts, _status.reopen(status_path).held())


def _map_tensor(source: SharedTensor, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor = source.view_of(_torch_private.open_shared(source.path, source.file_bytes))
    return nn.Parameter(tensor, requires_grad) if is_parameter else tensor
