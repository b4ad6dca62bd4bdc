"""All that only CUDA runs: streams, events, pinned memory and graph capture."""

# mypy: allow-untyped-calls
from collections.abc import Callable

import torch

from ._devices import Device, Pairs, Run

_WARM_UPS = 3


class CudaCopier:
    """Uploads on a stream of their own, so that they overlap the batch before.

    Downloads stay on the compute stream. They are small, and there they need no `record_stream`
    and finish before the next replay overwrites a graph's outputs.
    """

    def __init__(self, uploads: torch.cuda.Stream, compute: torch.cuda.Stream) -> None:
        self._uploads, self._compute = uploads, compute
        self._began, self._uploaded, self._computed = (
            torch.cuda.Event(enable_timing=True) for _ in range(3)
        )
        self._downloaded = torch.cuda.Event(enable_timing=True, blocking=True)  # a wait sleeps

    def upload(self, pairs: Pairs) -> None:
        self._began.record(self._uploads)
        with torch.cuda.stream(self._uploads):
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
        self._uploaded.record(self._uploads)
        self._compute.wait_event(self._uploaded)

    def download(self, pairs: Pairs) -> None:
        self._computed.record(self._compute)
        for destination, source in pairs:
            # torch would conjugate on the host, before the copy has arrived.
            destination.copy_(source.resolve_conj().resolve_neg(), non_blocking=True)
        self._downloaded.record(self._compute)

    def done(self) -> bool:
        return bool(self._downloaded.query())

    def wait(self) -> int:
        self._downloaded.synchronize()
        up = self._began.elapsed_time(self._uploaded)
        down = self._computed.elapsed_time(self._downloaded)
        return int((up + down) * 1e6)


class CudaDevice(Device):
    def __init__(self, where: torch.device) -> None:
        self.where = torch.device("cuda", where.index or 0)
        # First of all, or pinning memory would start a context on device 0 too.
        torch.cuda.set_device(self.where)
        self._uploads = torch.cuda.Stream(self.where)
        self._compute = torch.cuda.Stream(self.where)
        torch.cuda.set_stream(self._compute)
        self._pool = torch.cuda.graph_pool_handle()

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def copier(self) -> CudaCopier:
        return CudaCopier(self._uploads, self._compute)

    def capture(self, run: Run, refill: Callable[[], None]) -> Run:
        # The compute stream is a side stream, as warm-up and capture both need.
        for _ in range(_WARM_UPS):
            refill()
            run()
        graph = torch.cuda.CUDAGraph()
        # The graphs can share a pool, because each one's outputs are downloaded before the next
        # replay. With "thread_local", another thread's allocation does not break the capture.
        with torch.cuda.graph(
            graph, pool=self._pool, stream=self._compute, capture_error_mode="thread_local"
        ):
            outputs = run()

        def replay() -> list[torch.Tensor]:
            graph.replay()
            return outputs

        return replay

    def synchronize(self) -> None:
        self._uploads.synchronize()
        self._compute.synchronize()
