"""The exceptions. None has a constructor of its own, so all of them survive pickling."""

import queue


class Error(Exception):
    """The base of every shm_ring exception."""


class Empty(Error, queue.Empty):
    """The ring stayed empty until the timeout passed."""


class Full(Error, queue.Full):
    """The ring stayed full until the timeout passed."""


class Timeout(Error, TimeoutError):
    """A reply is late."""


class Closed(Error, EOFError):
    """The stream ended, or this handle was closed."""


class PeerDied(Error, ConnectionError):
    """The other side was killed or crashed."""


class RemoteError(Error, RuntimeError):
    """The model or the batcher raised. The message holds its traceback."""


class SpecError(Error, ValueError):
    """A record does not fit the example, or can never fit the ring."""


class NoSeat(Error, RuntimeError):
    """All seats are taken."""


class SegmentError(Error, OSError):
    """The shared memory is missing, in use, out of room, foreign or damaged; see `errno`."""


class Misuse(Error, RuntimeError):
    """A call came at the wrong moment, or from a second thread."""


# Tracebacks show the names that users import.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = "shm_ring"
