"""Rings whose creator ends before any consumer came. Their producers would wait for ever.

The creator then comes and goes as the consumer, so a `put` that would wait raises.
"""

import contextlib
import os
import weakref

from .. import _core
from .._errors import NoSeat, SegmentError
from .._process import exit as _exit
from .handle import Endpoint
from .segment import Segment

_ATTACHED = 1

# Whether each is named. A WeakKeyDictionary would swallow a Ctrl-C as a segment is dropped.
_created: dict[weakref.ref[Segment], bool] = {}
_closed: list[Segment] = []  # keeps those on which another process may still wait

os.register_at_fork(after_in_child=_created.clear)
os.register_at_fork(after_in_child=_closed.clear)


class _Visitor(Endpoint, _core.Consumer):
    """A consumer that reads nothing."""


def adopt(segment: Segment, *, is_named: bool) -> None:
    _created[weakref.ref(segment, _created.pop)] = is_named
    _exit.ensure(_at_exit, _exit.Step.HANG_UP_UNREAD_RINGS)


def close(segment: Segment, failed: bool) -> None:
    if weakref.ref(segment) in _created:
        if failed:
            _hang_up(segment, failed)
        _closed[:] = filter(_awaits_consumer, [*_closed, segment] if _children() else [])


def _children() -> set[int | None]:
    from multiprocessing import active_children

    return {child.pid for child in active_children()}


def _producers(segment: Segment) -> set[int]:
    lanes = map(segment.core.lane, range(segment.core.status().lanes_used))
    return {lane.seat.pid for lane in lanes if lane.seat.state == _ATTACHED}


def _awaits_consumer(segment: Segment) -> bool:
    return not segment.core.reader(0).taken and bool(_producers(segment) - {os.getpid()})


def _hang_up(segment: Segment, failed: bool) -> None:
    if not segment.core.reader(0).taken:
        with contextlib.suppress(NoSeat, SegmentError):
            _Visitor._on(segment)._seat()._close(failed)


def _at_exit() -> None:
    """multiprocessing is about to join the children.

    After an orderly end, one of them or a stranger may yet become the consumer. That is taken as
    ruled out only if the ring has no chosen name and every child is one of its producers.
    """
    failed, children = _exit.is_failing(), _children()
    for ref, is_named in list(_created.items()) if children else ():
        segment = ref()
        if segment and (failed or (not is_named and children <= _producers(segment))):
            _hang_up(segment, failed)
