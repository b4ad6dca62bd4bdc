"""`connect`: a client that follows a name from one server to the next."""

import contextlib
import copy
import errno
import math
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NoReturn, Self, TypeVar

from .. import _checks, _core
from .._errors import Closed, Error, Misuse, SegmentError, SpecError, Timeout
from . import segment as _segment
from .awaitable import AsyncCaller, Pending
from .client import Client
from .methods import RemoteMethod
from .segment import CLOSE_TIMEOUT, Segment

_T = TypeVar("_T")
_POLL = 0.02


def connect(name: str, *, timeout: float | None = 0) -> Client:
    """Return a client of whichever server has this name, now and later.

    While no server has it, calls wait, within their own timeouts. A takeover fails no call, and a
    server's death fails only those that were open.

    Args:
        name: The `name=` of `serve`.
        timeout: How long to wait for the first server.

    Raises:
        SegmentError: No server had the name within `timeout`.
    """
    _checks.segment_name(name)
    deadline = _Deadline(timeout)
    while not (segment := _open_segment(name)):
        if deadline.has_passed():
            raise SegmentError(
                errno.ENOENT,
                f"no server is named {name!r}: it has ended, has not started yet, or sees another "
                "/dev/shm",
            )
        _core.pause(deadline.pause())
    return _revive(name, _layout_of(segment), segment.methods, None)


def _open_segment(name: str) -> Segment | None:
    """Return the channel of this name, if it takes requests."""
    try:
        found = _segment.attach(name)
        if found.info.kind != _core.CHANNEL:
            raise SegmentError(errno.EINVAL, f"{name!r} is not a server or a channel")
        # With one mapping, all of this process's clients share their seats.
        return _segment.find(name, found.info.id) if found.core.is_open() else None
    except SegmentError as error:
        if error.errno != errno.ENOENT:
            raise
        return None


def _layout_of(segment: Segment) -> str:
    records = [segment.core.fields(side) for side in range(len(segment.specs))]
    return repr((segment.info.rows, segment.info.text, records))


class _Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._time = time.monotonic() + _core.parse_timeout(timeout)

    def left(self) -> float | None:
        return None if self._time == math.inf else max(self._time - time.monotonic(), 0)

    def has_passed(self) -> bool:
        return time.monotonic() >= self._time

    def pause(self) -> float:
        return max(min(_POLL, self._time - time.monotonic()), 0)


class _Caller(AsyncCaller):
    def __init__(self, client: Client, number: int) -> None:
        self._client, self._number = client, number


class _ConnectionMethod(RemoteMethod):
    async def acall(self, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        return await self._client._acall(self._number, args, kwargs, timeout)


class Connection(Client):
    """Makes each call on an ordinary client of the present server, and has no seat of its own.

    A call that a closing server refuses, or leaves unanswered, is sent again to its successor.
    """

    _remote_method = _ConnectionMethod
    _layout: str
    _method_names: tuple[str, ...]
    _first_params: tuple[int, bytes] | None
    _present: Client | None = None
    _has_state = False  # the server holds some that a reset has not cleared
    _has_lost_state = False

    def _find_client(self) -> Client | None:
        """Return a client of the server that has the name, if one does."""
        if self._is_closed:
            raise Closed("this client is closed")
        present = self._present
        if present and _is_open(present):
            return present
        if not (segment := _open_segment(self._name)):
            return None
        if _layout_of(segment) != self._layout:
            raise SpecError(
                f"the server that now has the name {self._name!r} has other requests, replies, "
                "methods or rows than the one that this client first met: connect() again"
            )
        client = Client._on(segment)
        if params := self._present_params():
            client._start_with_params(*params)
        self._present, self._has_lost_state = client, self._has_state
        return client

    def _present_params(self) -> tuple[int, bytes] | None:
        return self._present._params if self._present else self._first_params

    def _check_time(self, deadline: _Deadline) -> None:
        if deadline.has_passed():
            raise Timeout(f"no server had the name {self._name!r} in time") from None

    def _can_resend(self, client: Client) -> bool:
        """After `Closed`: say whether it was the server that closed."""
        return not self._is_closed and not _is_open(client)

    def _follow(self, attempt: Callable[[Client, float | None], _T], deadline: _Deadline) -> _T:
        while True:
            if not (client := self._find_client()):
                self._check_time(deadline)
                _core.pause(deadline.pause())
                continue
            try:
                return attempt(client, deadline.left())
            except Closed:
                if not self._can_resend(client):
                    raise

    async def _afollow(
        self, attempt: Callable[[Client, float | None], Awaitable[_T]], deadline: _Deadline
    ) -> _T:
        import asyncio

        while True:
            if not (client := self._find_client()):
                self._check_time(deadline)
                await asyncio.sleep(deadline.pause())
                continue
            try:
                return await attempt(client, deadline.left())
            except Closed:
                if not self._can_resend(client):
                    raise

    def _use_state(self, client: Client, method: int) -> None:
        if method or not client._attached().specs[_core.STATE]:
            return
        if self._has_lost_state:
            raise Misuse(
                "the recurrent state is lost, because the server was replaced: call reset() first"
            )
        self._has_state = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(0, args, kwargs)

    def _call(self, method: int, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        def attempt(client: Client, timeout: float | None) -> Any:
            self._use_state(client, method)
            return client._call(method, args, kwargs | {"timeout": timeout})

        return self._follow(attempt, _Deadline(kwargs.get("timeout")))

    async def acall(self, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        """Make a call without blocking the event loop. Cancelling it withdraws the request."""
        return await self._acall(0, args, kwargs, timeout)

    async def _acall(
        self, method: int, args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float | None
    ) -> Any:
        def attempt(client: Client, left: float | None) -> Awaitable[Any]:
            self._use_state(client, method)
            return _Caller(client, method).acall(*args, timeout=left, **kwargs)

        return await self._afollow(attempt, _Deadline(timeout))

    def _submit(self, kind: Any, method: int, args: Any, kwargs: Any, /, *_: Any) -> Any:
        return _ConnectionPending(self, method, args, kwargs)

    @property
    def version(self) -> int | None:
        """The version of the weights that gave this thread or task its last reply, or None."""
        return self._present.version if self._present else None

    def _names_of_methods(self) -> tuple[str, ...]:
        return self._method_names

    def reset(self, mask: Any = None) -> None:
        if client := self._find_client() or self._present:
            client.reset(mask)
        if mask is None:
            self._has_state = self._has_lost_state = False

    def set_params(self, params: Any, *, timeout: float | None = None) -> None:
        self._follow(
            lambda client, left: client.set_params(params, timeout=left), _Deadline(timeout)
        )
        self._has_state = self._has_lost_state = False

    def get_state(self, *, timeout: float | None = None) -> Any:
        def attempt(client: Client, left: float | None) -> Any:
            if self._has_lost_state:
                self._use_state(client, 0)
            return client.get_state(timeout=left)

        return self._follow(attempt, _Deadline(timeout))

    def _close(self, failed: bool, timeout: float | None = CLOSE_TIMEOUT) -> None:
        self._is_closed = True
        if self._present:
            self._present._close(failed, timeout)

    def __enter__(self) -> Self:
        if client := self._find_client():
            with contextlib.suppress(Closed):
                client._seat()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_closed:
            raise Closed("this client is closed")
        return _revive, (self._name, self._layout, self._method_names, self._present_params())


def _revive(
    name: str, layout: str, methods: tuple[str, ...], params: tuple[int, bytes] | None
) -> Connection:
    connection = Connection.__new__(Connection)
    connection._name, connection._layout = name, layout
    connection._method_names, connection._first_params = methods, params
    return connection


def _is_open(client: Client) -> bool:
    segment = client._mapping
    return segment is not None and segment.core.is_open()


class _ConnectionPending:
    """Acts as a `Pending`. It keeps a copy of its request, for a successor of the server."""

    def __init__(
        self, connection: Connection, method: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._connection, self._method = connection, method
        self._request: Any = args, kwargs
        self._client: Client | None = None
        connection._follow(self._send, _Deadline(kwargs.get("timeout")))
        try:
            self._request = copy.deepcopy(self._request)
        except Exception:  # the caller may change it, so it cannot be sent again
            self._request = None

    def _send(self, client: Client, timeout: float | None) -> None:
        args, kwargs = self._request
        self._connection._use_state(client, self._method)
        self._pending = client._submit(Pending, self._method, args, kwargs | {"timeout": timeout})
        self._client = client

    def _can_resend(self) -> bool:
        assert self._client
        return self._request is not None and self._connection._can_resend(self._client)

    def result(self, *, timeout: float | None = None) -> Any:
        """Wait for the reply. After a `Timeout` it may be tried again."""
        deadline = _Deadline(timeout)
        while True:
            try:
                return self._pending.result(timeout=deadline.left())
            except Closed:
                if not self._can_resend():
                    raise
            self._connection._follow(self._send, deadline)

    def done(self) -> bool:
        """Say whether `result()` would return or raise without waiting."""
        if not self._pending.done():
            return False
        try:
            self.result(timeout=0)
        except Error as error:
            return not isinstance(error, Timeout)
        return True

    def __await__(self) -> Generator[Any, None, Any]:
        return self._await().__await__()

    async def _await(self) -> Any:
        async def send(client: Client, _: float | None) -> None:
            self._send(client, None)

        while True:
            try:
                return await self._pending
            except Closed:
                if not self._can_resend():
                    raise
            await self._connection._afollow(send, _Deadline(None))

    def __reduce__(self) -> NoReturn:
        self._pending.__reduce__()
