"""`threads=None`: how many threads the model gets, going by the time of its real batches.

A measurement at start-up would slow the start, needs an example, and would be spoilt by whatever
else runs just then, such as the server that is being replaced. So a batcher begins with one thread,
and now and then holds a trial, in which its own number and a rival take turns.

A change of threads makes torch build its convolutions again, for each size of batch. So a turn is
several batches long, and the first of each size in it is not counted.
"""

import collections
import statistics
from collections.abc import Callable, Hashable

# A shorter batch gains little from threads, and their spinning takes cores from the callers. This
# is CPU time, since any batch lasts long if a caller takes its core. It must hold for a few batches
# in a row, since cold caches or a garbage collection can slow one.
_LEAST_CPU_SECONDS = 0.001
_LONG_IN_A_ROW = 3
_TURN = 6  # batches
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 4  # of one turn for each number
_LEAST_PAIRS = 4  # of batches of one size
_MARGIN = 1.15  # by which more threads must be faster
_SHORTEST_REST, _LONGEST_REST = 64, 2048  # batches


class ThreadTuner:
    def __init__(self, most: int, set_threads: Callable[[int], None]) -> None:
        self._set_threads = set_threads
        self._threads = self._best = 1
        halves = (most >> times for times in range(most.bit_length() - 1))
        self._rivals = collections.deque(halves)
        self._untried = len(self._rivals)
        self._rest = _SHORTEST_REST
        self._times: dict[Hashable, dict[int, list[float]]] = {}  # by kind and threads, per item
        self._kinds_in_turn: set[Hashable] = set()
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
        kind = method, items.bit_length()
        if kind in self._kinds_in_turn:
            times = self._times.setdefault(kind, {best: [], rival: []})
            times[self._threads].append(seconds / items)
        self._kinds_in_turn.add(kind)
        if self._batches % _TURN:
            return 0
        self._kinds_in_turn.clear()
        rounds = self._batches // (2 * _TURN)
        if self._threads == rival and rounds >= _LEAST_ROUNDS:
            fewer, more = sorted((best, rival))
            gains = self._gains(fewer, more)
            if len(gains) >= _LEAST_PAIRS:
                return self._end_trial(more if statistics.median(gains) > _MARGIN else fewer)
            if rounds >= _MOST_ROUNDS:
                return self._end_trial(best)
        self._use(rival if self._threads == best else best)
        return 0

    def _gains(self, fewer: int, more: int) -> list[float]:
        """Return how much faster more threads were, for each pair of batches of one kind."""
        return [
            with_fewer / max(with_more, 1e-12)
            for times in self._times.values()
            for with_fewer, with_more in zip(times[fewer], times[more], strict=False)
        ]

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
