"""A batcher's life, in a process or a thread: build the model, try it, join the channel, serve."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ... import _core
from ..._errors import Closed, PeerDied, RemoteError
from ..._objects.errors import describe
from ..._transport import segment as _segment
from ..._transport.batcher import Batcher
from .._config import ChannelAddress, ModelSignature, Seated, WorkerConfig
from ..backends._open import open_backend
from ..backends._protocol import Backend, Call
from ._batching import BatchingRules
from ._forward import Forward
from ._pipeline import Pipeline
from ._review import Review
from ._state import ClientState
from ._trials import Trials
from ._updates import Updater, list_weights

# The first check may take this long, and as long again as this many dry runs.
_CHECK_SECONDS, _CHECK_DRY_RUNS = 10, 200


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
    trials = Trials(backend, model)
    began = time.monotonic()
    with trials.running():
        calls = [Forward(backend, model, m, None if m.number else memory) for m in config.methods]
    patience = _CHECK_SECONDS + _CHECK_DRY_RUNS * (time.monotonic() - began)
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
    rules = BatchingRules(backend, model, trials, calls, segment, batcher)
    with _ending_after(patience, config):
        rules.adopt(rules.check())
    plain = list[Call](calls)
    stages = backend.stages(plain, batcher._max_batch)

    def warm() -> None:
        with trials.running(for_graphs=config.cuda_graphs):
            backend.warm(stages, plain, batcher._max_batch)

    if backend.needs_warming():
        warm()
    backend.synchronize()
    if config.seed is not None:
        backend.seed(config.seed + config.index)
    apply = functools.partial(updater.apply, batcher, rules, warm if config.cuda_graphs else None)
    pipeline = Pipeline(batcher, backend, calls, stages, apply, Review(backend, rules))
    link.send(Seated(address.is_successor and batcher._inherit()))
    link.recv()
    return pipeline


@contextlib.contextmanager
def _ending_after(seconds: float, config: WorkerConfig) -> Iterator[None]:
    """A model may hang on a probe. Its process then ends, and `serve` starts one with no probes."""
    timer = threading.Timer(seconds, os._exit, (1,))
    if config.check_batching and config.makes_up_probes and not config.in_process:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
