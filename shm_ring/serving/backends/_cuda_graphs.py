"""`cuda_graphs=True`: a batch is one upload, one replay and one question whether it is done."""

# mypy: allow-untyped-calls
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ..._records.convert import Array
from ._cuda_stage import CudaStage, Packing, download
from ._host import bucket, padded_shapes
from ._protocol import Call

_T = TypeVar("_T")
_WARM_UPS = 3


class Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    packing: Packing
    constants: list[tuple[Array, Array]]  # outputs that the model made on the host


class GraphStage(CudaStage):
    """Each graph holds the state's reads and writes, the model and the downloads.

    It is replayed behind its upload, on the stage's stream, and only once the host has seen the
    other stage done. So no event is needed.
    """

    is_serial = True
    graphs: dict[tuple[Call, int, int], Graph]

    def capture(self, calls: list[Call], pool: Any) -> dict[tuple[Call, int, int], Graph]:
        return {
            (call, size, length): self._capture(call, size, length, pool)
            for call in calls
            for size, length in padded_shapes(call, self._max_batch)
        }

    def _capture(self, call: Call, size: int, length: int, pool: Any) -> Graph:
        packing = self.buffers.packing(call, size, length)

        def run() -> list[tuple[Array, Array]]:
            return download(packing, call(packing.columns, size, length))

        for packed, _, filler in packing.moves:
            packed[...] = filler
        for _ in range(_WARM_UPS):
            packing.destination.copy_(packing.source)
            run()
        graph, constants = _record(run, pool, self._stream.device)
        return Graph(graph, packing, [(reply, output.copy()) for reply, output in constants])

    def upload(self, call: Call, rows: int, length: int, texts: Sequence[Any]) -> None:
        self._graph = self.graphs[call, bucket(rows, self._max_batch), length]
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


def _record(run: Callable[[], _T], pool: Any, device: Any) -> tuple[torch.cuda.CUDAGraph, _T]:
    graph = torch.cuda.CUDAGraph()
    # With "thread_local", another thread's allocation does not break the capture.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        result = run()
    except Exception as error:
        with contextlib.suppress(RuntimeError):  # it only says that something went wrong before
            graph.capture_end()
        _free_generator(device)
        raise RuntimeError(
            f"cuda_graphs=True: the model cannot be captured ({str(error).splitlines()[0]}). "
            "A graph can hold no wait for the device: no .item(), .cpu(), boolean mask, `if` on a "
            "tensor or tensor made from Python values, and distributions need "
            "validate_args=False. Take those out, or serve with cuda_graphs=False"
        ) from error
    graph.capture_end()
    return graph, result


def _free_generator(device: Any) -> None:
    """After a failed capture, torch refuses every random draw until one has ended well."""
    with contextlib.suppress(RuntimeError):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=device)
        graph.capture_end()
