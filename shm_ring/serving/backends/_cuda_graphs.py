"""`cuda_graphs=True`: a batch is one upload, one replay and one question whether it is done."""

# mypy: allow-untyped-calls
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._records.convert import Array
from ._cuda_capture import GraphSet
from ._cuda_stage import CudaStage, Packing, download
from ._host import bucket, padded_shapes
from ._protocol import Call

_WARM_UPS = 3


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    packing: Packing
    constants: list[tuple[Array, Array]]  # outputs that the model made on the host


Graphs = dict[tuple[Call, int, int], Graph]  # by call, rows and length


class GraphStage(CudaStage):
    """Each graph holds the state's reads and writes, the model and the downloads.

    It is replayed behind its upload, on the stage's stream, and only once the host has seen the
    other stage done. So no event is needed.
    """

    is_serial = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.graphs: Graphs = {}

    def remove(self, call: Call) -> None:
        super().remove(call)
        self.graphs = {key: graph for key, graph in self.graphs.items() if key[0] is not call}

    def capture(self, calls: list[Call], into: GraphSet) -> Graphs:
        return {
            (call, size, length): self._capture(call, size, length, into)
            for call in calls
            for size, length in padded_shapes(call, self.buffers[call].max_batch)
        }

    def _capture(self, call: Call, size: int, length: int, into: GraphSet) -> Graph:
        packing = self.buffers[call].packing(call, size, length)

        def run() -> list[tuple[Array, Array]]:
            return download(packing, call(packing.columns, size, length))

        for packed, _, filler in packing.moves:
            packed[...] = filler
        # These run on the model's stream. So cuBLAS makes its workspace for the capture stream
        # during a capture, in the graphs' own pool, where nothing else can be given that memory.
        for _ in range(_WARM_UPS):
            packing.destination.copy_(packing.source)
            run()
        try:
            graph, constants = into.capture(run)
        except Exception as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise RuntimeError(
                f"cuda_graphs=True: the model cannot be captured ({cause}). A graph can hold no "
                "wait for the device: no .item(), .cpu(), boolean mask, `if` on a tensor or tensor "
                "made from Python values, and distributions need validate_args=False. Take those "
                "out, or serve with cuda_graphs=False"
            ) from error
        return Graph(graph, packing, [(reply, output.copy()) for reply, output in constants])

    def upload(self, call: Call, rows: int, length: int, texts: Sequence[Any]) -> None:
        self._graph = self.graphs[call, bucket(rows, self.buffers[call].max_batch), length]
        self._send(self._graph.packing, rows)
        torch.cuda.set_stream(self._compute)

    def start(self) -> None:
        torch.cuda.set_stream(self._stream)
        self._graph.graph.replay()
        torch.cuda.set_stream(self._compute)
        for reply, constant in self._graph.constants:
            reply[...] = constant

    def done(self) -> bool:
        return bool(self._stream.query())
