"""A channel's counters, read from its segment without a seat."""

from typing import TypedDict

from .. import _core
from .segment import Segment

# The states of a seat, by their number in csrc/sync/seat.h.
SEAT_STATES = ("never", "attached", "closed", "failed")


class Stats(TypedDict):
    """What `Server.stats` returns. Counts run from the start, and times are mean seconds."""

    requests: int
    rows: int
    batches: int
    mean_batch: float  # in rows
    batch_sizes: dict[int, int]  # rows: batches; sizes above 256 are rounded up to a power of two
    queue_time: float  # from a request's submission until its batch leaves
    copy_time: float  # per batch: gather, scatter, and copies to and from the device
    forward_time: float  # per batch: the rest of its time in the batcher
    clients_attached: int
    clients_lost: int
    version: int


def read_stats(segment: Segment) -> Stats:
    core = segment.core
    counters = [core.counters(index) for index in range(segment.info.readers)]
    totals, sizes = (
        [sum(column) for column in zip(*part, strict=True)] for part in zip(*counters, strict=True)
    )
    requests, rows, batches, queue_ns, copy_ns, forward_ns = totals
    status = core.status()
    seats = [core.lane(index).seat for index in range(status.lanes_used)]
    exact = _core.EXACT_SIZES
    return Stats(
        requests=requests,
        rows=rows,
        batches=batches,
        mean_batch=rows / max(batches, 1),
        batch_sizes={i if i <= exact else exact << i - exact: n for i, n in enumerate(sizes) if n},
        queue_time=queue_ns / 1e9 / max(requests, 1),
        copy_time=copy_ns / 1e9 / max(batches, 1),
        forward_time=forward_ns / 1e9 / max(batches, 1),
        clients_attached=sum(SEAT_STATES[seat.state] == "attached" for seat in seats),
        clients_lost=sum(seat.lost for seat in seats),
        version=status.version,
    )
