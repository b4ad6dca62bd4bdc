"""The handle that `serve` returns."""

import contextlib
import os
import signal
from typing import TYPE_CHECKING, Any

from ... import _checks, _core
from ..._errors import Closed
from ..._process.signals import runs_handlers
from ..._transport.client import Client
from ..._transport.handle import NamedHandle
from ..._transport.segment import CLOSE_TIMEOUT
from ..._transport.stats import SEAT_STATES, Stats, read_stats

if TYPE_CHECKING:
    from ._group import WorkerGroup
    from ._update import Sender

_POLL = 0.05


class Server(NamedHandle):
    """A running model, as `serve` returns it.

    >>> import numpy as np
    >>> from shm_ring import serve
    >>> with serve(np.negative, example=0, backend="numpy") as server:
    ...     int(server.client()(7)), server.stats()["requests"]
    (-7, 1)

    You can send it to other processes, which can then make clients and update the weights. It runs
    until the process that called `serve` closes it or exits.
    """

    _sender: "Sender | None" = None
    _workers: "WorkerGroup | None" = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a Server comes from serve()")

    def client(self) -> Client:
        """Return a callable that takes one request. You can send it to any process."""
        return Client._on(self._attached())

    def update(
        self,
        weights: Any,
        *,
        strict: bool = True,
        cast: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Load new weights between two batches, as `load_state_dict` does. Return their version.

        `weights` is a module or a state dict, on any device; with `backend="numpy"` it may be
        nested. With `strict=False` it may hold only some of the keys, and `cast=True` converts
        between float types. This returns once every batcher runs the new version.

        A wrong key, shape or dtype raises `SpecError`, and an error in the model's own loading code
        `RemoteError`. Either changes nothing. After `Timeout` the update is applied whole or not
        at all.
        """
        from ._update import Sender

        seconds, segment = _checks.seconds("timeout", timeout), self._attached()
        sender = self._sender = self._sender or Sender(segment)
        return sender.send(weights, bool(strict), bool(cast), seconds)

    def stats(self) -> Stats:
        """Return a dict of counts and times since the start, over all the batchers."""
        return read_stats(self._attached())

    @property
    def pids(self) -> list[int]:
        """The batchers' process ids, in the order of `device`."""
        segment = self._attached()
        if segment.core.status().finished:
            return []
        if self._workers and segment.info.creator_pid == os.getpid():
            return self._workers.pids  # which knows of a successor before it has its seat
        seats = map(segment.core.reader, range(segment.info.readers))
        return [seat.pid for seat in seats if SEAT_STATES[seat.state] == "attached"]

    def wait(self) -> None:
        """Block until SIGTERM or SIGINT, or until the server is replaced or closed. Then close.

        Only the main thread can wait for signals.

        Raises:
            PeerDied: The server died.
        """
        core, received = self._attached().core, []
        with contextlib.ExitStack() as stack:
            for number in (signal.SIGTERM, signal.SIGINT) if runs_handlers() else ():
                earlier = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, earlier or signal.SIG_DFL)
            # The handlers stay while it closes, so that batchers outlive a signal to the whole job.
            stack.push(self)
            with contextlib.suppress(Closed):
                while not received:
                    core.check_batchers()
                    _core.pause(_POLL)

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Take no new request, answer those submitted for up to `timeout`, and stop.

        That is in the process that called `serve`. Any other only closes its own handle.
        """
        self._close(failed=False, timeout=_core.parse_timeout(timeout))

    def _close_at_once(self) -> None:
        self._close(failed=True, timeout=0)

    def _close(self, failed: bool, timeout: float = CLOSE_TIMEOUT) -> None:
        self._is_closed = True
        self._sender = self._workers = None
        if (segment := self._mapping) and self._is_creator:
            segment.release(timeout)
        super()._close(failed)
