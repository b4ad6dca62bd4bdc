"""Descriptors in a pickle that is loaded many times, by many processes.

The sender hands one out until it withdraws it. A receiver fetches it once, and keeps it in
`fetched` until it clears that.
"""

import os
import threading
from typing import Any

from .references import Descriptor, Reference, _Fetch, _sharer

fetched: dict[Any, _Fetch] = {}  # by address


class LastingDescriptor(Reference):
    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor, self._pid = descriptor, os.getpid()
        self._lock = threading.RLock()
        self._key: Any = None  # while it is offered

    def __reduce__(self) -> tuple[Any, ...]:
        _, (address,) = self._descriptor.__reduce__()
        self._entry = _sharer._cache[address[1]]  # how to send it, and how to close it
        self._key = address[1]
        self._offer()
        return _fetch_once, (address,)

    def _offer(self) -> None:
        """multiprocessing's sharer drops an entry when it has served it."""
        _sharer._cache[self._key] = self._send, self._close_in_a_fork

    def _send(self, connection: Any, pid: int) -> None:
        with self._lock:
            if self._key is not None:
                self._offer()
                self._entry[0](connection, pid)

    def _close_in_a_fork(self) -> None:
        if os.getpid() != self._pid:
            self._entry[1]()

    def withdraw(self) -> None:
        with self._lock:
            if self._key is not None:
                _sharer._cache[self._key], self._key = self._entry, None
            self._descriptor.withdraw()


def _fetch_once(address: Any) -> _Fetch:
    if address not in fetched:
        fetched[address] = _Fetch(address)
    return fetched[address]
