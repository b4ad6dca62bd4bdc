"""One adapter for each way to move bytes between processes."""

from .base import Transport
from .cloudtoid import Cloudtoid, CloudtoidPolling
from .faster_fifo import FasterFifo
from .iceoryx2 import Iceoryx2
from .ours import ShmRing, ShmRingArrays
from .posix_queue import PosixQueue
from .pyzmq import PyZmq
from .standard import Pipe, Queue

__all__ = ["ALL", "Transport"]

ALL: tuple[type[Transport], ...] = (
    ShmRing,
    ShmRingArrays,
    Queue,
    Pipe,
    PosixQueue,
    FasterFifo,
    PyZmq,
    Iceoryx2,
    Cloudtoid,
    CloudtoidPolling,
)
