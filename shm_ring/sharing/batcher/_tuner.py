"""Choosing how calls run on the CPU, by the calls a second that all actors together then make.

No actor could choose for itself: one that runs its own calls takes a larger share of the cores, and
so gains even where all of them together lose.

Periods in which many actors start are passed over. A pool's worker with `concurrency=` starts more
tasks only when its calls wait, so their starts would all be held against serving.
"""

from typing import NamedTuple

PERIOD = 0.1  # seconds
_LEAST_CALLS = 64  # for a rate to count
_MARGIN = 1.05
_LONGEST_REST = 64  # periods
_CALLS_PER_TRACE = 50  # with fewer, a period shows the cost of starting more than that of calling
_LONGEST_START = 30  # periods, after which that counts as what the program does


class Way(NamedTuple):
    threads: int
    in_actors: bool = False


class _Counts(NamedTuple):
    time: float
    calls: int
    traces: int


class Tuner:
    """Now and then it tries another way for one period, and compares with the periods around it."""

    def __init__(self, ways: list[Way]) -> None:
        self.way = self._best = ways[0]
        self._others = ways[1:]
        self._began: _Counts | None = None
        self._passed_over = 0  # periods in a row
        self._rest = self._periods_left = 1
        self._rate_before = 0.0
        self._trial_rate: float | None = None

    @property
    def is_settled(self) -> bool:
        """Whether `way` is the best so far, and no trial."""
        return self.way == self._best

    def observe(self, now: float, calls: int, traces: int) -> None:
        """Take the counts of calls and of traces so far, and set `way` for the time to come."""
        began, counts = self._began, _Counts(now, calls, traces)
        if began is None or not self._others or calls <= began.calls:
            self._began = counts  # nobody calls, so no period has begun
        elif (made := calls - began.calls) >= _LEAST_CALLS:
            self._began = counts
            are_starting = made < _CALLS_PER_TRACE * (traces - began.traces)
            if are_starting and self._passed_over < _LONGEST_START:
                self._passed_over += 1
            else:
                self._passed_over = 0
                self._end_period(made / (now - began.time))

    def _end_period(self, rate: float) -> None:
        if self.way != self._best:
            self._trial_rate, self.way = rate, self._best
            return
        if self._trial_rate is not None:
            self._judge(self._trial_rate > _MARGIN * (self._rate_before + rate) / 2)
        elif self._periods_left > 0:
            self._periods_left -= 1
        else:
            self._rate_before, self.way = rate, self._others[0]

    def _judge(self, has_won: bool) -> None:
        tried = self._others.pop(0)
        self._others.append(self._best if has_won else tried)
        self.way = self._best = tried if has_won else self._best
        self._rest = 2 if has_won else min(2 * self._rest, _LONGEST_REST)
        self._periods_left, self._trial_rate = self._rest, None
