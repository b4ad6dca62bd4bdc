"""Stand-ins for the streams, events and graphs of `torch.cuda`."""

import contextlib

import torch

from . import machine as _machine
from .machine import merge

__all__ = [
    "CUDAGraph",
    "Event",
    "Stream",
    "current_stream",
    "default_stream",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
    "synchronize",
]


class Stream:
    def __init__(self, device=None, priority=0):
        self._machine = _machine.current
        self.device = torch.device("cuda", self._machine.index(device))
        self.clock, self.due = {}, 0.0
        self._machine.streams.append(self)

    def wait_event(self, event):
        self._machine.call("wait_event")
        if not self._machine.is_skipped():
            merge(self.clock, event.clock)

    def wait_stream(self, other):
        self._machine.call("wait_stream")
        if not self._machine.is_skipped():
            merge(self.clock, other.clock)

    def query(self):
        return self._machine.is_skipped() or self._machine.is_done(self.clock, self.due)

    def synchronize(self):
        if not self._machine.is_skipped():
            self._machine.call("synchronize")
            self._machine.wait_for(self.clock)


class Event:
    def __init__(self, blocking=False):
        self._machine = _machine.current
        self.clock, self.due = {}, 0.0

    def record(self, stream=None):
        self._machine.call("record")
        stream = stream or current_stream()
        self.clock, self.due = dict(stream.clock), stream.due

    query = Stream.query
    synchronize = Stream.synchronize


class CUDAGraph:
    """It is captured, fails and is destroyed as in CUDAGraph.cpp of torch 2.11."""

    is_captured = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._machine = machine = _machine.current
        if current_stream() is default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if machine.captures:
            machine.report("two graphs were captured at once")
        self.stream, self.pool = current_stream(), pool or _machine.Pool()
        self.steps, self.workspaces, self.is_invalid = [], set(), False
        machine.allocator.begin(self.pool, self)
        machine.enqueue(self.stream, "setting a graph's random state", writes=[self.pool])
        machine.thread.capture = self
        machine.captures += 1

    def capture_end(self):
        machine = self._machine
        machine.thread.capture = None
        machine.captures -= 1
        machine.generators_are_stuck = self.is_invalid
        if self.is_invalid:
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        machine.allocator.end(self.stream.device.index, self.pool)
        del machine.allocator.recording_pinned[self.pool]
        self.is_captured = True

    def reset(self):
        if not self.is_captured:
            return
        self.is_captured, machine = False, self._machine
        if capture := machine.thread.capture:
            capture.is_invalid = True
        machine.allocator.clear_workspaces(self.stream)
        machine.allocator.release(self.stream.device.index, self.pool)

    __del__ = reset

    def replay(self):
        machine, stream = self._machine, current_stream()
        if not self.is_captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        if any(workspace.is_freed for workspace in self.workspaces):
            machine.report("a graph uses a workspace of cuBLAS that went with another graph")
        machine.call("replay")
        machine.enqueue(stream, "a graph in a shared pool", writes=[self.pool])
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
            for step in self.steps:
                step(stream)


def default_stream(device=None):
    machine = _machine.current
    index = machine.index(device)
    if index not in machine.default_streams:
        machine.default_streams[index] = Stream(index)
    return machine.default_streams[index]


def current_stream(device=None):
    machine = _machine.current
    return machine.thread.streams.get(machine.index(device)) or default_stream(device)


def set_stream(stream):
    thread = _machine.current.thread
    thread.device = stream.device.index
    thread.streams[thread.device] = stream


@contextlib.contextmanager
def stream(chosen):
    previous = current_stream(chosen.device), current_stream()
    set_stream(chosen)
    try:
        yield
    finally:
        for each in previous:
            set_stream(each)


def synchronize(device=None):
    machine = _machine.current
    if not machine.is_skipped():
        machine.call("synchronize")
        for each in list(machine.streams):
            if each.device.index == machine.index(device):
                machine.wait_for(each.clock)


def is_current_stream_capturing():
    return _machine.current.thread.capture is not None
