"""CUDA on CPU torch, so that the real back end runs unchanged where there is no GPU.

A tensor is "on a device" when its storage is marked so. Its operations run at once, but each one is
stamped with the vector clock of its stream, and two accesses with no order between them are a race.
A download into pinned memory arrives only when the host has waited for it, and an upload's source
must stay as it is until then. A graph replays its operations on the same storages.

Graphs hold pools and point to the workspaces of cuBLAS, and those are freed when torch frees them.

This shows ordering, lifetimes and counts of calls. It shows nothing of speed, sizes or the driver.
"""

import contextlib
import os
import tempfile
import threading
from pathlib import Path
from unittest import mock

import torch

from . import machine as _machine
from . import streams
from .modes import Devices, Operations

LOG_VARIABLE = "SHM_RING_SIMULATED_RACES"


def current():
    """Return the simulated machine, or None."""
    return _machine.current


def _replacements(machine):
    def restore(storage, location):
        if location.startswith("cuda"):
            return _machine.place(storage, machine.index(location))

    def tag(storage):
        memory = getattr(storage, "simulated", None)
        return f"cuda:{memory.device}" if memory and memory.device is not None else None

    def start_thread(thread, start=threading.Thread._bootstrap_inner):
        with Devices(), Operations():
            start(thread)

    def seed_all(seed):
        for generator in machine.generators:
            generator.manual_seed(seed)

    cuda = {
        "is_available": lambda: True,
        "is_initialized": lambda: machine.is_initialized,
        "device_count": lambda: _machine.DEVICES,
        "current_device": lambda: machine.index(None),
        "set_device": machine.set_device,
        "get_device_name": lambda device=None: "simulator",
        "mem_get_info": lambda device=None: (1 << 30, 1 << 30),
        "default_generators": machine.generators,
        "manual_seed_all": seed_all,
        "graph_pool_handle": _machine.Pool,
        "empty_cache": machine.allocator.empty_cache,
        "_sleep": lambda cycles: None,
        **{name: getattr(streams, name) for name in streams.__all__},
    }
    private = {
        "_cuda_endAllocateToPool": machine.allocator.end,
        "_cuda_releasePool": machine.allocator.release,
    }
    packages = [(0, tag, restore), *torch.serialization._package_registry]
    return [
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.multiple(torch._C, create=True, **private),
        mock.patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        mock.patch.object(torch.serialization, "_package_registry", packages),
        mock.patch.object(threading.Thread, "_bootstrap_inner", start_thread),
        mock.patch.object(_machine, "current", machine),
        Devices(),
        Operations(),
    ]


def install(stack, log):
    """Simulate in this process until the stack closes."""
    machine = _machine.Machine(log)
    for replacement in _replacements(machine):
        stack.enter_context(replacement)
    return machine


@contextlib.contextmanager
def simulated():
    """Simulate here, and in each new interpreter that imports torch."""
    path = [str(Path(__file__).parent / "boot"), *filter(None, [os.environ.get("PYTHONPATH")])]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile()).name
        variables = {LOG_VARIABLE: log, "PYTHONPATH": os.pathsep.join(path)}
        stack.enter_context(mock.patch.dict(os.environ, variables))
        yield install(stack, log)
