"""`connect`: a client that follows a name from one server to the next."""

import contextlib
import contextvars
import copy
import errno
import functools
import math
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, NamedTuple, NoReturn, Self, TypeVar

from .. import _checks, _core
from .._errors import Closed, Error, Misuse, SegmentError, SpecError, Timeout
from . import segment as _segment
from .awaitable import AsyncCaller, Pending
from .client import Client
from .methods import RemoteMethod
from .segment import CLOSE_TIMEOUT, Segment

_T = TypeVar("_T")
_POLL = 0.02

# This thread's or task's last reply on any connection: that connection's token, and the version.
# The client that gave the reply is dropped as soon as any thread meets the next server.
_last_reply: contextvars.ContextVar[tuple[object, int | None]] = contextvars.ContextVar(
    "shm_ring last reply", default=(None, None)
)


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
    while found := _attach(name):
        if found.core.is_open():
            # With one mapping, all of this process's clients share their seats.
            return _segment.one_mapping(found)
        if found.core.has_name():  # or else a successor has just taken it
            break
    return None


def _attach(name: str) -> Segment | None:
    try:
        found = _segment.attach(name)
    except SegmentError as error:
        if error.errno != errno.ENOENT:
            raise
        return None
    if found.info.kind != _core.CHANNEL:
        raise SegmentError(errno.EINVAL, f"{name!r} is not a server or a channel")
    return found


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
    _token: object
    _calls_in_state = 0  # those since the last reset that have shaped the recurrent state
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
        self._present, self._has_lost_state = client, self._calls_in_state > 0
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

    def _check_state(self) -> None:
        if self._has_lost_state:
            raise Misuse(
                "the recurrent state is lost, because the server was replaced: call reset() first"
            )

    def _count_call(self, client: Client, method: int) -> int:
        """Before a call: return 1 if it adds to the state, to be taken back if it is refused."""
        if method or not client._attached().specs[_core.STATE]:
            return 0
        self._check_state()
        self._calls_in_state += 1
        return 1

    def _note_reply(self, client: Client) -> None:
        _last_reply.set((self._token, client.version))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(0, args, kwargs)

    def _call(self, method: int, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        def attempt(client: Client, timeout: float | None) -> Any:
            counted = self._count_call(client, method)
            try:
                reply = client._call(method, args, kwargs | {"timeout": timeout})
            except Closed:
                self._calls_in_state -= counted
                raise
            self._note_reply(client)
            return reply

        return self._follow(attempt, _Deadline(kwargs.get("timeout")))

    async def acall(self, /, *args: Any, timeout: float | None = None, **kwargs: Any) -> Any:
        """Make a call without blocking the event loop. Cancelling it withdraws the request."""
        return await self._acall(0, args, kwargs, timeout)

    async def _acall(
        self, method: int, args: tuple[Any, ...], kwargs: dict[str, Any], timeout: float | None
    ) -> Any:
        async def attempt(client: Client, left: float | None) -> Any:
            counted = self._count_call(client, method)
            try:
                reply = await _Caller(client, method).acall(*args, timeout=left, **kwargs)
            except Closed:
                self._calls_in_state -= counted
                raise
            self._note_reply(client)
            return reply

        return await self._afollow(attempt, _Deadline(timeout))

    def _submit(self, kind: Any, method: int, args: Any, kwargs: Any, /, *_: Any) -> Any:
        return _ConnectionPending(self, method, args, kwargs)

    @property
    def version(self) -> int | None:
        """The version of the weights that gave this thread or task its last reply, or None."""
        token, version = _last_reply.get()
        if token is self._token:
            return version
        return self._present.version if self._present else None

    def _names_of_methods(self) -> tuple[str, ...]:
        return self._method_names

    def reset(self, mask: Any = None) -> None:
        if client := self._find_client() or self._present:
            try:
                client.reset(mask)
            except Closed:  # the next server starts from the initial state
                if not self._can_resend(client):
                    raise
        if mask is None:
            self._calls_in_state, self._has_lost_state = 0, False

    def set_params(self, params: Any, *, timeout: float | None = None) -> None:
        self._follow(
            lambda client, left: client.set_params(params, timeout=left), _Deadline(timeout)
        )
        self._calls_in_state, self._has_lost_state = 0, False

    def get_state(self, *, timeout: float | None = None) -> Any:
        def attempt(client: Client, left: float | None) -> Any:
            self._check_state()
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
    connection._name, connection._layout, connection._token = name, layout, object()
    connection._method_names, connection._first_params = methods, params
    return connection


def _is_open(client: Client) -> bool:
    segment = client._mapping
    return segment is not None and segment.core.is_open()


class _Sent(NamedTuple):
    client: Client
    pending: Pending


class _ConnectionPending:
    """Acts as a `Pending`. It keeps a copy of its request, for a successor of the server.

    Several threads or tasks may wait for it. The first to find the successor sends it again.
    """

    def __init__(
        self, connection: Connection, method: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._connection, self._method = connection, method
        self._request: Any = args, kwargs
        self._counted = 0  # see Connection._count_call
        connection._follow(self._send, _Deadline(kwargs.get("timeout")))
        try:
            self._request = copy.deepcopy(self._request)
        except Exception:  # the caller may change it, so it cannot be sent again
            self._request = None

    def _send(self, client: Client, timeout: float | None) -> None:
        args, kwargs = self._request
        self._counted = self._connection._count_call(client, self._method)
        try:
            pending = client._submit(Pending, self._method, args, kwargs | {"timeout": timeout})
        except Closed:
            self._uncount()
            raise
        self._sent = _Sent(client, pending)

    def _uncount(self) -> None:
        self._connection._calls_in_state -= self._counted
        self._counted = 0

    def _resend(self, unanswered: _Sent, client: Client, timeout: float | None) -> None:
        if self._sent is unanswered:
            self._send(client, timeout)

    def _can_resend(self, unanswered: _Sent) -> bool:
        return self._request is not None and self._connection._can_resend(unanswered.client)

    def result(self, *, timeout: float | None = None) -> Any:
        """Wait for the reply. After a `Timeout` it may be tried again."""
        deadline = _Deadline(timeout)
        while True:
            sent = self._sent
            try:
                reply = sent.pending.result(timeout=deadline.left())
            except Closed:
                if not self._can_resend(sent):
                    raise
            else:
                self._connection._note_reply(sent.client)
                return reply
            self._uncount()
            self._connection._follow(functools.partial(self._resend, sent), deadline)

    def done(self) -> bool:
        """Say whether `result()` would return or raise without waiting."""
        if not self._sent.pending.done():
            return False
        try:
            self.result(timeout=0)
        except Error as error:
            return not isinstance(error, Timeout)
        return True

    def __await__(self) -> Generator[Any, None, Any]:
        return self._await().__await__()

    async def _await(self) -> Any:
        async def resend(unanswered: _Sent, client: Client, _: float | None) -> None:
            self._resend(unanswered, client, None)

        while True:
            sent = self._sent
            try:
                reply = await sent.pending
            except Closed:
                if not self._can_resend(sent):
                    raise
            else:
                self._connection._note_reply(sent.client)
                return reply
            self._uncount()
            await self._connection._afollow(functools.partial(resend, sent), _Deadline(None))

    def __reduce__(self) -> NoReturn:
        self._sent.pending.__reduce__()
