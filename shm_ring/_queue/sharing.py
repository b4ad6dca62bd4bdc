"""How a queue reaches another process, and who keeps it alive meanwhile.

A queue is a file with no name, which lives while some process has it open. A child that is being
started inherits a descriptor. Any other receiver opens a holder's through /proc, and then signs a
receipt, until which the sender keeps the queue.
"""

import _thread
import contextlib
import errno
import os
import time
import weakref
from collections.abc import Iterator
from multiprocessing import context, reduction, util
from typing import Any, NamedTuple

from .._errors import SegmentError
from .._records import objects
from .._records.references import Reference
from .._transport import exit as _exit
from . import native

_LEAST_PAUSE = 0.01
_MOST_UNCHECKED = 16  # pickles that are made between two looks, while few are kept

_held: weakref.WeakValueDictionary[int, native.Holding] = weakref.WeakValueDictionary()


def create(queue: "native.Queue[Any]", maxsize: int) -> None:
    _register(queue, native.create(maxsize, objects))


def _register(queue: "native.Queue[Any]", holding: native.Holding) -> None:
    queue._bind(holding)
    _held[holding.identify()[0]] = holding
    _exit.ensure(_finish_all, _exit.AFTER_CHILDREN)


def _finish_all() -> None:
    for ref in _held.valuerefs():
        if holding := ref():
            holding.finish()


def _bind_to_held(queue: "native.Queue[Any]", identity: int) -> bool:
    holding = _held.get(identity)
    return holding is not None and queue._bind(holding)


def _twin(holding: native.Holding) -> "native.Queue[Any]":
    """Return an object that holds the queue for as long as it lives."""
    twin: native.Queue[Any] = native.Queue()
    twin._bind(holding)
    return twin


class Address(NamedTuple):
    """Where a pickled queue can be found."""

    identity: int
    pid: int
    descriptor: int
    receipt: int

    def bind(self, queue: "native.Queue[Any]") -> None:
        if not _bind_to_held(queue, self.identity):
            _register(queue, self._open())
        if _keeper.kept.pop(self, None) is None:
            queue._hold().sign_receipt(self.receipt)

    def _open(self) -> native.Holding:
        link = f"/memfd:{native.NAME_PREFIX}{self.identity} (deleted)"
        for path in self._paths():
            try:
                if os.readlink(path) == link:
                    return native.adopt(os.open(path, os.O_RDWR), self.identity, objects)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESRCH, errno.EACCES):
                    raise SegmentError(error.errno, error.strerror) from None
        raise SegmentError(
            errno.ENOENT,
            "this queue is gone: every process that held it has closed it or exited, "
            "or belongs to another user, container or machine",
        )

    def _paths(self) -> Iterator[str]:
        yield f"/proc/{self.pid}/fd/{self.descriptor}"
        # The sender has gone, so look for any other holder. Near ids are its likeliest relatives.
        pids = map(int, filter(str.isdigit, os.listdir("/proc")))
        for pid in sorted(pids, key=lambda pid: abs(pid - self.pid)):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                yield from (f"/proc/{pid}/fd/{name}" for name in os.listdir(f"/proc/{pid}/fd"))


class _Posted(Reference):
    """An address in a pickle, for which this process keeps the queue."""

    def __init__(self, holding: native.Holding) -> None:
        identity, descriptor = holding.identify()
        self._address = Address(identity, os.getpid(), descriptor, holding.issue_receipt())
        self._twin = _twin(holding)

    def withdraw(self) -> None:
        _keeper.kept.pop(self._address, None)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only now, when a `put` has noted it, and so can withdraw it if it is interrupted.
        _keeper.keep(self._address, self._twin)
        return Arrival, (self._address,)


class Arrival:
    """A queue that came in a pickle. It holds the queue from the moment that its sender may not."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._twin: native.Queue[Any] = native.Queue()

    def bind(self, queue: "native.Queue[Any]") -> None:
        self._address.bind(self._twin)
        queue._bind(self._twin._hold())


class _Keeper:
    """Holds a queue for each of its pickles, until that is unpickled. A thread looks meanwhile."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.kept: dict[Address, native.Queue[Any]] = {}
        self._look_at = _MOST_UNCHECKED
        self._is_watching = False

    def keep(self, address: Address, twin: "native.Queue[Any]") -> None:
        if len(self.kept) >= self._look_at:  # the thread's pause would cost too many descriptors
            self._collect_all()
        self.kept[address] = twin
        if not self._is_watching:
            try:
                self._is_watching = True
                _thread.start_new_thread(self._watch, ())
            except BaseException as error:
                self._is_watching = False
                if not isinstance(error, RuntimeError):  # with no thread, it is kept for longer
                    raise

    def _watch(self) -> None:
        pause = _LEAST_PAUSE
        while True:
            time.sleep(pause)
            arrived = self._collect_all()
            pause = _LEAST_PAUSE if any(arrived) else min(1.2 * pause, 1)
            pause = max(pause, len(arrived) / 5000)
            self._is_watching = False  # before the look, so that no newcomer is missed
            if not self.kept:
                return
            self._is_watching = True

    def _collect_all(self) -> list[bool]:
        arrived = [self._collect(address) for address in list(self.kept)]
        self._look_at = len(self.kept) + max(_MOST_UNCHECKED, len(self.kept) // 8)
        return arrived

    def _collect(self, address: Address) -> bool:
        twin = self.kept.get(address)
        if arrived := twin is not None and twin._hold().collect_receipt(address.receipt):
            self.kept.pop(address, None)
        return arrived


_keeper = _Keeper()
os.register_at_fork(after_in_child=_keeper.reset)
util.register_after_fork(_keeper, lambda _: _exit.ensure(_finish_all, _exit.AFTER_CHILDREN))


class Inheritance:
    """A queue that was given to this process at its start."""

    def __init__(self, inherited: Any, identity: int) -> None:
        descriptor = inherited.detach()
        os.set_inheritable(descriptor, False)
        self._twin: native.Queue[Any] = native.Queue()
        if _bind_to_held(self._twin, identity):
            os.close(descriptor)
        else:
            _register(self._twin, native.adopt(descriptor, identity, objects))

    def bind(self, queue: "native.Queue[Any]") -> None:
        queue._bind(self._twin._hold())


class _Bequest:
    def __init__(self, holding: native.Holding) -> None:
        self._identity, self._descriptor = holding.identify()

    def __reduce__(self) -> tuple[Any, ...]:
        return Inheritance, (reduction.DupFd(self._descriptor), self._identity)


# One for each queue, so that a child which gets it twice is given its descriptor once.
_bequests: weakref.WeakKeyDictionary[native.Holding, _Bequest] = weakref.WeakKeyDictionary()


def send(queue: "native.Queue[Any]") -> object:
    """Return what unpickles as an `Arrival` or an `Inheritance`."""
    holding = queue._hold()
    if context.get_spawning_popen() is None:
        return _Posted(holding)
    return _bequests.setdefault(holding, _Bequest(holding))
