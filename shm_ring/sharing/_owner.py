"""What `share` does to a module, in the process that calls it."""

import os
import secrets
from typing import Any

import torch
from torch import nn

from .. import _checks
from ..serving.backends import _torch, _torch_private
from ..serving.backends._torch_shared import describe
from . import _marks, _names, _service, _status
from ._link import Facts, Link
from ._mirror import Mirror


def share(
    module: nn.Module, device: Any, name: str | None, cuda_graphs: bool, threads: int | None
) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"share() takes a torch.nn.Module, got {type(module).__name__}")
    _torch.check_model(module)
    if name is not None:
        _checks.segment_name(name)
    if threads is not None:
        threads = _checks.count("threads", threads, 1024)
    link = _marks.link_of(module)
    if link is not None and not link.is_owners:
        return  # a stand-in is shared already
    on_gpu = [each for each in _tensors_of(module) if each.is_cuda]
    chosen = _choose_device(device, on_gpu)
    if not on_gpu:
        module.share_memory()
    if link is None:
        link = _new_link(chosen, device == "auto", cuda_graphs, threads, bool(on_gpu))
        _marks.mark(module, link)
    weights = [*module.parameters(), *module.buffers()]
    if on_gpu:
        mirror = Mirror(on_gpu, link.words[_status.LOADS :])
        mirror.watch([module])
        weights += mirror.copies
    files = {source.file for source in map(describe, weights) if source}
    link.facts = link.facts._replace(files=link.facts.files | files)
    if name is not None:
        _names.publish(module, name)


def _tensors_of(module: nn.Module) -> list[torch.Tensor]:
    """Return its weights, and the tensors that its parts have as plain attributes."""
    values = (value for part in module.modules() for value in vars(part).values())
    tensors = [*module.parameters(), *module.buffers(), *values]
    return list({id(each): each for each in tensors if isinstance(each, torch.Tensor)}.values())


def _choose_device(device: Any, on_gpu: list[torch.Tensor]) -> str:
    if isinstance(device, list | tuple):
        raise ValueError("share() takes one device; for two, share a model on each")
    if device == "auto" and on_gpu:
        device = on_gpu[0].device
    elif device == "auto":
        device = "cuda" if torch.cuda.device_count() else "cpu"  # which does not start CUDA
    (checked,) = _torch.check_devices(device)
    return "cuda:0" if checked == "cuda" else checked


def _new_link(
    device: str, is_auto: bool, cuda_graphs: bool, threads: int | None, is_mirror: bool
) -> Link:
    service, status = _service.add_model(device, cuda_graphs, threads)
    facts = Facts(
        identity=secrets.randbits(63),
        owner_pid=os.getpid(),
        server=service.server,
        most_bytes=service.most_bytes,
        is_on_gpu=device != "cpu",
        may_run_in_actors=is_auto and device == "cpu",
        is_mirror=is_mirror,
        files=frozenset(),
        modes=_torch_private.modes_in_force(),
    )
    return Link(facts, status)
