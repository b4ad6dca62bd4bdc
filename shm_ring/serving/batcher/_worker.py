"""A batcher's life, in a process or a thread: build the model, try it, join the channel, serve."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ... import _core
from ..._errors import Closed, PeerDied, RemoteError
from ..._transport import segment as _segment
from ..._transport.batcher import Batcher, describe
from .._config import ChannelAddress, ModelSignature, Seated, WorkerConfig
from .._objects import Snapshot
from ..backends._open import open_backend
from ..backends._protocol import Backend, Call
from ._forward import Forward
from ._pipeline import Pipeline
from ._state import ClientState
from ._updates import Updater, list_weights

_SNAPSHOT_BYTES = 256 << 20


class Link(Protocol):
    """To the owner."""

    def send(self, message: Any, /) -> None: ...

    def recv(self) -> Any: ...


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
    config = backend.config
    model = backend.build(load(backend))
    if not callable(model) and config.methods[0].number == 0:
        raise TypeError(f"factory returned {type(model).__name__}, which is not callable")
    memory = ClientState(backend) if config.state or config.params else None
    without_trace = functools.partial(_without_trace, backend, model, [])
    with without_trace():
        calls = [Forward(backend, model, m, None if m.number else memory) for m in config.methods]
    link.send(ModelSignature([call.reply for call in calls], *list_weights(backend, model)))

    address: ChannelAddress = link.recv()
    segment = _segment.attach(address.name)  # its own mapping, so as not to keep the owner's
    if segment.info.id != address.identity:
        raise Closed("the server was closed while it started")
    if not config.in_process:
        _core.unlink_with_owner(segment.core)
        stack.callback(segment.core.unlink_if_orphaned)  # should the loop hear of it first
    updater = Updater(backend, model, segment, memfd)
    updater.publish() if address.equalise and not config.index else updater.catch_up()
    settings = config.index, config.max_batch, config.max_wait, config.cuda_graphs
    batcher = stack.enter_context(Batcher._on(segment, *settings))
    updater.announce(batcher)
    plain = list[Call](calls)
    stages = backend.stages(plain, batcher._max_batch)

    def warm() -> None:
        with without_trace():
            backend.warm(stages, plain, batcher._max_batch)

    if backend.needs_warming():
        warm()
    backend.synchronize()
    if config.seed is not None:
        backend.seed(config.seed + config.index)
    apply = functools.partial(updater.apply, batcher, warm if config.cuda_graphs else None)
    pipeline = Pipeline(batcher, backend, calls, stages, apply)
    link.send(Seated(address.is_successor and batcher._inherit()))
    link.recv()
    return pipeline


@contextlib.contextmanager
def _without_trace(backend: Backend, model: Any, displaced: list[Any]) -> Iterator[None]:
    """Undo what trial runs do to the model's buffers, attributes and random generators."""
    config = backend.config
    before = Snapshot(model, budget=_SNAPSHOT_BYTES, shared=config.in_process)
    try:
        with backend.generators_kept():
            yield
    finally:
        before.restore()
    if config.cuda_graphs:
        displaced[:] = before.displaced
