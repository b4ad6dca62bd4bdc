"""A channel's counters, read from its segment without a seat."""

import bisect
import itertools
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
    errors: int  # requests that failed
    restarts: int
    latency_p50: float  # from a request to its reply, to within 6%
    latency_p99: float


def read_stats(segment: Segment) -> Stats:
    core = segment.core
    counters = [core.counters(index) for index in range(segment.info.readers)]
    totals, sizes, latencies = (
        [sum(column) for column in zip(*part, strict=True)] for part in zip(*counters, strict=True)
    )
    requests, rows, batches, queue_ns, copy_ns, forward_ns, errors, restarts, _ = totals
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
        errors=errors,
        restarts=restarts,
        latency_p50=_quantile(latencies, 0.5),
        latency_p99=_quantile(latencies, 0.99),
    )


def _quantile(counts: list[int], share: float) -> float:
    """Return the seconds in the middle of the latency counter that holds this quantile."""
    running = list(itertools.accumulate(counts))
    if not running[-1]:
        return 0.0
    doublings, step = divmod(bisect.bisect_left(running, share * running[-1]), _core.LATENCY_STEPS)
    return (_core.LATENCY_STEPS + step + 0.5) * (1 << doublings) / 2e9


def good_batches(segment: Segment, index: int) -> int:
    """Return how many batches the holders of this batcher's seat have answered without an error."""
    return segment.core.counters(index).totals[-1]
