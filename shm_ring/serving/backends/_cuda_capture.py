"""Capturing CUDA graphs and freeing them, in the order that torch's allocators need.

The graphs that were captured on one stream share its cuBLAS workspace, and torch frees that when
any one of them is destroyed (https://github.com/pytorch/pytorch/issues/193402). So they are kept
in one `GraphSet` and freed together, and the set that replaces them is captured on another stream.
"""

# mypy: allow-untyped-calls
import contextlib
import ctypes
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ._torch_private import leave_pool

_T = TypeVar("_T")

# A process may capture only one graph at a time, and may free none meanwhile.
_turn = threading.RLock()


def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a stream that is unlikely to carry any other work, which a capture would take in.

    torch hands out the same 32 streams of each priority in turn, and few ask for a high one.
    """
    return torch.cuda.Stream(device, priority=-1)


def keep_for_ever(value: Any) -> None:
    """Never run its destructor, not even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class GraphSet:
    """Graphs that share a capture stream and a pool of memory. No two of them may run at once."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, run: Callable[[], _T]) -> tuple[torch.cuda.CUDAGraph, _T]:
        """Return a graph of what `run` does, and its result. A failure spares the other graphs."""
        with _turn, _without_garbage_collection(), torch.cuda.stream(self.stream):
            graph = self._begin()
            try:
                result = run()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error says more
                    self._end(graph)
                raise
            self._end(graph)
            self.stream.synchronize()  # a capture begins by setting the graph's random state there
        return graph, result

    def free(self) -> None:
        """Destroy the graphs, none of which may be running, and give their memory to the driver."""
        with _turn:
            while self._graphs:
                self._graphs.pop().reset()
            with contextlib.suppress(RuntimeError):  # the program is capturing a graph of its own
                torch.cuda.empty_cache()

    def _begin(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # With "thread_local", another thread's allocation does not break the capture.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # the device is ruined
                self._undo_failed_capture(graph)
            raise
        self._graphs.append(graph)

    def _undo_failed_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        """Do what torch leaves undone when CUDA refuses a capture."""
        # The allocator of pinned memory may still point to this graph and record to its pool, and
        # Python cannot tell it to stop. So the graph stays, and later ones get another pool.
        keep_for_ever(graph)
        failed_pool, self._pool = self._pool, torch.cuda.graph_pool_handle()
        leave_pool(self.stream.device.index, failed_pool)
        # torch refuses every random draw until a capture has ended well.
        harmless = self._begin()
        torch.zeros(1, device=self.stream.device)
        harmless.capture_end()
        self._graphs.append(harmless)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector might destroy a graph of the program's own, which would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
