"""A batcher's life, in a process or a thread: build the model, try it, join the channel, serve."""

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

from ... import _core
from ..._errors import Closed, PeerDied, RemoteError
from ..._objects.errors import describe
from ..._transport import segment as _segment
from ..._transport.batcher import Batcher
from ..._transport.segment import Segment
from .._config import ChannelAddress, ModelSignature, Seated, WorkerConfig
from ..backends._open import open_backend
from ..backends._protocol import Backend
from ._model_job import ModelJob
from ._pipeline import Pipeline


class Link(Protocol):
    """To the owner."""

    def send(self, message: Any, /) -> None: ...

    def recv(self) -> Any: ...


class Job(Protocol):
    """What a batcher runs: one model of `serve`, or the plans of shared models."""

    signature: ModelSignature

    def join(self, segment: Segment, address: ChannelAddress, memfd: int) -> None:
        """Get ready, before the batcher takes its seat."""

    def pipeline(self, batcher: Batcher) -> Pipeline: ...


def work(link: Link, config: WorkerConfig, load: Callable[[Backend], Any], memfd: int) -> None:
    """Serve until the channel ends. An error at start-up goes to the owner, and later ones rise."""
    with contextlib.ExitStack() as stack:
        try:
            backend = open_backend(config)
            stack.enter_context(backend.running())
            pipeline = _start(link, backend, load, memfd, stack)
        except BaseException as error:
            with contextlib.suppress(OSError):  # the owner has given up
                link.send(RemoteError(describe(error).decode(errors="replace")))
            stack.__exit__(type(error), error, None)  # so that its seat is left as failed
            return
        with contextlib.suppress(Closed, PeerDied):
            pipeline.run()


def _start(
    link: Link,
    backend: Backend,
    load: Callable[[Backend], Any],
    memfd: int,
    stack: contextlib.ExitStack,
) -> Pipeline:
    config, source = backend.config, load(backend)
    job: Job = source(backend) if config.source == "job" else ModelJob(backend, source)
    link.send(job.signature)

    address: ChannelAddress = link.recv()
    segment = _segment.attach(address.name)  # its own mapping, so as not to keep the owner's
    if segment.info.id != address.identity:
        raise Closed("the server was closed while it started")
    if not config.in_process:
        _core.unlink_with_owner(segment.core)
        stack.callback(segment.core.unlink_if_orphaned)  # should the loop hear of it first
    job.join(segment, address, memfd)
    settings = config.index, config.max_batch, config.max_wait, config.cuda_graphs
    batcher = stack.enter_context(Batcher._on(segment, *settings))
    pipeline = job.pipeline(batcher)
    link.send(Seated(address.is_successor and batcher._inherit()))
    segment.note_name(link.recv())  # with the word to serve
    return pipeline
