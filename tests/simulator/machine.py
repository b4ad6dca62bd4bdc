"""The simulated machine: its clocks, its memory, and what it has seen."""

import collections
import os
import sys
import threading
import time
import traceback
import weakref
from pathlib import Path

import torch

DEVICES = 2
current = None


class Memory:
    """What is known of one storage. Pinned memory has no device."""

    def __init__(self, device):
        self.device = device
        self.written = {}  # each a clock: a count of operations, by stream
        self.read = {}

    def __deepcopy__(self, memo):
        return Memory(self.device)


def place(storage, device):
    storage.simulated = Memory(device)
    return storage


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def memory_of(tensor):
    return getattr(storage_of(tensor), "simulated", None)


def device_of(tensor):
    return getattr(memory_of(tensor), "device", None)


def merge(clock, other):
    for stream, count in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), count)


def covers(clock, other):
    return all(clock.get(stream, 0) >= count for stream, count in list(other.items()))


class Pool(Memory):
    """The private memory of some graphs. It goes back to the driver only in `empty_cache`."""

    def __init__(self):
        super().__init__(0)
        self.holders = 0


class Workspace:
    """The scratch memory of cuBLAS for one thread and stream. Graphs point to it."""

    def __init__(self, pool):
        self.pool, self.is_freed = pool, False


class Allocator:
    """The caching allocator's part in graphs, as in the source of torch 2.11."""

    def __init__(self):
        self.pools = set()  # those that take memory
        self.recording = set()  # the pools that it allocates to, as a capture is under way
        self.recording_pinned = {}  # the same for pinned memory, with a weak reference to the graph
        self.workspaces = {}  # by thread and stream

    def begin(self, pool, graph):
        if any(recorded() is None for recorded in self.recording_pinned.values()):
            current.report("the allocator of pinned memory points to a graph that is gone")
        if pool in self.recording or pool in self.recording_pinned:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        if pool in self.pools and not pool.holders:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED")
        pool.holders += 1
        self.pools.add(pool)
        self.recording.add(pool)
        self.recording_pinned[pool] = weakref.ref(graph)

    def end(self, device, pool):
        if pool not in self.recording:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.recording.remove(pool)

    def release(self, device, pool):
        pool.holders -= 1
        if pool.holders < 0:
            current.report("a pool was released more often than it was held")

    def workspace(self, stream, pool):
        key = threading.get_ident(), stream
        return self.workspaces.setdefault(key, Workspace(pool))

    def clear_workspaces(self, stream):
        for key in [key for key in self.workspaces if key[1] is stream]:
            self.workspaces.pop(key).is_freed = True

    def empty_cache(self):
        if not self.recording:
            in_use = {workspace.pool for workspace in self.workspaces.values()}
            self.pools = {pool for pool in self.pools if pool.holders or pool in in_use}


class Thread(threading.local):
    device = 0
    making = None  # the device of the call in progress, where its new tensors are
    capture = None

    def __init__(self):
        self.streams = {}


class Machine:
    """Tests may clear `running`, set `delay` or `skipped_wait`, and read `calls` and `races()`."""

    def __init__(self, log):
        self._log = log
        self.thread = Thread()
        self.lock = threading.RLock()
        self.host = {}  # what the host has waited for
        self.allocator = Allocator()
        self.captures = 0  # under way, in all threads
        self.streams = []
        self.default_streams = {}
        self.generators = tuple(torch.Generator() for _ in range(DEVICES))
        self.is_initialized = self.is_ruined = self.generators_are_stuck = False
        self.running = threading.Event()
        self.running.set()
        self.delay = 1e-4  # from an operation until a query may find it done
        self.skipped_wait = None  # the file and line of a wait that is to do nothing
        self.calls = []  # all but those queries that found work under way
        self.pending = collections.defaultdict(list)  # uploads and downloads, until waited for

    def index(self, device):
        self.is_initialized = True
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.thread.device if index is None else index

    def set_device(self, device):
        self.thread.device = self.index(device)

    def races(self):
        """Return those of all processes since the last call."""
        found = Path(self._log).read_text()
        os.truncate(self._log, 0)
        return found

    def report(self, what):
        with open(self._log, "a") as log:
            log.write(f"{what}\n{''.join(traceback.format_stack(limit=12))}\n")

    def call(self, name):
        if self.is_ruined:
            raise RuntimeError("CUDA error: device-side assert triggered")
        self.calls.append(name)

    def is_skipped(self):
        """Say whether the wait that calls this was called from `skipped_wait`."""
        caller = sys._getframe(2)
        return (caller.f_code.co_filename, caller.f_lineno) == self.skipped_wait

    def enqueue(self, stream, name, reads=(), writes=()):
        with self.lock:
            merge(stream.clock, self.host)
            stream.clock[stream] = stream.clock.get(stream, 0) + 1
            stream.due = time.monotonic() + self.delay
            stamp = {stream: stream.clock[stream]}
            for memory in (*reads, *writes):
                if not covers(stream.clock, memory.written):
                    self.report(f"{name} may come before a write on another stream")
            for memory in writes:
                if not covers(stream.clock, memory.read):
                    self.report(f"{name} may overwrite what another stream has yet to read")
                memory.written, memory.read = stamp, {}
            for memory in reads:
                merge(memory.read, stamp)
            return stamp

    def refuse_in_capture(self, what):
        if capture := self.thread.capture:
            capture.is_invalid = True
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")

    def wait_for(self, clock):
        self.refuse_in_capture("a wait")
        if not covers(self.host, clock):
            assert self.running.wait(60), "the test left the device paused"
        if self.is_ruined:
            self.call("a wait")
        with self.lock, torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            merge(self.host, clock)
            for kind, copies in self.pending.items():
                self.pending[kind] = [copy for copy in copies if not covers(self.host, copy[0])]
                for stamp, arrive in copies:
                    if covers(self.host, stamp):
                        arrive()

    def is_done(self, clock, due):
        is_late = not self.running.is_set() or time.monotonic() < due
        if is_late and not covers(self.host, clock):
            return False
        self.call("query")
        self.wait_for(clock)
        return True
