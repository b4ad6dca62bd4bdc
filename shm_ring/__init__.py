"""Batched inference for many processes, and fast queues, pools and rings in shared memory.

These replace what you have, by a change of one line:

- `share` replaces `model.share_memory()`, and batches the calls of other processes.
  `attach_model` finds such a model by its name, and `stats` reports on it.
- `Pool` and `ProcessPoolExecutor` replace the standard ones, and go on when a worker dies.
- `Queue` and `JoinableQueue` replace those of `multiprocessing`. `get_context` returns a context
  that has them and `Pool`. `collate` replaces `default_collate` in a `DataLoader` on that context.
- `vector.VectorEnv` and `vector.make_vec` replace Gymnasium's `AsyncVectorEnv` and `make_vec`.
  `sb3.VecEnv` replaces Stable-Baselines3's `SubprocVecEnv`.

These are the interfaces underneath:

- `serve` runs one copy of a model for many callers, and returns a `Server`. Callers use a `Client`,
  from the server or from `connect`, whose `submit` returns a `Pending`. `Args` describes a call
  with several arguments, and `Ragged` a field whose length varies.
- `Channel` is a server whose loop you write yourself. Its `Batcher` yields each `Batch`.
- `Ring` carries records from each `Producer` to one `Consumer`.
- `Latest` holds one value for any number of readers.
- `get_include` and `get_sources` give the files that a program in C needs.

>>> with Ring(bytes) as ring:
...     ring.producer().put(b"hello")
...     ring.consumer().get()
b'hello'

The exceptions derive from `Error`. They are `Empty`, `Full`, `Timeout`, `Closed`, `PeerDied`,
`WorkerDied`, `RemoteError`, `SpecError`, `NoSeat`, `Misuse` and `SegmentError`.

Importing this package imports neither torch nor Gymnasium.
"""

import sys as _sys
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _sys.platform != "linux":
    raise ImportError(f"shm_ring needs Linux (futexes and /dev/shm), and this is {_sys.platform}")
if not _find_spec("shm_ring._core"):
    raise ImportError(
        f"{__path__[0]} has no built extension. If it is a checkout, run from another folder, "
        "or build it there with: pip install -e ."
    )

from ._errors import (
    Closed,
    Empty,
    Error,
    Full,
    Misuse,
    NoSeat,
    PeerDied,
    RemoteError,
    SegmentError,
    SpecError,
    Timeout,
)
from ._sources import get_include, get_sources
from ._transport.batcher import Batch, Batcher
from ._transport.channel import Channel
from ._transport.client import Client, Pending
from ._transport.latest import Latest
from ._transport.ring import Consumer, Producer, Ring

# The names that cost an actor nothing until they are used, each with its module.
_LAZY = {
    "serve": ".serving.owner._serve",
    "Server": ".serving.owner._server",
    "connect": "._transport.connection",
    "share": ".sharing._share",
    "attach_model": ".sharing._share",
    "stats": ".sharing._share",
    "Args": "._records.example",
    "Ragged": "._records.example",
    "Queue": "._queue",
    "JoinableQueue": "._queue",
    "get_context": "._pool.context",
    "Pool": "._pool.pool",
    "ProcessPoolExecutor": "._pool.executor",
    "WorkerDied": "._pool.errors",
    "collate": "._pool.collate",
}

if _TYPE_CHECKING:
    from ._pool.collate import collate
    from ._pool.context import get_context
    from ._pool.errors import WorkerDied
    from ._pool.executor import ProcessPoolExecutor
    from ._pool.pool import Pool
    from ._queue import JoinableQueue, Queue
    from ._records.example import Args, Ragged
    from ._transport.connection import connect
    from .serving.owner._serve import serve
    from .serving.owner._server import Server
    from .sharing._share import attach_model, share, stats

    __version__: str
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _LAZY:
            return getattr(import_module(_LAZY[name], __name__), name)
        if name in ("vector", "sb3"):
            return import_module(f".{name}", __name__)
        if name == "__version__":
            return import_module("importlib.metadata").version("shm-ring")
        raise AttributeError(f"module 'shm_ring' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Args",
    "Batch",
    "Batcher",
    "Channel",
    "Client",
    "Closed",
    "Consumer",
    "Empty",
    "Error",
    "Full",
    "JoinableQueue",
    "Latest",
    "Misuse",
    "NoSeat",
    "PeerDied",
    "Pending",
    "Pool",
    "ProcessPoolExecutor",
    "Producer",
    "Queue",
    "Ragged",
    "RemoteError",
    "Ring",
    "SegmentError",
    "Server",
    "SpecError",
    "Timeout",
    "WorkerDied",
    "attach_model",
    "collate",
    "connect",
    "get_context",
    "get_include",
    "get_sources",
    "serve",
    "share",
    "stats",
]
