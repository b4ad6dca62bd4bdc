"""How a queue reaches another process.

A queue is a file with no name, which lives while some process has it open. A child that is being
started inherits a descriptor. Any other receiver gets an `Address`, and finds a holder by that.
"""

import contextlib
import copyreg
import errno
import functools
import os
import weakref
from multiprocessing import context, reduction, util
from typing import Any, NamedTuple

from .. import _core
from .._errors import SegmentError
from .._objects import data
from .._objects.references import Reference
from .._process import exit as _exit
from .._process import linux
from . import outbox

Handle = _core.Queue[Any]  # the queue stays open in this process while one is bound to it

# The callback of these references is in C, as one in Python would swallow a Ctrl-C.
_attachments: dict[int, weakref.ref[_core.Attachment]] = {}  # by the queue's id


def bind_to_new(handle: Handle, attachment: _core.Attachment) -> None:
    handle._bind(attachment)
    identity, _ = attachment.identify()
    _attachments[identity] = weakref.ref(attachment, functools.partial(_attachments.pop, identity))
    _finish_at_exit()


def _bind_to_known(handle: Handle, identity: int) -> bool:
    reference = _attachments.get(identity)
    attachment = reference() if reference else None
    return attachment is not None and handle._bind(attachment)


def _finish_all() -> None:
    for reference in list(_attachments.values()):
        if attachment := reference():
            attachment.finish()


def _finish_at_exit(_: object = None) -> None:
    _exit.ensure(_finish_all, _exit.Step.FINISH_QUEUES)


util.register_after_fork(_finish_all, _finish_at_exit)


class Address(NamedTuple):
    """Where a pickled queue can be found. See outbox.py for the last two."""

    identity: int
    pid: int
    descriptor: int
    secret: bytes
    socket_name: bytes

    def open(self) -> int:
        """Return a descriptor of the queue, from its sender or else from any other holder."""
        try:
            found = self._open_if_queue(linux.descriptor_path(self.descriptor, self.pid))
            if found is None:
                found = outbox.ask(self.socket_name, self.secret)
            paths = linux.all_descriptor_paths(near=self.pid)
            while found is None and (path := next(paths, None)):
                found = self._open_if_queue(path)
        except OSError as error:
            raise SegmentError(error.errno, error.strerror) from None
        if found is None:
            raise SegmentError(
                errno.ENOENT,
                "this queue is gone: its sender has exited or is in another container or machine, "
                "and no process of this user holds it",
            )
        return found

    def _open_if_queue(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            if os.readlink(path) == f"/memfd:{_core.QUEUE_NAME_PREFIX}{self.identity} (deleted)":
                return os.open(path, os.O_RDWR)
        return None


class Arrival:
    """A queue that came in a pickle. It holds the queue from the moment that its sender may not."""

    def __init__(self, address: Address | None = None) -> None:
        self._address = address  # or the handle is bound already
        self._handle = Handle()

    def bind(self, handle: Handle) -> None:
        if address := self._address:
            if not _bind_to_known(self._handle, address.identity):
                attachment = _core.adopt_queue(address.open(), address.identity, data)
                bind_to_new(self._handle, attachment)
            outbox.release(address.socket_name, address.secret)
        handle._bind(self._handle._attachment())


class _ForAnyProcess(Reference):
    """Pickles as an address, for which this process keeps the queue."""

    def __init__(self, attachment: _core.Attachment) -> None:
        self._secret = os.urandom(outbox.SECRET_BYTES)
        self._handle = Handle()
        self._handle._bind(attachment)

    def withdraw(self) -> None:
        outbox.release(None, self._secret)

    def __reduce__(self) -> tuple[Any, ...]:
        identity, descriptor = self._handle._attachment().identify()
        name = outbox.keep(self._secret, self._handle)
        return Arrival, (Address(identity, os.getpid(), descriptor, self._secret, name),)


def _reduce_for_child(attachment: _core.Attachment) -> tuple[Any, ...]:
    """A child that gets a queue twice inherits one descriptor, as a pickle has each object once."""
    identity, descriptor = attachment.identify()
    return _inherit, (reduction.DupFd(descriptor), identity)


copyreg.pickle(_core.Attachment, _reduce_for_child)


def _inherit(inherited: Any, identity: int) -> Arrival:
    arrival, descriptor = Arrival(), inherited.detach()
    os.set_inheritable(descriptor, False)
    if _bind_to_known(arrival._handle, identity):
        os.close(descriptor)
    else:
        bind_to_new(arrival._handle, _core.adopt_queue(descriptor, identity, data))
    return arrival


def send(handle: Handle) -> object:
    """Return what unpickles as an `Arrival`."""
    attachment = handle._attachment()
    return _ForAnyProcess(attachment) if context.get_spawning_popen() is None else attachment
