"""What goes through a pool, and how much of it is held at once."""

import itertools
import os
import sys
import textwrap
import time

import numpy as np
import pytest
from pool_tasks import identity, note_run, square

import shm_ring
from shm_ring import Pool

from support import FORK, PATIENCE, START_METHODS, python, run, wait_until

SCRIPT = """
    import dataclasses, functools, sys, threading
    import shm_ring

    offset, lock = 0, threading.Lock()  # by value, a function could not take the lock along

    @dataclasses.dataclass
    class Point:
        x: int

    def set_offset(value):
        global offset
        offset = value

    def shifted(point):
        with lock:
            return Point(point.x + offset)

    if __name__ == "__main__":
        def guarded(x):
            return -x

        context = shm_ring.get_context(sys.argv[1])
        count = context.Value("i", 7)
        with context.Pool(1, lambda shared: set_offset(shared.value), (count,)) as pool:
            class Later(Exception):
                pass

            def later(x):
                raise Later(x)

            assert pool.map(shifted, [Point(1)]) == [Point(8)]
            assert list(pool.imap(lambda x: shifted(Point(x)), [2])) == [Point(9)]
            assert pool.apply(guarded, (1,)) == -1
            assert pool.apply(lambda: lambda: 5)() == 5
            try:
                pool.apply(later, (1,))
            except Later:
                print("torch" in sys.modules, "greenlet" in sys.modules)

        shm_ring.ProcessPoolExecutor(1, context).submit(print, "waited for", flush=True)
"""


@pytest.mark.parametrize("method", START_METHODS)
def test_a_scripts_code_goes_by_name_if_workers_have_it_and_else_by_value(tmp_path, method):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    done = run([sys.executable, tmp_path / "script.py", method])
    assert (done.stdout, done.stderr) == ("False False\nwaited for\n", "")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_notebooks_function_may_be_defined_again(method):
    script = """
        import sys, shm_ring
        def answer(): return 1
        with shm_ring.get_context(sys.argv[1]).Pool(1) as pool:
            print(pool.apply(answer))
            def answer(): return 2
            print(pool.apply(answer))
    """
    assert run(python(script, method)).stdout.split() == ["1", "2"]


def test_arrays_queues_and_connections_travel():
    queue, (near, far) = shm_ring.Queue(), FORK.Pipe()
    array = np.arange(1 << 20).reshape(1024, -1)
    with Pool(2, maxtasksperchild=1, context=FORK) as pool, near, far:
        for copy in pool.map(identity, [array, array.T]):
            assert copy.flags.writeable and copy.sum() == array.sum()
        pool.map(lambda number: (queue.put(number), far.send(number)), range(4), 1)
        assert sorted(queue.get_many(9)) == sorted(near.recv() for _ in range(4)) == [0, 1, 2, 3]
        with pool.apply(identity, (far,)) as returned:
            returned.send("from a worker that has left")
        assert near.recv() == "from a worker that has left"


def test_a_pool_leaves_no_descriptor_open():
    futures = []

    def use():
        near, far = FORK.Pipe()
        with Pool(1, context=FORK) as pool, near, far:
            pool.apply_async(time.sleep, (99,))
            pool.apply_async(identity, (far,))
            wait_until(lambda: pool._engine._ledger.references)
        with shm_ring.ProcessPoolExecutor(1, FORK) as executor:
            futures.append(executor.submit(square, 2))

    use()  # multiprocessing starts its sharer of descriptors once
    before = len(os.listdir("/proc/self/fd"))
    use()
    wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before)


@pytest.mark.parametrize(("size", "count", "most_ahead"), [(1, 30_000, 4000), (1 << 20, 150, 60)])
def test_imap_reads_only_so_far_ahead_of_its_consumer(size, count, most_ahead):
    read = itertools.count()
    with Pool(2, context=FORK) as pool:
        results = pool.imap_unordered(bytes, (size for _ in read))
        for number in range(count):
            assert len(next(results)) == size
            if number % (count // 50) == 0:
                time.sleep(0.005)
    assert next(read) < count + most_ahead


def test_imap_runs_to_its_end_with_no_consumer(tmp_path):
    runs = tmp_path / "runs"
    runs.touch()
    with Pool(1, context=FORK) as pool:
        pool.imap(lambda number: note_run(runs, number) and bytes(4 << 20), range(20))
        wait_until(lambda: len(runs.read_text().split()) == 20)
        results = pool.imap(square, range(9000))
        pool.close()
        pool.join()
    assert len(list(results)) == 9000


def test_an_iterable_may_wait_for_its_own_results():
    inputs = shm_ring.Queue()
    inputs.put(2)
    with Pool(2, context=FORK) as pool:
        results = pool.imap(square, iter(inputs.get, None))
        for expected in 4, 16, 256:
            assert results.next(PATIENCE) == expected
            inputs.put(expected if expected < 256 else None)
        assert list(results) == []


class NeverDaemonic(FORK.Process):
    daemon = property(lambda self: False, lambda self, value: None)


class NestingContext(type(FORK)):
    Process = NeverDaemonic


def squares_from_a_pool(count):
    with Pool(1, context=FORK) as pool:
        return pool.map(square, range(count))


def test_a_context_can_let_workers_have_pools_of_their_own():
    with Pool(1, context=NestingContext()) as pool:
        assert pool.apply(squares_from_a_pool, (3,)) == [0, 1, 4]
