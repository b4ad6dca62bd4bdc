"""The batcher of shared models settles on the way that gives the most calls a second."""

import collections

import pytest

from shm_ring.sharing.batcher._tuner import PERIOD, Tuner, Way

WAYS = [Way(1), Way(1, in_actors=True), Way(2)]


def time_in_each_way(tuner, rates, periods, state):
    spent = collections.Counter()
    for _ in range(periods):
        spent[tuner.way] += 1
        state["now"] += PERIOD
        state["calls"] += int(rates[WAYS.index(tuner.way)] * PERIOD)
        tuner.observe(state["now"], state["calls"])
    return spent


@pytest.mark.parametrize("best", range(3))
def test_it_finds_the_best_way_and_follows_a_change(best):
    tuner, state = Tuner(list(WAYS)), {"now": 0.0, "calls": 0}
    for winner in best, (best + 1) % 3:
        rates = [2000 if index == winner else 1000 + 100 * index for index in range(3)]
        assert time_in_each_way(tuner, rates, 1000, state)[WAYS[winner]] > 800


def test_it_tries_nothing_while_nobody_calls():
    spent = time_in_each_way(Tuner(list(WAYS)), [0, 0, 0], 100, {"now": 0.0, "calls": 0})
    assert spent == {WAYS[0]: 100}
