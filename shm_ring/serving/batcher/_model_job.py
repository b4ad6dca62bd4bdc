"""The job of `serve`'s batcher: build the model, try it, check it, and answer with it."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..._transport.batcher import Batcher
from ..._transport.segment import Segment
from .._config import ChannelAddress, Method, ModelSignature, WorkerConfig
from ..backends._host import BlockingStage
from ..backends._protocol import Backend, Call, Stage
from ._batching import BatchingRules
from ._forward import Forward
from ._object_calls import ObjectCall, ObjectReplies
from ._pipeline import Pipeline
from ._review import Review
from ._state import ClientState
from ._thread_tuner import ThreadTuner
from ._trials import Trials
from ._updates import Updater, list_weights

# The first check may take this long, and as long again as this many dry runs.
_CHECK_SECONDS, _CHECK_DRY_RUNS = 10, 200


class ModelJob:
    _segment: Segment
    _updater: Updater

    def __init__(self, backend: Backend, source: Any) -> None:
        config = backend.config
        self._backend = backend
        self._model = model = backend.build(source)
        if not callable(model) and config.methods[0].number == 0:
            raise TypeError(f"factory returned {type(model).__name__}, which is not callable")
        memory = ClientState(backend) if config.state or config.params else None
        self._trials = Trials(backend, model)
        began = time.monotonic()
        has_dry_runs = not all(method.request.spec.is_object for method in config.methods)
        with self._trials.running() if has_dry_runs else contextlib.nullcontext():
            self._calls = [_new_call(backend, model, method, memory) for method in config.methods]
        self._patience = _CHECK_SECONDS + _CHECK_DRY_RUNS * (time.monotonic() - began)
        replies = [call.reply for call in self._calls]
        self.signature = ModelSignature(replies, *list_weights(backend, model))

    def join(self, segment: Segment, address: ChannelAddress, memfd: int) -> None:
        self._segment = segment
        self._updater = Updater(self._backend, self._model, segment, memfd)
        if address.equalise and not self._backend.config.index:
            self._updater.publish()
        else:
            self._updater.catch_up()

    def pipeline(self, batcher: Batcher) -> Pipeline:
        backend, config, trials = self._backend, self._backend.config, self._trials
        self._updater.announce(batcher)
        typed = [call for call in self._calls if isinstance(call, Forward)]
        rules = BatchingRules(backend, self._model, trials, typed, self._segment, batcher)
        with _ending_after(self._patience, config):
            rules.adopt(rules.check())
        calls = list[Call](self._calls)
        has_objects = any(method.returns_objects for method in config.methods)
        if has_objects and str(backend.device) != "cpu":
            stages: list[Stage] = [BlockingStage(backend, calls, batcher._max_batch)]
        else:
            stages = backend.stages(calls, batcher._max_batch)

        def warm() -> None:
            with trials.running(for_graphs=config.cuda_graphs):
                backend.warm(stages, calls, batcher._max_batch)

        if backend.needs_warming() and not has_objects:
            warm()
        backend.synchronize()
        if config.seed is not None:
            backend.seed(config.seed + config.index)
        recapture = warm if config.cuda_graphs else None
        apply = functools.partial(self._updater.apply, batcher, rules, recapture)
        set_threads = backend.thread_setter() if config.most_threads > 1 else None
        tuner = ThreadTuner(config.most_threads, set_threads) if set_threads else None
        return Pipeline(batcher, backend, self._calls, stages, apply, Review(backend, rules), tuner)


def _new_call(
    backend: Backend, model: Any, method: Method, memory: ClientState | None
) -> Forward | ObjectCall:
    if method.request.spec.is_object:
        return ObjectCall(backend, model, method)
    kind = ObjectReplies if method.returns_objects else Forward
    return kind(backend, model, method, None if method.number else memory)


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
