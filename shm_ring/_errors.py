"""The exceptions. None has a constructor of its own, so all of them survive pickling."""

import queue


class Error(Exception):
    """The base of every shm_ring exception."""


class Empty(Error, queue.Empty):
    """There was nothing to get before the timeout passed."""


class Full(Error, queue.Full):
    """There was no room to put before the timeout passed."""


class Timeout(Error, TimeoutError):
    """A reply, an update, a `join` or a pool's task is late."""


class Closed(Error, EOFError):
    """The stream or the server has ended, or this handle was closed."""


class PeerDied(Error, ConnectionError):
    """The other side was killed, crashed, or left its `with` block by an exception."""


class RemoteError(Error, RuntimeError):
    """The model or the batcher raised. The message holds its traceback."""


class SpecError(Error, ValueError):
    """A record, an example or an update does not fit. The message says how."""


class NoSeat(Error, RuntimeError):
    """All seats are taken, as set by `producers=` or `clients=`, or by the one consumer."""


class SegmentError(Error, OSError):
    """The shared memory is missing, in use, out of room, foreign or damaged; see `errno`."""


class Misuse(Error, RuntimeError):
    """A call came at the wrong moment, or from a second thread."""


# Tracebacks show the names that users import.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = "shm_ring"
