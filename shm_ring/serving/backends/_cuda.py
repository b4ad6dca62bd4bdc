"""The CUDA back end. Its columns are on the device, and its work is on streams of its own."""

# mypy: allow-untyped-calls
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..._records.convert import Array
from .._config import WorkerConfig
from .._objects import reachable
from ._cuda_capture import GraphSet, capture_stream, keep_for_ever
from ._cuda_graphs import GraphStage
from ._cuda_stage import EagerStage, time_copies
from ._protocol import Call, Stage
from ._torch import TorchBackend, dense


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


class CudaBackend(TorchBackend):
    def __init__(self, config: WorkerConfig, index: int) -> None:
        super().__init__(config)
        self.device = torch.device("cuda", index)
        # First of all, or pinning memory would start a context on device 0 too.
        torch.cuda.set_device(self.device)
        # The model's stream, and one for each stage.
        self._streams = [torch.cuda.Stream(self.device) for _ in range(3)]
        self._stages: list[Any] = []
        # The graphs in use are captured on one stream, and those that replace them on the other.
        self._graphs = GraphSet(capture_stream(self.device))
        self._spare_stream = capture_stream(self.device)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        torch.cuda.set_stream(self._streams[0])
        default = self.device if self.config.settings["on_cuda"] else contextlib.nullcontext()
        with super().running(), default:
            try:
                yield
            finally:
                self._close()

    def _close(self) -> None:
        """Free the graphs now. Left to the garbage collector, they might go during a capture."""
        try:
            self.synchronize()
        except RuntimeError:
            # On a ruined device, freeing pinned memory or a graph aborts the process.
            keep_for_ever(self)
            return
        self._stages.clear()
        if self.config.cuda_graphs:
            self._graphs.free()

    def build(self, source: Any) -> Any:
        model = super().build(source)
        for part, _ in reachable(model):
            if isinstance(part, torch.nn.RNNBase):  # one that a function closes over, too
                part.flatten_parameters()
        return model

    def _generators(self) -> list[torch.Generator]:
        return [torch.default_generator, torch.cuda.default_generators[self.device.index]]

    def column(self, array: Array) -> Any:
        return torch.from_numpy(array).to(self.device)

    wrap: Any = staticmethod(lambda column: column.detach())

    def unwrap(self, output: Any) -> tuple[Any, np.dtype[Any]]:
        if not isinstance(output, torch.Tensor) or output.is_cpu:
            return super().unwrap(output)
        # A copy between devices waits for the source's stream, and so brings it into our order.
        # torch would conjugate on the host, before the download has arrived.
        tensor = dense(output).detach().to(self.device).resolve_conj().resolve_neg()
        return tensor, _numpy_dtype(tensor.dtype)

    def take(self, table: Any, rows: Any) -> Any:
        return table.index_select(0, rows)

    def put(self, table: Any, rows: Any, column: Any) -> None:
        if isinstance(column, np.ndarray):
            column = self.column(column.copy())
        table.index_copy_(0, rows, column)

    def to_host(self, column: Any) -> Array:
        array: Array = column.numpy(force=True)
        return array

    def stages(self, calls: list[Call], max_batch: int) -> list[Stage]:
        compute, *streams = self._streams
        kind = GraphStage if self.config.cuda_graphs else EagerStage
        cost = time_copies(compute)
        self._stages += [kind(calls, max_batch, stream, compute, cost) for stream in streams]
        return list(self._stages)

    def warm(self, stages: list[Stage], calls: list[Call], max_batch: int) -> None:
        """Calls that have no graphs get them beside the others. Otherwise all are captured again.

        No batch may be under way. After a failure, the graphs that there were still serve.
        """
        if not self.config.cuda_graphs:
            super().warm(stages, calls, max_batch)
            return
        captured = [call for call, _, _ in self._stages[0].graphs]
        if set(captured).isdisjoint(calls):
            self._capture(calls, self._graphs)
            return
        unused = GraphSet(self._spare_stream)
        try:
            self._capture(list(dict.fromkeys([*captured, *calls])), unused)
            self._graphs, unused = unused, self._graphs
        finally:
            self._spare_stream = unused.stream
            unused.free()

    def _capture(self, calls: list[Call], into: GraphSet) -> None:
        # No two graphs run at once, and each downloads its own outputs, so all can share a pool.
        graphs = [stage.capture(calls, into) for stage in self._stages]
        for stage, captured in zip(self._stages, graphs, strict=True):
            stage.graphs.update(captured)

    def synchronize(self) -> None:
        for stream in self._streams:
            stream.synchronize()
