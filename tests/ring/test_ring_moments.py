"""Calls that come too early or too late, and a creator that ends before its ring is read."""

import contextlib
import functools
import subprocess
import threading
import time

import numpy as np
import pytest

from shm_ring import Closed, Misuse, NoSeat, PeerDied, Ring, SegmentError

from support import FORK, PATIENCE, python, running, succeeds, unique_name


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("ending", "status"), [("1 / 0", 1), ("sys.exit(3)", 3), ("0", 0)])
def test_a_parent_that_never_read_can_exit_while_its_children_wait_in_put(inside, ending, status):
    code = f"""
        import contextlib, multiprocessing, sys, shm_ring

        def flood(out):
            out.put(0)
            began.release()
            out.put(1)

        fork = multiprocessing.get_context("fork")
        began, ring = fork.Semaphore(0), shm_ring.Ring(0, capacity=1, producers=2)
        with ring if {inside} else contextlib.nullcontext():
            for _ in range(2):
                fork.Process(target=flood, args=(ring.producer(),)).start()
                began.acquire()
            {ending}
    """
    assert subprocess.run(python(code), capture_output=True, timeout=PATIENCE).returncode == status


def test_a_producer_that_crashes_outside_a_with_block_has_died():
    def crash(out):
        out.put(1)
        raise KeyError

    with Ring(0) as ring, running(crash, ring.producer()), ring.consumer(expect=1) as inp:
        assert inp.get(timeout=PATIENCE) == 1
        with pytest.raises(PeerDied):
            inp.get(timeout=PATIENCE)


def test_a_put_that_returns_is_received_although_finish_overlaps_it():
    def flood(out):
        with contextlib.suppress(Closed):
            while True:
                out.put(0)
                returned.value += 1

    for _ in range(10):
        returned = FORK.RawValue("q")
        with Ring(0) as ring, running(flood, ring.producer()) as child, ring.consumer() as inp:
            inp.get(timeout=PATIENCE)
            ring.finish()
            received = 1 + len(list(inp))
            assert succeeds(child) and returned.value <= received <= returned.value + 1


def test_a_parent_that_ends_well_leaves_a_late_consumer_its_turn():
    code = """
        import multiprocessing, time, shm_ring

        def flood(out):
            with out:
                out.put_many([1, 2, 3])

        def read(inp):
            time.sleep(0.3)
            print(sum(inp))

        fork, ring = multiprocessing.get_context("fork"), shm_ring.Ring(0, capacity=1)
        fork.Process(target=flood, args=(ring.producer(),)).start()
        fork.Process(target=read, args=(ring.consumer(expect=1),)).start()
    """
    assert subprocess.run(python(code), capture_output=True, timeout=PATIENCE).stdout == b"6\n"


@pytest.mark.parametrize("reads_to_the_end", [True, False])
def test_expect_in_a_second_round_is_a_running_total(reads_to_the_end):
    with Ring(0) as ring:
        ring.producer().put(1)
        with ring.consumer(expect=1) as inp:
            assert (list(inp) if reads_to_the_end else [inp.get()]) == [1]
        with pytest.raises(Misuse, match=r"expect=1 .* running total"):
            list(ring.consumer(expect=1))
        ring.producer().put(2)
        assert list(ring.consumer(expect=2)) == [2]


def test_a_successor_with_the_same_expect_gets_the_rest():
    with Ring(0) as ring:
        ring.producer().put_many([1, 2])
        assert ring.consumer(expect=1).get() == 1
        with ring.consumer(expect=1) as inp:
            assert list(inp) == [2]
            with pytest.raises(Closed):
                inp.get()


@pytest.mark.parametrize("raises", [False, True])
def test_a_reserved_slot_is_read_only_after_its_block(raises):
    with Ring({"a": (0, np.zeros(2))}) as ring, Ring(bytes) as raw:
        with contextlib.suppress(KeyError), ring.producer().reserve() as slot:
            with raw.producer().reserve(4) as data:
                lent = [*slot.pop("a"), data]
            if raises:
                raise KeyError
        for array in lent:
            with pytest.raises(ValueError, match="read-only"):
                array[...] = 1


def test_a_timeout_of_zero_does_not_wait_for_a_seat():
    def seconds(call):
        began = time.monotonic()
        with pytest.raises(NoSeat):
            call(timeout=0)
        return time.monotonic() - began

    with Ring(0) as ring, ring.producer(), ring.consumer():
        out, inp = ring.producer(), ring.consumer()
        for call in (
            functools.partial(out.put, 1),
            functools.partial(out.put_many, [1]),
            functools.partial(inp.get_many, 1),
            inp.get,
            lambda timeout: out.reserve(timeout=timeout).__enter__(),
            lambda timeout: inp.borrow(timeout=timeout).__enter__(),
        ):
            assert any(seconds(call) < 0.3 for _ in range(20))  # the wait for a seat is 0.4 s


def test_attach_waits_for_the_name():
    name, made = unique_name(), []
    with pytest.raises(SegmentError):
        Ring.attach(name, timeout=0.01)
    maker = threading.Timer(0.05, lambda: made.append(Ring(0, name=name)))
    maker.start()
    assert Ring.attach(name, timeout=PATIENCE).name == name
    maker.join()
    made[0].close()
