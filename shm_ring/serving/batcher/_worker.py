"""A batcher's life, in a process or a thread: build the model, try it, join the channel, serve."""

import contextlib
import random
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from ..._errors import Closed, PeerDied, RemoteError
from ..._transport import segment as _segment
from ..._transport.batcher import Batcher, describe
from ..._transport.segment import Segment
from .._config import ChannelAddress, ModelSignature, WorkerConfig
from ..backends import _open
from ..backends._weights import WeightStore, list_weights
from ._buckets import Bucketed
from ._forward import Forward
from ._pipeline import Pipeline


def work(
    connection: Connection,
    config: WorkerConfig,
    load: Callable[[torch.device], Any],
    keep: Callable[[Segment], None] = lambda segment: None,
) -> None:
    with connection, torch.no_grad():
        try:
            pipeline = _start(connection, config, load, keep)
            connection.send(None)
        except BaseException as error:
            with contextlib.suppress(OSError):  # the owner has given up
                connection.send(RemoteError(describe(error).decode(errors="replace")))
            return
        connection.close()
        with contextlib.suppress(Closed, PeerDied), pipeline.batcher:
            pipeline.run()


def _start(
    connection: Connection,
    config: WorkerConfig,
    load: Callable[[torch.device], Any],
    keep: Callable[[Segment], None],
) -> Pipeline:
    torch.get_num_threads()  # a thread's first use of torch would undo the next line
    torch.set_num_threads(config.threads)
    device = _open.open_device(config.device)
    model = _build(config, load(device.where), device.where)
    forward = Forward(model, config, device.where)
    with _buffers_kept(model, config):
        # One row shows up a careless squeeze(), but batch norm cannot train on it.
        reply = forward.survey((2, 1) if config.eval or config.max_batch in (1, 2) else (2, 3))
    connection.send(ModelSignature(reply, list_weights(model)))

    invitation: ChannelAddress = connection.recv()
    segment = _segment.attach(invitation.name)  # its own mapping, so as not to keep the owner's
    if segment.info.id != invitation.identity:
        raise Closed("the server was closed while it started")
    keep(segment)
    store = WeightStore(segment)
    if invitation.equalise and store.weights:
        store.load(model) if config.index else store.store(model.state_dict())
    batcher = Batcher._on(segment, config.index, config.max_batch, config.max_wait)._seat()
    with _buffers_kept(model, config):
        run = Bucketed(forward, device, batcher._max_batch) if config.cuda_graphs else forward
    pipeline = Pipeline(batcher, device, forward, run, store)
    if config.seed is not None:
        _seed(config.seed + config.index)
    return pipeline


def _build(config: WorkerConfig, source: Any, device: torch.device) -> Any:
    model = source
    if config.source == "factory":
        with torch.enable_grad(), _seeded(config.build_seed, device):
            model = source(device)
        if not callable(model):
            raise TypeError(f"factory returned {type(model).__name__}, which is not callable")
    if isinstance(model, torch.nn.Module):
        model.to(device).train(not config.eval)
    return model


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    _seed_host(seed)


def _seed_host(seed: int) -> None:
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Seed the generators for a while, and then let them go on from where they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with contextlib.ExitStack() as stack:
        if seed is not None:
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            stack.callback(np.random.set_state, np.random.get_state())
            stack.callback(random.setstate, random.getstate())
            _seed_host(seed)
        yield


@contextlib.contextmanager
def _buffers_kept(model: Any, config: WorkerConfig) -> Iterator[None]:
    """Keep trial runs out of a training-mode module's running statistics."""
    training = isinstance(model, torch.nn.Module) and not config.eval
    saved = {name: buffer.clone() for name, buffer in model.named_buffers()} if training else {}
    yield
    for name, value in saved.items():
        model.get_buffer(name).copy_(value)
