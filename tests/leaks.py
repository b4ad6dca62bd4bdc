"""Measures what a repeated piece of work keeps. The test must run `alone`."""

import gc
import sys
import tracemalloc

import numpy as np

ROUNDS = 200

# The interpreter's attribute cache keeps thousands of the names that C code looks up.
clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache


def fails(error, call, *args, **options):
    try:
        call(*args, **options)
    except error:
        return
    raise AssertionError(f"{call} did not raise {error}")


def growth(turn, measure):
    """Return how much each measured number grows in each of three runs of ROUNDS turns.

    A leak shows in every run. A table that is moved or enlarged shows in few.
    """
    readings = []
    for rounds in (20, ROUNDS, ROUNDS, ROUNDS):
        for _ in range(rounds):
            turn()
        gc.collect()
        clear_caches()
        readings.append(np.array(measure()))
    return np.diff(readings, axis=0).T


def assert_no_leak(turn, *watched):
    """A leaked reference to an object that exists already takes no memory, so name those."""
    tracemalloc.start()
    try:
        memory, *references = growth(
            turn, lambda: [tracemalloc.get_traced_memory()[0], *map(sys.getrefcount, watched)]
        )
    finally:
        tracemalloc.stop()
    assert min(memory) < 16 * ROUNDS, memory  # no object is smaller than that
    moved = [x for x, runs in zip(watched, references, strict=True) if max(abs(runs)) > ROUNDS / 2]
    assert not moved, moved
