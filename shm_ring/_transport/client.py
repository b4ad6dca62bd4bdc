"""The asking end of a channel."""

from typing import Any, NoReturn

import numpy as np

from .. import _core
from .._errors import Closed, PeerDied, RemoteError, SpecError, Timeout
from .._records.convert import as_array
from .handle import Endpoint


class Client(Endpoint, _core.Client):
    """Asks a batcher or a server: `reply = client(request, timeout=None)`.

    It comes from `Channel.client` or `Server.client`, and has one request in flight at a time.
    """

    def submit(self, request: Any, *, timeout: float | None = None) -> "Pending":
        """Send a request and return at once. To overlap two requests, use two clients.

        It waits, for up to `timeout`, only if a request that was given up on is still unanswered.
        """
        return Pending(self, self._submit(request, timeout))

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


class Pending:
    """A request in flight; see `Client.submit`. Dropping it gives the request up."""

    __slots__ = ("_client", "_error", "_reply", "_serial")

    def __init__(self, client: Client, serial: int) -> None:
        self._client: Client | None = client
        self._serial = serial
        self._reply: Any = None
        self._error: str | None = None

    def done(self) -> bool:
        """Say whether `result()` would return or raise without waiting."""
        try:
            if self._client is not None and self._client._awaits(self._serial):
                self._collect(0)
        except Timeout:
            return False
        except (Closed, PeerDied):
            pass
        return True

    def result(self, *, timeout: float | None = None) -> Any:
        """Wait for the reply.

        After a `Timeout` it may be tried again, until the client sends another request.
        """
        try:
            self._collect(timeout)
        except BaseException:
            self._give_up()
            raise
        if self._error is not None:
            raise RemoteError(self._error)
        return self._reply

    def _collect(self, timeout: float | None) -> None:
        if self._client is not None:
            try:
                self._reply = self._client._result(self._serial, timeout)
            except RemoteError as error:
                self._error = str(error)
            self._client = None

    def _give_up(self) -> None:
        if self._client is not None:
            self._client._unclaim(self._serial)

    __del__ = _give_up

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Pending belongs to the process that submitted it; send its result")
