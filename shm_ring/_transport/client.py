"""The asking end of a channel."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .. import _core
from .._errors import SpecError
from .._records.convert import as_array
from .awaitable import AsyncCaller
from .awaitable import Pending as Pending
from .handle import Endpoint, Handle
from .methods import Methods, RemoteMethod
from .segment import CLOSE_TIMEOUT, Segment


class Client(AsyncCaller, Handle, _core.Client):
    """Calls a served model with one request: `reply = client(request, timeout=None)`.

    >>> import numpy as np
    >>> from shm_ring import serve
    >>> with serve(np.square, example=0, backend="numpy") as server:
    ...     client = server.client()
    ...     pending = client.submit(3)  # this does not wait
    ...     int(client(2)), int(pending.result())
    (4, 9)

    It comes from `Server.client`, `Channel.client` or `connect`, and you can send it to any
    process. Threads and asyncio tasks may share it, and have any number of calls open at once. With
    `state=` or `params=` it makes one call at a time.

    A call raises `SpecError` if its request does not fit the example, `RemoteError` if the model
    raised, `Timeout` if the reply is late, and `Closed` or `PeerDied` if the server has gone.
    """

    _remote_method = RemoteMethod

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a Client comes from .client() of a channel or server")

    def submit(self, /, *args: Any, **kwargs: Any) -> Pending:
        """Copy a request, given as for a call, and return at once. Requests are sent in order.

        With `state=` or `params=` it waits, for up to `timeout`, if a request that was given up on
        is still unanswered.
        """
        return self._submit(Pending, 0, args, kwargs)

    @property
    def methods(self) -> Methods:
        """The server's `methods=`, as attributes. It can stand in for the model."""
        return Methods(self, self._names_of_methods())

    def _names_of_methods(self) -> tuple[str, ...]:
        return self._attached().methods

    def reset(self, mask: Any = None) -> None:
        """Restore the recurrent state before the next request.

        A boolean `mask` picks rows, and masks add up. Without `state=` this does nothing.
        """
        if mask is None:
            self._reset(None)
            return
        rows = self._attached().info.rows
        array = as_array("mask", mask)
        if (array.dtype != np.bool_ and array.size) or array.ndim != bool(rows):
            shape = f"(n,) with n up to {rows}" if rows else "()"
            raise SpecError(f"mask: expected bool {shape}, got {array.dtype} {array.shape}")
        self._reset(array.tobytes())

    def set_params(self, params: Any, *, timeout: float | None = None) -> None:
        """Replace this client's params, and reset its state.

        They have a leading axis exactly when the server has `rows=`.
        """
        self._control(_core.SET_PARAMS, params, timeout)

    def get_state(self, *, timeout: float | None = None) -> Any:
        """Return the recurrent state that the next request will see, of all `rows=` rows."""
        return self._control(_core.GET_STATE, None, timeout)

    def close(self, *, timeout: float | None = CLOSE_TIMEOUT) -> None:
        """Take no new request, wait up to `timeout` for the replies to those submitted, and close.

        Each `Pending` that was answered keeps its reply. The others raise `Closed`.
        """
        _core.parse_timeout(timeout)
        self._close(failed=False, timeout=timeout)

    def _close_at_once(self) -> None:
        self._close(failed=True, timeout=0)

    def _close(self, failed: bool, timeout: float | None = CLOSE_TIMEOUT) -> None:
        try:
            self._drain(timeout)
        finally:
            self._leave(failed)
            super()._close(failed)

    def _new_seat(self) -> tuple["ClientSeat", _core.Segment]:
        """The C base calls this at the first use, and drops the seat if it has one to share."""
        segment = self._attached()
        return ClientSeat._on(segment), segment.core

    def __enter__(self) -> Self:
        return self._seat()

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), self._params

    def __setstate__(self, params: tuple[int, bytes]) -> None:
        self._start_with_params(*params)


class ClientSeat(Endpoint, _core.ClientSeat):
    """The seat on which one or more clients make their calls; see client_seat.h in csrc."""

    _last_calls: Callable[[], Any] = staticmethod(lambda: None)  # see watcher.calls_of

    def _terms(self, segment: Segment) -> tuple[Any, ...]:
        return None, self._batcher

    def _finish_work(self, timeout: float) -> None:
        self._drain(timeout)
