"""The same program on the standard pools and on ours gives the same outcome."""

import asyncio
import concurrent.futures
import functools
import io
import itertools
import multiprocessing
import multiprocessing.pool
import operator
import time
import weakref

import numpy as np
import pytest
from pool_tasks import FailsToPickle, await_file, fail_on, identity, pid_after, square

import shm_ring

from support import FORK, PATIENCE, is_running, wait_until


def outcome(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return type(error), error.args, type(error.__cause__)


def steps(iterator, count):
    return [outcome(next, iterator) for _ in range(count)]


def breaks_after(count):
    yield from range(count)
    raise OSError("the iterable broke")


def with_callbacks(start):
    seen = []
    result = start(callback=seen.append, error_callback=lambda error: seen.append(type(error)))
    result.wait(PATIENCE)
    return seen, result.ready(), result.successful(), outcome(result.get)


def with_a_progress_bar(pool):
    class Bar(pytest.importorskip("tqdm").tqdm):
        monitor_interval = 0  # or it would leave a thread

    shown = io.StringIO()
    return list(Bar(pool.imap(square, range(9)), total=9, file=shown)), "9/9" in shown.getvalue()


def make_closure():
    return lambda: 42


FAIL_ON_3 = functools.partial(fail_on, 3)
POOL_PROGRAMS = {
    "apply": lambda pool: pool.apply(int, ["11"], {"base": 2}),
    "apply raises": lambda pool: pool.apply(FAIL_ON_3, (3,)),
    "bad arguments": lambda pool: pool.apply(square, (1, 2)),
    "unpicklable argument": lambda pool: pool.apply(identity, (FailsToPickle(),)),
    "unpicklable result": lambda pool: outcome(pool.apply, FailsToPickle)[0],
    "a closure as a result": lambda pool: outcome(pool.apply, make_closure)[0],
    "map": lambda pool: [pool.map(square, range(50), size) for size in (None, 1, 7, 99)],
    "map of a generator": lambda pool: pool.map(square, (n for n in range(9))),
    "map of an array": lambda pool: pool.map(np.sum, np.eye(3)),
    "map raises": lambda pool: pool.map(FAIL_ON_3, range(20)),
    "map of a broken iterable": lambda pool: pool.map(square, breaks_after(3)),
    "starmap": lambda pool: pool.starmap(operator.sub, [(3, 1), [5, 1], b"\7\1"]),
    "nothing": lambda pool: (pool.map(square, []), list(pool.imap(square, []))),
    "imap goes on": lambda pool: steps(pool.imap(FAIL_ON_3, range(6)), 8),
    "imap in chunks": lambda pool: steps(pool.imap(FAIL_ON_3, range(6), 2), 5),
    "imap of a broken iterable": lambda pool: steps(pool.imap(square, breaks_after(2)), 2),
    "imap of no iterable": lambda pool: steps(pool.imap(square, 5), 2)[0][0],
    "imap_unordered": lambda pool: sorted(pool.imap_unordered(square, range(3000), 1)),
    "tqdm": with_a_progress_bar,
    "chunksize 0": lambda pool: pool.imap(square, [1], 0),
    "callback": lambda pool: with_callbacks(functools.partial(pool.apply_async, square, (3,))),
    "error callback": lambda pool: with_callbacks(
        functools.partial(pool.map_async, FAIL_ON_3, range(9))
    ),
    "late": lambda pool: pool.apply_async(time.sleep, (0.2,)).get(0),
    "join too early": lambda pool: pool.join(),
}


@pytest.fixture(scope="module")
def pools():
    with FORK.Pool(2) as standard, shm_ring.get_context("fork").Pool(2) as ours:
        yield standard, ours


@pytest.mark.parametrize("name", POOL_PROGRAMS)
def test_a_pool_gives_what_the_standard_one_does(pools, name):
    standard, ours = pools
    assert isinstance(ours, shm_ring.Pool)
    assert outcome(POOL_PROGRAMS[name], ours) == outcome(POOL_PROGRAMS[name], standard)


def in_a_loop(executor):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(executor, square, 4)

    return asyncio.run(main())


EXECUTOR_PROGRAMS = {
    "submit": lambda executor: executor.submit(dict, fn=1, self=2).result(),
    "raises": lambda executor: executor.submit(FAIL_ON_3, 3).result(),
    "exits": lambda executor: executor.submit(exit_with, 3).exception().args,
    "unpicklable result": lambda executor: executor.submit(FailsToPickle).result(),
    "map": lambda executor: [
        list(executor.map(pow, range(9), range(7), chunksize=n)) for n in (1, 4)
    ],
    "map raises": lambda executor: steps(executor.map(FAIL_ON_3, range(6)), 5),
    "map is late": lambda executor: list(executor.map(time.sleep, [0.2], timeout=0)),
    "as_completed": lambda executor: sorted(
        future.result()
        for future in concurrent.futures.as_completed(executor.submit(abs, -n) for n in range(99))
    ),
    "run_in_executor": in_a_loop,
}


def exit_with(code):
    raise SystemExit(code)


@pytest.mark.parametrize("name", EXECUTOR_PROGRAMS)
def test_an_executor_gives_what_the_standard_one_does(name):
    outcomes = []
    for module in concurrent.futures, shm_ring:
        with module.ProcessPoolExecutor(2, FORK) as executor:
            outcomes.append(outcome(EXECUTOR_PROGRAMS[name], executor))
        outcomes.append(outcome(executor.submit, abs, 1))
    assert outcomes[2:] == outcomes[:2]


def test_the_error_of_an_iterable_comes_after_its_results(pools):
    results = pools[1].imap_unordered(abs, breaks_after(2))
    assert sorted(itertools.islice(results, 2)) == [0, 1]
    assert [each[0] for each in steps(results, 2)] == [OSError, StopIteration]


def test_map_raises_where_the_standard_one_loses_results(pools):
    with pytest.raises(ValueError, match="Chunksize"):
        pools[1].map(square, [1, 2], 0)
    with pytest.raises(StopIteration):
        pools[1].map(next, [iter([1]), iter([])])


def test_the_remote_traceback_is_the_cause(pools):
    with pytest.raises(KeyError) as raised:
        pools[1].apply(FAIL_ON_3, (3,))
    assert "raise KeyError(number)" in str(raised.value.__cause__)


def test_a_pool_keeps_no_argument_and_no_result(pools):
    values = [np.zeros(1) for _ in range(9)]
    values += pools[1].map(identity, values)
    references = list(map(weakref.ref, values))
    del values
    wait_until(lambda: not any(reference() is not None for reference in references))


@pytest.mark.parametrize(
    "options",
    [
        {"processes": 0},
        {"maxtasksperchild": 0},
        {"initializer": 1},
        {"concurrency": 0},
        {"concurrency": 1.5},
        {"task_timeout": 0},
        {"task_timeout": "1"},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        shm_ring.Pool(**options)


def test_close_finishes_the_work_and_workers_are_renewed():
    pool = shm_ring.Pool(2, maxtasksperchild=2, context=FORK)
    pids = pool.map_async(pid_after, [0] * 12, 1)
    unread = pool.imap(square, range(20))
    pool.close()
    pool.join()
    assert max(map(pids.get(0).count, pids.get(0))) <= 2
    assert list(unread) == list(map(square, range(20)))


def test_a_result_that_terminate_cut_off_is_an_error_and_no_hang():
    with shm_ring.Pool(1, context=FORK) as pool:
        result, results = pool.apply_async(time.sleep, (99,)), pool.imap(abs, itertools.count())
    assert not result.ready()
    assert outcome(result.get)[0] is outcome(next, results)[0] is shm_ring.Closed
    assert outcome(result.get, 1)[0] is multiprocessing.TimeoutError


def test_a_pool_lives_while_its_results_are_awaited():
    with pytest.warns(ResourceWarning):
        pid, _ = shm_ring.Pool(1, context=FORK).imap(pid_after, [0.05] * 2)
        wait_until(lambda: not is_running(pid))


def test_an_executor_that_is_dropped_finishes_its_tasks_and_ends():
    pid = shm_ring.ProcessPoolExecutor(1, FORK).submit(pid_after, 0.1).result(PATIENCE)
    wait_until(lambda: not is_running(pid))


def test_a_future_is_cancelled_only_before_it_runs(tmp_path):
    with shm_ring.ProcessPoolExecutor(1, FORK) as executor:
        first = executor.submit(await_file, tmp_path / "go")
        others = [executor.submit((tmp_path / str(n)).touch) for n in range(20)]
        wait_until(first.running)
        assert not first.cancel() and not others[0].running()
        assert "state=running" in repr(first) and "state=pending" in repr(others[0])
        assert all(future.cancel() and future.cancel() for future in others[:10])
        assert len(concurrent.futures.wait(others[:10], PATIENCE).done) == 10
        last = executor.submit(square, 3)
        others[10].cancel()
        (tmp_path / "go").touch()
    assert last.result(0) == 9 and not last.cancel()
    assert {path.name for path in tmp_path.iterdir()} == {"go", *map(str, range(11, 20))}


def test_shutdown_cancels_what_no_worker_is_free_for(tmp_path):
    executor = shm_ring.ProcessPoolExecutor(2, FORK)
    futures = [executor.submit(await_file, tmp_path / "go") for _ in range(30)]
    executor.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    executor.shutdown()
    assert [future.cancelled() for future in futures] == [False] * 2 + [True] * 28
