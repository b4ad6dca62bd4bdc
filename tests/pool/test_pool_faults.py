"""Workers that are killed, stopped, hung or unable to start; and an owner that is."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import pytest
from pool_tasks import (
    LoadsAs,
    await_file,
    fail_on,
    identity,
    kill_own_worker,
    note_run,
    pid_after,
    square,
)

import shm_ring
from shm_ring import Pool, ProcessPoolExecutor, WorkerDied

from support import FORK, PATIENCE, is_running, python, wait_until


def test_a_death_fails_only_the_task_that_was_running(context):
    with ProcessPoolExecutor(1, context) as executor:
        before, fatal = executor.submit(square, 2), executor.submit(kill_own_worker)
        after = [executor.submit(square, number) for number in range(50)]
        with pytest.raises(WorkerDied, match="SIGKILL") as raised:
            fatal.result(PATIENCE)
        assert isinstance(raised.value, shm_ring.PeerDied)
        assert isinstance(raised.value, BrokenProcessPool)
        assert before.result() == 4
        assert [future.result(PATIENCE) for future in after] == list(map(square, range(50)))


def test_the_rest_of_a_maps_chunk_outlives_its_worker(tmp_path):
    def run(number):
        note_run(tmp_path / "runs", number)
        if number == 2:
            os._exit(7)

    with Pool(1, context=FORK) as pool, pytest.raises(WorkerDied, match="status 7"):
        pool.map(run, range(40))
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(40))


def test_a_death_is_told_although_many_tasks_have_come_since(tmp_path):
    with Pool(2, context=FORK) as pool:
        old = pool.apply_async(lambda: (await_file(tmp_path / "go"), kill_own_worker()))
        assert sum(pool.imap_unordered(abs, [1] * 70_000)) == 70_000
        (tmp_path / "go").touch()
        with pytest.raises(WorkerDied):
            old.get(PATIENCE)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_under_random_kills_and_stops_each_task_ends_once(tmp_path, concurrency):
    choices, is_over, count = random.Random(concurrency), threading.Event(), 0
    outcomes = collections.defaultdict(list)

    def disturb():
        while not is_over.wait(choices.uniform(0, 0.03)):
            for process in choices.sample(processes := pool._pool, min(len(processes), 1)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGSTOP)
                    time.sleep(choices.uniform(0, 0.01))
                    os.kill(process.pid, choices.choice([signal.SIGKILL, signal.SIGCONT]))

    with Pool(3, context=FORK, concurrency=concurrency) as pool:
        disturber = threading.Thread(target=disturb)
        disturber.start()
        try:
            deadline = time.monotonic() + 1.5
            while time.monotonic() < deadline:
                for _ in range(500):
                    note = outcomes[count].append
                    last = pool.apply_async(
                        note_run, (str(tmp_path / "runs"), count), {}, note, note
                    )
                    count += 1
                last.wait(PATIENCE)
        finally:
            is_over.set()
            disturber.join()
        pool.close()
        pool.join()
    runs = collections.Counter(map(int, (tmp_path / "runs").read_text().split()))
    assert set(runs.values()) == {1}
    deaths = 0
    for number in range(count):
        (outcome,) = outcomes[number]
        deaths += isinstance(outcome, WorkerDied)
        assert isinstance(outcome, WorkerDied) or (outcome == number and runs[number])
    assert deaths < count / 10


def test_a_stopped_worker_holds_up_no_task():
    with Pool(2, context=FORK) as pool:
        os.kill(pool._pool[0].pid, signal.SIGSTOP)
        assert pool.map_async(square, range(999)).get(PATIENCE) == list(map(square, range(999)))


def test_no_item_of_a_map_waits_while_a_worker_is_idle(tmp_path):
    def run(number):
        return await_file(tmp_path / "1") if number == 0 else (tmp_path / str(number)).touch()

    with Pool(2, context=FORK) as pool:
        first, *rest = pool.map_async(run, range(64)).get(PATIENCE)
    assert first and rest == [None] * 63


def test_a_task_that_hangs_times_out_and_its_worker_is_replaced():
    with Pool(1, context=FORK, task_timeout=0.5) as pool:
        pid = pool.apply(pid_after)
        hung = pool.apply_async(time.sleep, (99,))
        # Neither the wait in the queue nor the other items of a chunk count.
        queued = pool.map_async(pid_after, [0.1] * 7, 7)
        with pytest.raises(shm_ring.Timeout, match="task_timeout"):
            hung.get(PATIENCE)
        assert pid not in queued.get(PATIENCE) and not is_running(pid)
        assert pool.apply(identity, (LoadsAs(pid_after, 0.7),))  # as slow to load as an import


def test_an_initializers_error_is_the_cause():
    with Pool(2, fail_on, (1, 1), context=FORK) as pool:
        for _ in range(2):
            with pytest.raises(WorkerDied, match="initializer") as raised:
                pool.map(square, range(9))
            assert repr(raised.value.__cause__) == "KeyError(1)"
    with ProcessPoolExecutor(2, FORK, os._exit, (3,)) as executor:
        assert "status 3" in str(executor.submit(square, 1).exception(PATIENCE))
        with pytest.raises(BrokenProcessPool):
            executor.submit(square, 1)


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_two_arguments():
    raise TwoArguments(1, 2)


def test_what_cannot_be_unpickled_fails_only_its_task():
    with ProcessPoolExecutor(1, FORK) as executor:
        futures = [
            executor.submit(identity, LoadsAs(fail_on, 1, 1)),
            executor.submit(LoadsAs, fail_on, 2, 2),
            executor.submit(raise_two_arguments),
            executor.submit(identity, LoadsAs(os._exit, 1)),
            executor.submit(square, 3),
        ]
        concurrent.futures.wait(futures, PATIENCE)
    kinds = [type(future.exception()) for future in futures]
    assert kinds == [BrokenProcessPool, BrokenProcessPool, TwoArguments, WorkerDied, type(None)]
    assert str(futures[1].exception()).endswith("result could not be unpickled: KeyError: 2")
    with Pool(1, context=FORK) as pool:
        for call in (identity, [LoadsAs(fail_on, 1, 1)]), (LoadsAs, [fail_on, 2, 2]):
            with pytest.raises(KeyError, match="could not be unpickled"):
                pool.apply(*call)


def test_a_callback_that_raises_stops_nothing(caplog):
    with Pool(1, context=FORK) as pool:
        assert pool.apply_async(abs, (1,), callback=functools.partial(fail_on, 1)).get() == 1
        assert pool.apply(square, (2,)) == 4
    assert "callback" in caplog.text


OWNER = """
    import os, subprocess, sys, time
    import shm_ring

    def hang(_):
        child = subprocess.Popen(["sleep", "99"])
        os.write(1, b"%d %d\\n" % (os.getpid(), child.pid))
        time.sleep(99)

    if sys.argv[1] == "pool":
        shm_ring.Pool(2).map(hang, range(9))
    elif sys.argv[1] == "with":
        with shm_ring.ProcessPoolExecutor(2) as executor:
            list(executor.map(hang, range(9)))
    else:
        list(shm_ring.ProcessPoolExecutor(2).map(hang, range(9)))
"""


@pytest.mark.parametrize(
    ("front", "number"),
    [
        ("pool", signal.SIGINT),
        ("with", signal.SIGINT),
        ("executor", signal.SIGINT),
        ("pool", signal.SIGKILL),
    ],
)
def test_an_owner_that_is_interrupted_or_killed_leaves_no_worker(front, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(OWNER, front), start_new_session=True, **pipes) as owner:
        try:
            pids = [int(pid) for _ in range(2) for pid in owner.stdout.readline().split()]
            os.killpg(owner.pid, number)
            _, errors = owner.communicate(timeout=PATIENCE)
        finally:
            owner.kill()
    assert len(pids) == 4 and owner.returncode == -number
    assert errors.count("KeyboardInterrupt") == (number == signal.SIGINT)
    wait_until(lambda: not any(map(is_running, pids)))


def test_a_pool_that_cannot_start_all_its_workers_leaves_none():
    started = []

    class Scarce(FORK.Process):
        def start(self):
            if len(started) == 2:
                raise OSError("no more processes")
            super().start()
            started.append(self.pid)

    class Context(type(FORK)):
        Process = Scarce

    with pytest.raises(OSError, match="no more processes"):
        Pool(3, context=Context())
    assert len(started) == 2 and not any(map(is_running, started))
