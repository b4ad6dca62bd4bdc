"""`replace=True`: one server takes a name, and the one that had it makes way.

The new server starts under a random name, and renames its segment once it can answer. So the name
always leads to a server, and a start that fails changes nothing.
"""

import errno
import logging
import os
import threading

from ... import _core
from ..._errors import SegmentError
from ..._transport import segment as _segment
from ..._transport.segment import Segment

_POLL = 0.1
# For the requests that a replaced server still has. Clients from `connect` then ask its successor.
_DRAINING_TIME = 30
_logger = logging.getLogger("shm_ring")


def take_name(segment: Segment, name: str) -> None:
    predecessor = _find_predecessor(name)
    segment.core.take_name(name)
    segment.name = name
    segment.keep()
    if predecessor:
        _core.drain_channel(predecessor.core)  # so that its clients move at once


def _find_predecessor(name: str) -> Segment | None:
    try:
        found = _segment.attach(name)
    except SegmentError as error:
        if error.errno not in (errno.ENOENT, errno.EBADMSG, errno.EPROTO):
            raise
        return None  # `take_name` refuses a file that is not this package's
    if found.info.store_bytes:
        return found
    if found.core.creator_lives():
        raise SegmentError(errno.EEXIST, f"the name {name!r} is in use by what is not a server")
    return None


def is_replaced(segment: Segment) -> bool:
    """A server whose file was only deleted goes on, for the clients that it has."""
    core, path = segment.core, _segment.path_of(segment.name)
    if core.has_name():
        return False
    return (os.path.exists(path) or not core.is_open()) and not core.status().finished


class NameWatcher:
    """Finishes a server whose name has been taken, once it has answered what it had."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._stop = segment, threading.Event()
        self._thread = threading.Thread(target=self._watch, name="shm_ring name", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _watch(self) -> None:
        while not self._stop.wait(_POLL):
            if is_replaced(self._segment):
                _logger.info("another server has taken the name %r", self._segment.name)
                self._segment.drain(_DRAINING_TIME)
                self._segment.core.finish()
                _core.free_channel_memory(self._segment.core)
                return
