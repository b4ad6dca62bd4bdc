"""Starting a server: its batchers, and then the channel that fits what they answer."""

import os
from typing import Any, NamedTuple

from ..._errors import PeerDied
from ..._process import linux
from ..._transport.channel import create_channel
from ..._transport.segment import Segment
from .._config import ChannelAddress, ModelSignature, WorkerConfig
from .._store import Manifest, head_bytes, write_head
from ..backends._protocol import Library
from ._group import WorkerGroup
from ._server import Server
from ._takeover import NameWatcher, take_name


class ChannelShape(NamedTuple):
    clients: int
    rows: int = 0  # or 0 for no leading axis
    name: str | None = None
    slots: int = 0  # for each client, or 0 for as many as suit their size
    replaces: bool = False  # whichever server has the name


class DiedInCheck(PeerDied):
    """A batcher came through its dry runs, and died before it could serve."""


def start_server(
    source: Any, library: Library, configs: list[WorkerConfig], shape: ChannelShape
) -> Server:
    config, workers, segment = configs[0], WorkerGroup(configs), None
    try:
        workers.start(source, library)
        signature = workers.signature()
        manifest = _manifest(config, signature, workers.memfd)
        segment = _create(configs, signature, manifest, shape)
        write_head(segment, manifest)
        is_built_anew = config.source == "factory" and (len(configs) > 1 or config.restart)
        equalise = is_built_anew and bool(signature.weights)
        try:
            workers.seat(ChannelAddress(segment.name, segment.info.id, equalise))
        except PeerDied as error:
            if config.check_batching and config.makes_up_probes:
                raise DiedInCheck(*error.args) from error
            raise
        if shape.name and shape.replaces:
            take_name(segment, shape.name)
        workers.serve(segment.name)
        if shape.name:
            segment.on_release.append(NameWatcher(segment).stop)
        segment.on_release.append(workers.stop)
        server = Server._on(segment)
        server._is_creator, server._workers = True, workers
    except BaseException:
        try:
            if segment:
                segment.release()
        finally:
            workers.stop(grace=0)
        raise
    return server


def _manifest(config: WorkerConfig, signature: ModelSignature, memfd: int) -> Manifest:
    path, inode = linux.descriptor_path(memfd, os.getpid()), os.fstat(memfd).st_ino
    copies = 2 if config.restart else 1
    return Manifest(config.backend, signature.weights, signature.has_loader, copies, path, inode)


def _create(
    configs: list[WorkerConfig], signature: ModelSignature, manifest: Manifest, shape: ChannelShape
) -> Segment:
    config = configs[0]
    calls = zip(config.methods, signature.replies, strict=True)
    methods = {method.name: (method.request.spec, reply) for method, reply in calls}
    plain = methods.pop("", (None, None))
    return create_channel(
        None if shape.replaces else shape.name,
        [*plain, *(each and each.spec for each in (config.state, config.params))],
        shape.clients,
        shape.rows,
        slots=shape.slots,
        methods=methods,
        restartable=config.restart,
        readers=len(configs),
        store_bytes=head_bytes(manifest, len(configs)),
    )
