"""Targets for other processes. A module this light keeps `spawn` quick."""

import itertools

import numpy as np


def answer(question, reply):
    reply.put(question.get(timeout=30) + 1)


def write_for_ever(latest, size):
    for number in itertools.count(1):
        latest.put(np.full(size, number))


def is_whole(array):
    return bool((array == array[0]).all())
