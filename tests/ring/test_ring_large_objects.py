"""Objects that are larger than their lane: order, memory, kills and signals."""

import contextlib
import itertools
import os
import random
import signal
import time

import numpy as np
import pytest
from unpickling import Call

from shm_ring import Empty, Full, PeerDied, Ring

from support import PATIENCE, python, run, running, succeeds, with_dev_shm

MB = 1 << 20


def memory(ring):
    return os.stat(f"/dev/shm/shm_ring.{ring.name}").st_blocks * 512


def frame(number):
    return np.full(3 * MB, number % 251, np.uint8)


def number_of(array):
    assert len(array) == 3 * MB and array.min() == array.max()
    return int(array[0])


def flood(out):
    for number in itertools.count():
        out.put(frame(number))


@pytest.mark.parametrize("capacity", [1, 17, 4096])
def test_any_capacity_takes_any_object(capacity):
    with Ring(object, capacity=capacity) as ring, ring.producer() as out, ring.consumer() as inp:
        for size in 0, 16, 4090, 4096, 100_000:
            out.put("x" * size, timeout=0)
            assert inp.get(timeout=0) == "x" * size


@pytest.mark.frees_memory
def test_they_keep_their_turn_outlive_their_sender_and_give_their_memory_back():
    def send(out, number):
        out.put_many([number, frame(number), -number])

    with Ring(object, producers=2) as ring, ring.producer() as out, ring.consumer() as inp:
        with running(send, ring.producer(), 1) as sender:
            assert succeeds(sender)
        send(out, 2)
        with pytest.raises(Full):
            out.put(frame(3), timeout=0)
        full, got = memory(ring), []
        while len(got) < 6:
            got += inp.get_many(9, timeout=0)
        assert [x if type(x) is int else [number_of(x)] for x in got] == [1, [1], -1, 2, [2], -2]
        assert memory(ring) <= full - 6 * MB


@pytest.mark.frees_memory
def test_one_that_is_skipped_or_cannot_be_unpickled_is_freed_too():
    with Ring(object) as ring, ring.producer() as out, ring.consumer() as inp:
        empty = memory(ring)
        out.put_many([frame(0), "newest"])
        assert inp.get(latest=True) == "newest" and memory(ring) == empty
        out.put_many([(frame(0), Call(int, "x")), "next"])
        with pytest.raises(ValueError, match="invalid literal"):
            inp.get()
        assert inp.get() == "next" and memory(ring) == empty


@pytest.mark.frees_memory
def test_a_killed_producer_leaves_whole_objects_and_no_memory():
    rng = random.Random(0)
    with Ring(object) as ring, ring.consumer() as inp:
        empty = memory(ring)
        for _ in range(8):
            with running(flood, ring.producer()):
                got = [number_of(inp.get(timeout=PATIENCE))]
                time.sleep(rng.uniform(0, 0.003))
            with pytest.raises(PeerDied):
                while True:
                    got.append(number_of(inp.get(timeout=PATIENCE)))
            assert got == list(range(len(got))) and memory(ring) == empty


@pytest.mark.frees_memory
def test_a_killed_consumers_successor_gets_whole_objects():
    def read(inp):
        inp.get()
        reading.put(None)
        for _ in inp:
            pass

    def persist(out):
        while True:
            with contextlib.suppress(PeerDied, EOFError):
                flood(out)

    rng = random.Random(0)
    with Ring(object) as ring, Ring(object) as signs, running(persist, ring.producer()):
        reading, started = signs.producer(), signs.consumer()
        for _ in range(8):
            with running(read, ring.consumer()):
                with contextlib.suppress(PeerDied):
                    started.get(timeout=PATIENCE)
                time.sleep(rng.uniform(0, 0.01))
            with ring.consumer() as inp:
                number_of(inp.get(timeout=PATIENCE))
        assert memory(ring) < 5 * MB


def get_until_it_is_freed(ring, inp):
    """Have a signal handler raise in a `get`, once the memory of its 40 MB object has gone."""

    def raise_once_it_is_freed(number, frame):
        if memory(ring) < full - 20 * MB and not raised:
            raised.append(True)
            raise TimeoutError

    full, raised = memory(ring), []
    signal.signal(signal.SIGALRM, raise_once_it_is_freed)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    with pytest.raises(TimeoutError):
        inp.get()
    signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.frees_memory
def test_a_signal_while_its_memory_is_freed_puts_it_back():
    def receive():
        with ring.consumer() as inp:
            get_until_it_is_freed(ring, inp)

    with Ring(object) as ring, ring.producer() as out:
        out.put(np.ones(40 * MB, np.uint8))
        with running(receive) as receiver:
            assert succeeds(receiver)
        with ring.consumer() as inp:
            assert inp.get(timeout=0).sum() == 40 * MB
            with pytest.raises(Empty):
                inp.get(timeout=0)


@pytest.mark.frees_memory
def test_one_that_cannot_be_put_back_is_kept_for_the_next_get():
    def receive():
        with ring.consumer() as inp:
            get_until_it_is_freed(ring, inp)
            [(array, cannot_be_pickled)] = inp.get_many(9, timeout=0)
            assert array.sum() == 40 * MB and cannot_be_pickled == b"view"
            assert inp.get(timeout=0) == "next"

    with Ring(object) as ring, ring.producer() as out:
        out.put_many([(np.ones(40 * MB, np.uint8), Call(memoryview, b"view")), "next"])
        with running(receive) as receiver:
            assert succeeds(receiver)


def test_one_that_dev_shm_cannot_hold_is_refused_and_the_ring_carries_on():
    code = """
        import errno, shm_ring
        with shm_ring.Ring(object) as ring, ring.producer() as out:
            try:
                out.put(bytes(7 << 20))
            except shm_ring.SegmentError as error:
                assert error.errno == errno.ENOSPC
            out.put(bytes(5 << 20), timeout=0)
            assert len(ring.consumer().get()) == 5 << 20
    """
    run([*with_dev_shm("8m"), *python(code)])
