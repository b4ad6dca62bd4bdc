"""A `Latest` under fast writers, kills, stops, signals and a lack of memory."""

import contextlib
import functools
import gc
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from latest_actors import is_whole, write_for_ever

from shm_ring import Empty, Latest

from support import (
    PATIENCE,
    alone,
    python,
    run,
    running,
    signal_at_each_point,
    signal_inside,
    with_dev_shm,
)


def allocated(latest):
    return os.stat(f"/dev/shm/shm_ring.{latest.name}").st_blocks * 512


@pytest.mark.parametrize("size", [4, 1 << 15, 1 << 19])
@pytest.mark.parametrize("kind", ["record", "object"])
def test_values_stay_whole_while_writers_race_and_are_stopped_and_killed(kind, size):
    def read_some():
        for _ in range(5):
            before = latest.version
            assert is_whole(latest.get(timeout=PATIENCE))
            assert latest.version > before

    with Latest(np.zeros(size, int) if kind == "record" else object) as latest:
        with running(write_for_ever, latest, size):
            for _ in range(3):
                with running(write_for_ever, latest, size) as victim:
                    read_some()
                    os.kill(victim.pid, signal.SIGSTOP)
                    read_some()
        version = latest.put(np.full(size, -1))
        assert (latest.get()[-1], latest.version) == (-1, version)


def test_a_reader_that_is_overtaken_during_every_copy_still_finishes():
    """Taking room for a tensor runs Python code between finding a value and checking its copy."""
    torch = pytest.importorskip("torch")

    def overtake(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "allocate":
            copies.append(None)
            assert len(copies) <= 2
            for number in range(6):
                latest.put(torch.full((size,), number))

    with Latest(object) as latest:
        for size in 1 << 16, 1 << 19:
            copies = []
            latest.put(torch.zeros(size))
            sys.setprofile(overtake)
            try:
                value = latest.get()
            finally:
                sys.setprofile(None)
            assert copies and is_whole(value)


def test_more_readers_than_any_ring_has_seats():
    with Latest(0) as latest:
        latest.put(1)
        readers = [pickle.loads(pickle.dumps(latest)) for _ in range(4200)]
        assert all(reader.get() == 1 for reader in readers)


@pytest.mark.parametrize("value", [1, {1}, np.ones(1 << 19)], ids=["record", "object", "large"])
def test_a_raising_handler_loses_nothing(value):
    with Latest(0 if type(value) is int else object) as latest:
        for read in latest.get, latest.peek, functools.partial(next, latest):
            version = latest.put(value)
            signal_inside(read)
            assert latest.version < version
            np.testing.assert_equal(latest.get(timeout=0), value)
        latest.put(value)
        received = []
        for _ in signal_at_each_point(lambda: received.extend(map(next, [latest]))):
            np.testing.assert_equal(received.pop() if received else latest.get(timeout=0), value)
            latest.put(value)


def test_a_handler_may_put_during_a_wait():
    with Latest(0) as latest:
        before = signal.signal(signal.SIGUSR1, lambda *_: latest.put(4))
        try:
            with running(lambda: (time.sleep(0.05), os.kill(os.getppid(), signal.SIGUSR1))):
                assert latest.get(timeout=PATIENCE) == 4
        finally:
            signal.signal(signal.SIGUSR1, before)


@pytest.mark.frees_memory
def test_the_memory_of_large_values_comes_back():
    with Latest(object) as latest:
        for _ in range(5):
            latest.put(bytes(16 << 20))
        assert 32 << 20 < allocated(latest) < 33 << 20
        for _ in range(2):
            latest.put(None)
        assert allocated(latest) < 5 << 20


def test_a_full_dev_shm_fails_the_put_and_keeps_the_value():
    script = """
        import errno, shm_ring
        with shm_ring.Latest(object) as latest:
            latest.put(bytes(3 << 20))
            try:
                latest.put(bytes(7 << 20))
            except shm_ring.SegmentError as error:
                assert error.errno == errno.ENOSPC
            assert len(latest.get()) == 3 << 20
            assert [latest.put(bytes(3 << 20)) for _ in range(3)] == [2, 3, 4]
    """
    run([*with_dev_shm("8m"), *python(script)])


@alone
def test_it_leaks_no_reference_descriptor_or_mapping():
    def use():
        for example, value in (np.zeros(3), np.ones(3)), (object, [{1}, bytes(3 << 20)]):
            with Latest(example) as latest:
                latest.put(value), latest.get(), latest.peek()
                with contextlib.suppress(Empty):
                    latest.get(timeout=0)

    def held():
        gc.collect()
        mappings = Path("/proc/self/maps").read_text().count("shm_ring.")
        return mappings, len(os.listdir("/proc/self/fd")), len(gc.get_objects())

    use(), held()
    before = held()
    for _ in range(10):
        use()
    after = held()
    assert after[:2] == before[:2] and after[2] < before[2] + 10


def test_a_value_that_can_never_fit_fails_beside_a_busy_writer():
    script = """
        import errno, multiprocessing, shm_ring
        def write():
            while True:
                latest.put(1)
        with shm_ring.Latest(object) as latest:
            writer = multiprocessing.get_context("fork").Process(target=write)
            writer.start()
            try:
                latest.get(), latest.put(bytes(9 << 20))
            except shm_ring.SegmentError as error:
                print(error.errno == errno.ENOSPC)
            writer.kill()
    """
    assert run([*with_dev_shm("8m"), *python(script)]).stdout == "True\n"


def test_a_wait_lets_other_greenlets_run():
    pytest.importorskip("gevent")
    script = """
        from gevent import monkey; monkey.patch_all()
        import gevent, shm_ring
        with shm_ring.Latest(0) as latest:
            gevent.spawn_later(0.02, latest.put, 3)
            assert latest.get(timeout=20) == 3
    """
    run(python(script))
