"""What a sender holds until its message is received: descriptors, above all."""

import _thread
import functools
import os
from multiprocessing import resource_sharer
from typing import Any

Sent = resource_sharer.DupFd  # multiprocessing's token for a descriptor that waits in its sender


class Reference:
    """A part of a pickle for which the sender holds something."""

    def withdraw(self) -> None:
        """Let go of it, because the message was not sent."""
        raise NotImplementedError


def withdraw(references: list[Reference]) -> None:
    while references:
        references[-1].withdraw()
        references.pop()


class Descriptor(Reference):
    def __init__(self, sent: Any) -> None:
        self._address = sent._id

    def withdraw(self) -> None:
        waiting = resource_sharer._resource_sharer._cache  # type: ignore[attr-defined]
        if entry := waiting.pop(self._address[1], None):
            _, close = entry
            close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch, (self._address,)


class _Owned(int):
    """A descriptor that closes when dropped, by no Python code, which would swallow a signal."""

    __del__ = property(functools.partial(functools.partial, os.close))


class _Fetch:
    """A descriptor on its way here.

    The sender hands it over only once. So that is done in a thread, where no signal handler runs,
    and an unpickling that was interrupted finds the same one when it is run again.
    """

    def __init__(self, address: Any) -> None:
        self._tokens = [Sent.__new__(Sent)]
        self._tokens[0]._id = address  # type: ignore[attr-defined]
        self._outcome: int | Exception | None = None
        self._arrived = _thread.allocate_lock()
        self._arrived.acquire()

    def _run(self) -> None:
        try:
            token = self._tokens.pop()
        except IndexError:  # the thread of an earlier attempt has it
            return
        try:
            self._outcome = _Owned(token.detach())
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
        return os.dup(self._outcome)


fetched: dict[int, dict[Any, _Fetch]] = {}  # by each thread's call, which drops them as it ends
_kept: dict[Any, _Fetch] = {}  # by calls that were interrupted


def _fetch(address: Any) -> _Fetch:
    own = fetched.setdefault(_thread.get_ident(), {})
    fetch = own[address] = own.get(address) or _kept.get(address) or _Fetch(address)
    _kept.pop(address, None)
    return fetch


def keep_fetched() -> None:
    _kept.update(fetched.get(_thread.get_ident(), {}))
