"""The parts of an object that go by reference: the sender holds something until they arrive.

The sender withdraws them if their message is not sent. The receiver can claim each only once, so an
unpickling that was interrupted keeps what it got for when it is run again.
"""

import _thread
import os
from collections.abc import Callable
from multiprocessing import reduction, resource_sharer
from typing import Any

from .. import _core

Token = resource_sharer.DupFd  # multiprocessing's, for a descriptor that waits in its sender

_sharer = resource_sharer._resource_sharer  # type: ignore[attr-defined]

# What has been claimed, by its key. The C side empties a thread's part of `received` as
# its call ends, and moves it to `kept` if the call was interrupted.
received: dict[int, dict[Any, Any]] = {}
kept: dict[Any, Any] = {}


class Reference:
    """A part of a pickle for which the sender holds something.

    The pickler notes it before it calls `__reduce__`. Whatever is first held there can therefore
    be withdrawn, wherever a signal handler raises.
    """

    def withdraw(self) -> None:
        """Let go of it, because the message was not sent."""
        raise NotImplementedError


def withdraw(references: list[Reference], error: BaseException | None = None) -> None:
    while references:
        references[-1].withdraw()
        references.pop()


def claim(key: object, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Return `function(*arguments)`, or what that gave for this key in an interrupted call."""
    own = received.setdefault(_thread.get_native_id(), {})  # gevent replaces get_ident
    if key not in own:
        own[key] = kept[key] if key in kept else function(*arguments)
    kept.pop(key, None)
    return own[key]


def claimed_once(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the reduction that calls `function` once, however often it is interrupted after."""
    return claim, (os.urandom(16), function, arguments)


class Descriptor(Reference):
    """It unpickles as multiprocessing's `DupFd` does: `detach()` returns the descriptor."""

    def __init__(self, source: int | Token) -> None:
        if isinstance(source, Token):
            self._duplicate, self._key = None, source._id[1]  # type: ignore[attr-defined]
        else:  # the key is chosen here, as one that a call returned could be lost to a signal
            self._duplicate, self._key = _core.Descriptor(source), os.urandom(16)

    def _send(self, connection: Any, pid: int) -> None:
        assert self._duplicate
        reduction.send_handle(connection, self._duplicate.fileno(), pid)

    def withdraw(self) -> None:
        if entry := _sharer._cache.pop(self._key, None):
            _, close = entry
            close()

    def __reduce__(self) -> tuple[Any, ...]:
        if _sharer._address is None:  # its first registration starts its thread
            _, key = _sharer.register(None, lambda: None)
            del _sharer._cache[key]
        if self._duplicate:
            _sharer._cache[self._key] = self._send, self._duplicate.close
        return _Fetch, ((_sharer._address, self._key),)


class _Fetch:
    """A descriptor on its way here. It is fetched in a thread, where no signal handler runs."""

    def __init__(self, address: Any) -> None:
        self._tokens = [Token.__new__(Token)]
        self._tokens[0]._id = address  # type: ignore[attr-defined]
        self._outcome: _core.Descriptor | Exception | None = None
        self._arrived = _thread.allocate_lock()
        self._arrived.acquire()

    def _run(self) -> None:
        try:
            token = self._tokens.pop()
        except IndexError:  # the thread of an earlier attempt has it
            return
        try:
            descriptor = token.detach()
            try:
                self._outcome = _core.Descriptor(descriptor)
            finally:
                os.close(descriptor)
        except Exception as error:
            self._outcome = error
        self._arrived.release()

    def detach(self) -> int:
        if self._outcome is None:
            _thread.start_new_thread(self._run, ())
            self._arrived.acquire()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        assert self._outcome is not None
        return os.dup(self._outcome.fileno())
