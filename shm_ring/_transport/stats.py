"""A channel's counters, read from its segment without a seat."""

import bisect
import enum
import itertools
from collections.abc import Iterable
from typing import TypedDict

from .. import _core
from .segment import Segment

# The states of a seat, by their number in csrc/sync/seat.h.
SEAT_STATES = ("never", "attached", "closed", "failed")


class Batching(enum.IntEnum):
    """Which requests of one method may share a batch, as in csrc/segment/layout.h."""

    ANY = 0
    EQUAL_LENGTHS = 1
    ALONE = 2

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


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
    batching: dict[str, str]  # each method: "any", "equal lengths" or "alone"


def read_stats(segment: Segment) -> Stats:
    core = segment.core
    counters = [core.counters(index) for index in range(segment.info.readers)]
    totals = _add_up(each.totals for each in counters)
    sizes = _add_up(each.sizes for each in counters)
    latencies = _add_up(each.latencies for each in counters)
    names = ("", *segment.methods)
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
        batching={names[method]: batching_of(segment, method).label for method in segment.calls},
    )


def _add_up(lists: Iterable[list[int]]) -> list[int]:
    return [sum(column) for column in zip(*lists, strict=True)]


def batching_of(segment: Segment, method: int) -> Batching:
    """Return the strictest rule that any batcher has set for the method."""
    counters = map(segment.core.counters, range(segment.info.readers))
    return Batching(min(max(each.batching[method] for each in counters), Batching.ALONE))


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
