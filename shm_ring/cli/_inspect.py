"""What can be learned about the segments without taking a seat, as plain data."""

import errno
import os
import stat
import time
from typing import Any, TypeAlias

from .. import _core
from .._errors import SegmentError
from .._transport import segment as _segment
from .._transport.segment import Segment
from .._transport.stats import SEAT_STATES, read_stats

# One segment, as `ls --json` prints it. docs/commands.md lists the keys.
Report: TypeAlias = dict[str, Any]

_KINDS = {
    _core.RECORDS: "record ring",
    _core.BYTES: "bytes ring",
    _core.OBJECTS: "object ring",
    _core.CHANNEL: "channel",
    _core.LATEST_RECORD: "record Latest",
    _core.LATEST_OBJECT: "object Latest",
}
_BOUNDED_KINDS = _core.RECORDS, _core.BYTES  # the others take memory as their contents need it
_SIDES = ("request", "reply", "state", "params")


def printable(text: str) -> str:
    """Return the text with everything that a terminal might act on spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def inspect_file(name: str) -> Report | None:
    """Return what the file says without being mapped, or None if it is gone."""
    try:
        facts = os.lstat(os.path.join(_segment.DIRECTORY, _core.NAME_PREFIX + name))
    except FileNotFoundError:
        return None
    report: Report = {
        "name": name,
        "kind": None,
        "abandoned": False,
        "problem": None,
        "allocated_bytes": facts.st_blocks * 512,
        "total_bytes": None,
    }
    if not stat.S_ISREG(facts.st_mode):
        return report | {"problem": "not a shm_ring segment: it is not a regular file"}
    try:
        return report | {"abandoned": _core.sweep(name, False)}
    except ValueError:
        return report | {"problem": "not a shm_ring segment: none can have this name"}
    except SegmentError as error:
        return None if error.errno == errno.ENOENT else report | {"problem": error.strerror}


def inspect(name: str) -> Report | None:
    """Return all about one segment, and let go of it: one that is held is not abandoned."""
    report = inspect_file(name)
    if report is None or report["problem"]:
        return report
    try:
        return report | _contents(_segment.attach(name))
    except SegmentError as error:
        if error.errno == errno.ENOENT and not inspect_file(name):
            return None
        return report | {"problem": error.strerror}


def _contents(segment: Segment) -> Report:
    core, info = segment.core, segment.info
    channel = info.kind == _core.CHANNEL
    is_ring = segment.handle_name == "Ring"
    status = core.status()
    lanes = [_lane(segment, index) for index in range(status.lanes_used)]
    backlogs = [backlog for _, backlog in lanes]
    sides = [*_SIDES, *(f"{name}.{side}" for name in segment.methods for side in _SIDES[:2])]
    report = {
        "kind": "server" if channel and info.store_bytes else _KINDS[info.kind],
        # The file's own size says nothing: large objects lie far apart in it, with holes between.
        "total_bytes": info.total_bytes if info.kind in _BOUNDED_KINDS else None,
        "id": f"{info.id:016x}",
        "creator": {"pid": info.creator_pid, "lives": core.creator_lives()},
        "finished": status.finished,
        "layout": {
            side if channel else "record": _fields(segment, index)
            for index, side in enumerate(sides)
            if segment.specs[index]
        },
        "capacity": info.capacity if is_ring else None,
        "rows": info.rows or None,
        "writers": _seats([seat for seat, _ in lanes], info.lanes),
        "readers": _seats([core.reader(index) for index in range(info.readers)], info.readers),
        "waiting": sum(backlogs) if channel or info.kind == _core.RECORDS else None,
        "fill": max(backlogs, default=0) / info.lane_units if is_ring else None,
        "stats": read_stats(segment) if channel else None,
        "rates": None,
        "version": None,
    }
    if segment.handle_name == "Latest":  # which has no seats
        report |= {"writers": None, "readers": None, "version": status.version}
    return report


def _fields(segment: Segment, side: int) -> list[Report]:
    fields, places = segment.spec(side).fields, segment.core.fields(side).fields
    return [
        {"name": field.name, "dtype": field.dtype.name, "shape": field.shape}
        | ({"ragged": field.ragged, "max": field.max} if field.ragged else {"offset": place.offset})
        for field, place in zip(fields, places, strict=True)
    ]


def _lane(segment: Segment, index: int) -> tuple[_core.Seat, int]:
    """Return a writer's seat, and how many units wait in its lane."""
    seat, written, read = segment.core.lane(index)
    most = segment.info.lane_units or 1
    backlog = (written - read) % 2**64
    # The cursors are loaded one after the other, so only two that stand still can be wrong.
    if backlog > most and segment.core.lane(index)[1:] == (written, read):
        problem = f"segment {segment.name!r} is damaged: a lane's cursors are out of range"
        raise SegmentError(errno.EBADMSG, problem)
    return seat, min(backlog, most)


def _seats(seats: list[_core.Seat], total: int) -> Report:
    states = [SEAT_STATES[seat.state] for seat in seats]
    return {"seats": total, "live": states.count("attached"), "dead": states.count("failed")}


class Sampler:
    """Inspects every segment, and gives each channel its rates since the previous sample."""

    def __init__(self) -> None:
        self._previous: dict[str, tuple[float, Report]] = {}

    def sample(self) -> list[Report]:
        reports, current = [], {}
        for report in filter(None, map(inspect, _segment.names())):
            reports.append(report)
            if stats := report.get("stats"):
                now = time.monotonic()
                current[report["id"]] = now, stats
                if report["id"] in self._previous:
                    then, before = self._previous[report["id"]]
                    report["rates"] = {
                        key: (stats[key] - before[key]) / (now - then)
                        for key in ("requests", "rows", "batches")
                    }
        self._previous = current
        return reports
