"""What passes between a pool's owner and its workers, on one queue in each direction.

Messages are tuples, so that one with plain arguments is packed without the pickle module.

    to any worker   (kind, form, function, arguments)     a task, known by its ticket in the queue
                    None                                  take no more tasks, and end
    to the owner    (ticket, result)
                    (-ticket, failure)
                    (0, (worker, news))                   READY, LEAVING, or an initializer's error
                    None                                  from the owner's other threads, to wake it
"""

import mmap
import os
import pickletools
from multiprocessing import reduction
from typing import Any, Final, TypeAlias

from .. import _core
from .._process import linux

# The kinds of task.
CALL: Final = 0  # function(*arguments[0], **arguments[1])
ITEM: Final = 1  # function(arguments)
CHUNK: Final = 2  # [function(item) for item in arguments]
STARRED_CHUNK: Final = 3  # [function(*item) for item in arguments]

# The forms of its function.
ITSELF: Final = 0
PICKLED: Final = 1  # a parcel's pieces, from which each task gets its own copy
NAMED: Final = 2  # bytes that only name it, so a worker loads them once

# A worker's news.
READY: Final = "ready"
LEAVING: Final = "leaving"  # it has run its share of tasks

Function: TypeAlias = tuple[int, Any]  # with its form
Message: TypeAlias = tuple[int, int, Any, Any]


def ticket_in(pieces: Any) -> int:
    """Find the ticket of an answer that cannot be unpickled. It is the pickle's first number."""
    head = pieces if isinstance(pieces, bytes) else pieces[0]
    values = (value for opcode, value, _ in pickletools.genops(head) if opcode.stack_after)
    return abs(next(value for value in values if isinstance(value, int)))


class SharedClaims:
    """The memory of a `_core.Claims`, which a worker gets as it is started."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.claims = _core.Claims(mmap.mmap(descriptor, 0))

    @classmethod
    def create(cls, workers: int) -> "SharedClaims":
        descriptor = linux.memory_file("claims")
        try:
            words = _core.CLAIM_WORDS + workers * _core.WORDS_PER_CURSOR
            linux.allocate(descriptor, 0, 8 * words)
            return cls(descriptor)
        except BaseException:
            os.close(descriptor)
            raise

    def close(self) -> None:
        """No more workers can be given it. `claims` still works."""
        os.close(self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self._descriptor),)


def _inherit(inherited: Any) -> SharedClaims:
    return SharedClaims(inherited.detach())
