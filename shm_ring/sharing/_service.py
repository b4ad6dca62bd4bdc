"""The owner's batchers: one for each device, for as long as any process holds one of its models."""

import contextlib
import functools
import os
import queue
import threading
import time
import weakref

import numpy as np

from .._errors import SegmentError
from .._records.example import Ragged, read_example
from ..serving._config import Method, WorkerConfig
from ..serving.backends import _torch
from ..serving.owner._server import Server
from ..serving.owner._start import ChannelShape, start_server
from . import _plan, _status
from ._status import Status
from .batcher._job import SharingJob

# Only what is sent takes memory. A limit on addresses or file sizes may refuse the first shape.
_SHAPES = (
    (ChannelShape(clients=4096, slots=128), (4 << 20) - 4096),
    (ChannelShape(clients=256), 256 << 10),
)
_HEADROOM = 128 << 10  # for a plan's code, and for the lengths that tell plans apart
_POLL = 0.5

_lock = threading.Lock()
_services: dict[str, "Service"] = {}


class Service:
    server: Server
    most_bytes: int

    def __init__(self, device: str, cuda_graphs: bool, threads: int | None) -> None:
        self._device = device
        self._models: list[Status] = []  # opened anew, so that these do not hold them
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        for shape, length in _SHAPES:
            try:
                self.server = _start(device, cuda_graphs, threads, shape, length)
            except (SegmentError, MemoryError):
                if shape is _SHAPES[-1][0]:
                    raise
            else:
                self.most_bytes = length - _HEADROOM
                break

    def add_model(self) -> Status:
        status = _status.create()
        self._models.append(_status.reopen(status.path))
        # Only this much is safe wherever the garbage collector runs.
        weakref.finalize(status, self._news.put, None).atexit = False
        if len(self._models) == 1:
            threading.Thread(target=self._watch, name="shm_ring models", daemon=True).start()
        return status

    def _watch(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._news.get(timeout=_POLL)
                time.sleep(0.01)  # for the rest of the model's descriptors to be closed
            with _lock:
                self._models = [status for status in self._models if status.is_held()]
                if not self._models:
                    if _services.get(self._device) is self:
                        del _services[self._device]
                    break
        self.server.close(timeout=0)


def add_model(device: str, cuda_graphs: bool, threads: int | None) -> tuple[Service, Status]:
    """The options of the model that starts a device's batcher hold for those that join it."""
    with _lock:
        service = _services.get(device)
        if service is None or not service.server.pids:
            service = _services[device] = Service(device, cuda_graphs, threads)
        return service, service.add_model()


def _start(
    device: str, cuda_graphs: bool, threads: int | None, shape: ChannelShape, length: int
) -> Server:
    request = read_example("request", Ragged(np.uint8(0), max=length), call=True)
    config = WorkerConfig(
        backend="torch",
        device=device,
        source="job",
        methods=[Method(_plan.CALL, "", request), Method(_plan.CONTROL, "control", request)],
        settings=_torch.settings() | {"autocast": {}, "on_cuda": False},
        max_batch=_status.MOST_REQUESTS,
        cuda_graphs=cuda_graphs and device != "cpu",
        threads=threads or 1,
        restart=True,
    )
    job = functools.partial(SharingJob, chooses_threads=threads is None)
    return start_server(job, _torch, [config], shape)


def _forget_services() -> None:
    global _lock
    _lock = threading.Lock()
    _services.clear()


os.register_at_fork(after_in_child=_forget_services)
