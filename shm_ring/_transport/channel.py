"""Request and reply: `Channel`."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from .. import _checks, _core
from .._errors import NoSeat, SpecError
from .._records.example import read_example
from .._records.spec import Spec
from . import segment as _segment
from .batcher import Batcher
from .client import Client
from .handle import NamedHandle
from .segment import Segment
from .stats import Stats, read_stats


class Channel(NamedHandle):
    """Many clients ask, and one batcher answers them a batch at a time.

    >>> with Channel(request=0.0, reply=0.0) as channel:
    ...     pending = channel.client().submit(21.0)
    ...     batch = next(channel.batcher())
    ...     batch.reply(2 * batch.inputs)
    ...     float(pending.result())
    42.0

    The channel ends with `finish()`, or when its creator closes it or exits.

    Args:
        request: One row of a request, as an example (see `Ring`). It may be an `Args`, and have
            `Ragged` fields.
        reply: One row of a reply. A `Ragged` field of it has its request's length.
        clients: How many seats there are. The clients of one process share one.
        rows: If set, each request and reply has a leading axis of 0 to this many rows.
        name: For `Channel.attach`. The default is a random one.
    """

    def __init__(
        self,
        request: Any,
        reply: Any,
        *,
        clients: int = 64,
        rows: int | None = None,
        name: str | None = None,
    ) -> None:
        lanes, most_rows = _checks.seats(clients, rows)
        if name is not None:
            _checks.segment_name(name)
        specs = [
            read_example("request", request, call=True).spec,
            read_example("reply", reply, allow_none=True, call=True).spec,
        ]
        self._hold(create_channel(name, specs, lanes, most_rows))
        self._is_creator = True

    @classmethod
    def attach(cls, name: str, *, timeout: float | None = 0) -> Self:
        """Join the channel or server of this name, from any process of the same user.

        It waits up to `timeout` for the name to appear.
        """
        return cls._on(_segment.attach_to("Channel", name, timeout))

    def client(self) -> Client:
        """Return an asking end. It gets its seat at first use, in whichever process that is."""
        return Client._on(self._attached())

    def batcher(self, *, max_batch: int | None = None, max_wait: float | None = None) -> Batcher:
        """Return the answering end, which yields batches until the channel ends.

        A batch leaves when it has `max_batch` rows, when every recently active client waits, or
        `max_wait` seconds after its first request. By default `max_batch` fits a byte budget and
        `max_wait` is tuned from measured times.
        """
        segment = self._attached()
        if segment.info.store_bytes:
            raise NoSeat(f"{self._name!r} belongs to a server, which has its own batcher")
        most = _checks.max_batch(max_batch, segment.info.rows)
        return Batcher._on(segment, 0, most, _checks.seconds("max_wait", max_wait))

    def stats(self) -> Stats:
        """Return a dict of counts and times since the start, as `Server.stats` does."""
        return read_stats(self._attached())

    def finish(self) -> None:
        """End the channel: the batcher's loop stops, and clients raise `Closed`."""
        self._attached().core.finish()


def create_channel(
    name: str | None,
    specs: Sequence[Spec | None],
    clients: int,
    rows: int,
    *,
    methods: Mapping[str, tuple[Spec, Spec]] | None = None,
    **more: Any,
) -> Segment:
    """`specs` are the plain call's request and reply, its state and its params; any may be None."""
    if len(methods or ()) > _core.MAX_METHODS:
        raise ValueError(f"there are more methods than the limit of {_core.MAX_METHODS}")
    for method in methods or ():
        _checks.method_name(method)
    for request, reply in [specs[:2], *(methods or {}).values()]:
        if request and reply:
            _check_reply(request, reply)
    try:
        return _segment.create(
            name, _core.CHANNEL, specs, lanes=clients, rows=rows, methods=methods, **more
        )
    except ValueError as error:
        sizes = f"clients={clients} with rows={rows or None}"
        requests = [specs[0], *(request for request, _ in (methods or {}).values())]
        ragged = [field for spec in requests if spec for field in spec.fields if field.ragged]
        if ragged:
            sizes += f" and {max(ragged, key=lambda field: field.nbytes)}"
        raise ValueError(f"{sizes}: {error}") from None


def _check_reply(request: Spec, reply: Spec) -> None:
    if reply.is_object:
        return
    if reply.takes_args or any(field.is_text for field in reply.fields):
        raise SpecError("reply: Args, Ragged(str) and Ragged(bytes) are for requests only")
    if reply.max_length and not 0 < request.max_length <= reply.max_length:
        raise SpecError(
            "reply: a Ragged reply has its request's length, so the request needs a Ragged array "
            f"with a max of at most {reply.max_length}"
        )
