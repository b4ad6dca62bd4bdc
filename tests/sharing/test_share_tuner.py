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
        tuner.observe(state["now"], state["calls"], 0)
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


def test_the_actors_that_start_once_calls_are_served_are_not_held_against_serving():
    tuner, spent = Tuner(WAYS[:2]), collections.Counter()
    calls = traces = served_in_a_row = 0
    for period in range(1000):
        spent[tuner.way] += 1
        served_in_a_row = 0 if tuner.way.in_actors else served_in_a_row + 1
        if 0 < served_in_a_row <= 5:
            calls, traces = calls + 100, traces + 50
        else:
            calls += 500 if tuner.way.in_actors else 1500
        tuner.observe(period * PERIOD, calls, traces)
    assert spent[WAYS[0]] > 950


def test_a_program_that_never_stops_tracing_is_tuned_too():
    tuner, calls, spent = Tuner(WAYS[:2]), 0, collections.Counter()
    for period in range(3000):
        spent[tuner.way] += 1
        calls += 200 if tuner.way.in_actors else 100
        tuner.observe(period * PERIOD, calls, calls // 2)
    assert spent[WAYS[1]] > 2500
