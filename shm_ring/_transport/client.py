"""The asking end of a channel."""

from typing import Any

import numpy as np

from .. import _core
from .._errors import SpecError
from .._records.convert import as_array
from .awaitable import AsyncCaller
from .awaitable import Pending as Pending
from .handle import Endpoint
from .methods import Methods


class Client(AsyncCaller, Endpoint, _core.Client):
    """Asks a batcher or a server: `reply = client(request, timeout=None)`.

    It comes from `Channel.client` or `Server.client`. Threads and asyncio tasks may share it, and
    have any number of calls open at once. With `state=` or `params=` it has one at a time.
    """

    def submit(self, /, *args: Any, **kwargs: Any) -> Pending:
        """Copy a request, given as for a call, and return at once. Requests are sent in order.

        One that has to wait for a slot is dropped if the client is closed first.
        With `state=` or `params=` it waits, for up to `timeout`, if a request that was given up on
        is still unanswered.
        """
        return self._submit(Pending, 0, args, kwargs)

    @property
    def methods(self) -> Methods:
        """The server's `methods=`, as attributes. It can stand in for the model."""
        return Methods(self, self._attached().methods)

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
