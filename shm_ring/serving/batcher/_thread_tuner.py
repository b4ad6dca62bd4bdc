"""`threads=None`: how many threads the model gets, going by the time of its real batches.

A measurement at start-up would slow the start, needs an example, and would be spoilt by whatever
else runs just then, such as the server that is being replaced. So a batcher begins with one thread,
and now and then holds a trial: it runs batches with its own number and with a rival, in random
order, until both have had a few of one size.
"""

import collections
import random
import statistics
from collections.abc import Callable, Hashable

# A shorter batch gains little from threads, and their spinning takes cores from the callers. This
# is CPU time, since any batch lasts long if a caller takes its core. It must hold for a few batches
# in a row, since cold caches or a garbage collection can slow one.
_LEAST_CPU_SECONDS = 0.001
_LONG_IN_A_ROW = 3
_SAMPLES = 3  # of each of the two numbers
_LONGEST_TRIAL = 48  # batches
_MARGIN = 1.15  # by which more threads must be faster
_SHORTEST_REST, _LONGEST_REST = 16, 1024  # batches


class ThreadTuner:
    def __init__(self, most: int, set_threads: Callable[[int], None]) -> None:
        self._set_threads = set_threads
        self._threads = self._best = 1
        halves = (most >> times for times in range(most.bit_length() - 1))
        self._rivals = collections.deque(halves)
        self._untried = len(self._rivals)
        self._rest = _SHORTEST_REST
        self._random = random.Random(0)
        self._times: dict[Hashable, dict[int, list[float]]] = {}  # by kind and threads, per item
        self._batches = 0  # of the trial that is under way
        self._long_in_a_row = 0

    def observe(self, method: int, items: int, seconds: float, cpu_seconds: float) -> int:
        """Take one batch's time. Return how many batches may pass before the next is timed."""
        if not self._batches and self._best == 1:
            if cpu_seconds < _LEAST_CPU_SECONDS:
                self._long_in_a_row = 0
                return _SHORTEST_REST
            self._long_in_a_row += 1
            if self._long_in_a_row < _LONG_IN_A_ROW:
                return 0
        self._batches += 1
        best, rival = self._best, self._rivals[0]
        times = self._times.setdefault((method, items.bit_length()), {best: [], rival: []})
        times[self._threads].append(seconds / items)
        if min(map(len, times.values())) >= _SAMPLES:
            fewer, more = sorted(times)
            gain = statistics.median(times[fewer]) / max(statistics.median(times[more]), 1e-12)
            return self._end_trial(more if gain > _MARGIN else fewer)
        if self._batches >= _LONGEST_TRIAL:
            return self._end_trial(best)
        self._use(min(times, key=lambda threads: len(times[threads]) + 2 * self._random.random()))
        return 0

    def _end_trial(self, winner: int) -> int:
        rival = self._rivals.popleft()
        has_changed = winner == rival
        self._rivals.append(self._best if has_changed else rival)
        self._best = winner
        self._use(winner)
        self._times.clear()
        self._batches = self._long_in_a_row = 0
        self._untried = max(self._untried - 1, 0)
        self._rest = 2 * _SHORTEST_REST if has_changed else min(2 * self._rest, _LONGEST_REST)
        return 0 if self._untried else self._rest

    def _use(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            self._set_threads(threads)
