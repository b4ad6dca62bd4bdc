"""Many processes, threads and tasks at once; kills, stops and signal handlers."""

import asyncio
import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from queue_actors import drain, files, send
from unpickling import Call, echo

from shm_ring import Empty, Full, JoinableQueue, Queue, Timeout, _core

from support import (
    FORK,
    PATIENCE,
    alone,
    running,
    signal_at_each_point,
    signal_inside,
    succeeds,
    wait_until,
)


@pytest.fixture
def no_lost_wake():
    """A lost wake cannot hide behind the bound of a sleep."""
    bound = _core.set_sleep_bound(10 * PATIENCE)
    yield
    _core.set_sleep_bound(bound)


def item(putter, number):
    return putter, number, np.full(300_000 if number % 97 == 0 else number % 50, number % 251, "u1")


def checked(got):
    putter, number, data = got
    assert np.array_equal(data, item(putter, number)[2])
    return putter, number


@pytest.mark.parametrize("maxsize", [0, 1, 5])
@pytest.mark.parametrize("kind", [FORK.Process, threading.Thread], ids=["processes", "threads"])
def test_each_item_arrives_once_whole_and_in_order(kind, maxsize, no_lost_wake):
    queue, results, count = JoinableQueue(maxsize), Queue(), 1500

    def receive():
        got = []
        while (received := queue.get()) is not None:
            assert not maxsize or queue.qsize() <= maxsize
            got.append(checked(received))
            queue.task_done()
        results.put(got)

    getters = [kind(target=receive, daemon=True) for _ in range(3)]
    putters = [
        kind(target=send, args=(queue, map(item, [putter] * count, range(count))), daemon=True)
        for putter in range(3)
    ]
    for worker in getters + putters:
        worker.start()
    for putter in putters:
        putter.join(PATIENCE)
    queue.join(timeout=PATIENCE)
    queue.put_many([None] * 3)
    lists = [results.get(timeout=PATIENCE) for _ in getters]
    assert sorted(itertools.chain(*lists)) == list(itertools.product(range(3), range(count)))
    for got, putter in itertools.product(lists, range(3)):
        assert (mine := [number for who, number in got if who == putter]) == sorted(mine)


def test_a_put_that_returned_is_taken_before_a_later_one_of_another_process():
    queue, lock, counter = Queue(), FORK.Lock(), FORK.RawValue("q")

    def count():
        for _ in range(1000):
            with lock:
                queue.put(counter.value)
                counter.value += 1
            os.sched_yield()

    with running(count), running(count), running(count):
        assert [queue.get(timeout=PATIENCE) for _ in range(3000)] == list(range(3000))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("maxsize", [0, 2])
def test_nobody_waits_for_a_process_that_is_killed_or_stopped(number, maxsize):
    queue, rng = Queue(maxsize), random.Random(0)

    def churn():
        for turn in itertools.count():
            with contextlib.suppress(Full):
                queue.put_nowait(item(0, 97 * (turn % 3)))
            queue.get()

    with contextlib.ExitStack() as stack:
        for _ in range(15):
            victim = stack.enter_context(running(churn))
            time.sleep(rng.uniform(0.005, 0.02))
            os.kill(victim.pid, number)
            os.waitid(os.P_PID, victim.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            assert len([checked(got) for got in drain(queue)]) <= 1
            assert queue.put_many([1, 2], timeout=0) == 2 and drain(queue) == [1, 2]


def test_join_sees_a_moment_at_which_all_was_done(no_lost_wake):
    queue = JoinableQueue()
    queue.put(1)
    with running(queue.join) as joiner:
        wait_until(lambda: "futex" in Path(f"/proc/{joiner.pid}/wchan").read_text())
        os.kill(joiner.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, joiner.pid, os.WSTOPPED | os.WNOWAIT)
        queue.task_done()
        queue.put(2)
        os.kill(joiner.pid, signal.SIGCONT)
        assert succeeds(joiner)


def test_close_ends_another_threads_get():
    queue = Queue()
    threading.Timer(0.05, queue.close).start()
    with pytest.raises(ValueError, match="closed"):
        queue.get(timeout=PATIENCE)


def test_pickling_and_unpickling_may_use_the_queue_and_close_it():
    class Meddler:
        def __reduce__(self):
            queue.put("inner")
            return queue.get_nowait, ()

    queue = Queue()
    queue.put_many([Meddler(), "next"])
    assert [queue.get(), queue.get()] == ["inner", "next"] and queue.empty()
    Meddler.__reduce__ = lambda _: (queue.close(), (int, ()))[1]
    with pytest.raises(ValueError, match="closed"):
        queue.put(Meddler())


@pytest.mark.parametrize("count", [1, 2], ids=["put", "put_many"])
@alone
def test_an_interrupted_put_sends_all_or_nothing(count):
    queue, before = JoinableQueue(3), files()
    items = [(Call(echo, 1), Queue())] * count
    for _ in signal_at_each_point(
        lambda: queue.put_many(items) if count > 1 else queue.put(*items)
    ):
        queue.put_nowait((2, None))
        assert [number for number, _ in drain(queue)] in ([2], [1] * count + [2])
    assert len(drain(queue)) == count
    items = _ = None
    gc.collect()
    wait_until(lambda: files() <= before)  # no queue is kept for an item that was not sent


# Each keeps its result with no step in between, as a handler may also raise just after a call.
RECEIVES = {
    "get": lambda queue, got: got.extend(map(queue.get, [True])),
    "get_nowait": lambda queue, got: got.extend(itertools.starmap(queue.get_nowait, [()])),
    "get_many": lambda queue, got: got.extend(
        itertools.chain.from_iterable(map(queue.get_many, [9]))
    ),
}


@pytest.mark.parametrize("receive", RECEIVES.values(), ids=RECEIVES)
def test_an_interrupted_get_loses_nothing(receive):
    near, far = multiprocessing.Pipe()
    queue, got = Queue(), []
    items = [(Call(echo, 0), far, queue), 1, Call(echo, 2)]
    queue.put_many(items)
    for interrupt in signal_at_each_point(lambda: receive(queue, got)):
        (zero, end, twin), *rest = got + drain(queue)
        end.send("through")
        assert interrupt and (zero, rest, near.recv(), twin.qsize()) == (0, [1, 2], "through", 0)
        got.clear()
        queue.put_many(items)
    drain(queue)


def test_an_interrupted_item_is_not_also_a_forked_childs():
    queue = Queue()
    queue.put(Call(signal.raise_signal, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        queue.get()
    with running(lambda: os._exit(queue.qsize())) as child:
        assert succeeds(child) and queue.qsize() == 1


@pytest.mark.parametrize("closes", [True, False])
def test_what_an_interrupted_getter_leaves_undelivered_goes_back(closes):
    def work():
        with pytest.raises(KeyboardInterrupt):
            queue.get_many(9)
        if closes:
            queue.close()
            os._exit(0)

    queue = JoinableQueue()
    queue.put_many([1, bytes(9000), Call(signal.raise_signal, signal.SIGINT), 2])
    with running(work) as worker:
        assert succeeds(worker)
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    got = drain(queue)
    signal.signal(signal.SIGINT, previous)
    assert got == [2, 1, bytes(9000), None]
    for _ in got:
        queue.task_done()
    queue.join(timeout=0)


@pytest.mark.parametrize("count", [None, 1, 9])
def test_a_signal_that_comes_while_c_copies_loses_nothing(count):
    queue = Queue()
    queue.put_many([np.ones(9000), 1, 2])
    for _ in range(2):
        signal_inside(functools.partial(queue.get_many, count) if count else queue.get)
    array, *rest = drain(queue)
    assert array.sum() == 9000 and rest == [1, 2]


def test_an_item_goes_back_to_a_full_queue_whose_handler_closed_it():
    def close_and_raise(number, frame):
        queue.close()
        raise KeyboardInterrupt

    def refill():
        queue.put("second")
        signal.raise_signal(signal.SIGUSR1)

    def work():
        signal.signal(signal.SIGUSR1, close_and_raise)
        HOOKS.append(refill)
        with pytest.raises(KeyboardInterrupt):
            queue.get()
        os._exit(0)

    queue = Queue(1)
    queue.put(Call(run_hook))
    with running(work) as worker:
        assert succeeds(worker)
    assert [queue.get_nowait(), queue.get_nowait()] == ["second", "first"]


HOOKS = []


def run_hook():
    for hook in HOOKS:
        hook()
    return "first"


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


@logged
def fail():
    caller = sys._getframe(1)
    raise KeyError(caller.f_lineno)


def test_an_items_own_error_is_not_taken_for_a_handlers():
    queue, previous = Queue(), signal.signal(signal.SIGUSR1, logged(print))
    queue.put(Call(fail))
    with pytest.raises(KeyError):
        queue.get()
    signal.signal(signal.SIGUSR1, previous)
    assert queue.empty()


@alone  # the queues of its unfinished pickles are kept until it exits
def test_interrupted_counting_making_and_pickling():
    queue = JoinableQueue()

    def everything():
        twin = pickle.loads(pickle.dumps(queue))
        twin.put(Queue())
        twin.task_done()
        twin.join()
        twin.close()

    for _ in signal_at_each_point(everything):
        with contextlib.suppress(ValueError):
            queue.task_done()
        queue.join(timeout=0)
        assert all(inner.empty() for inner in drain(queue))


def test_ctrl_c_ends_each_wait():
    queue = JoinableQueue(1)
    for call in queue.get, lambda: queue.put_many([1, 2]), lambda: queue.put(3), queue.join:
        timer = threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
        timer.join()
        if queue.empty() and call != queue.get:
            queue.put(1)
    assert drain(queue) == [1]
    with pytest.raises(Timeout):
        queue.join(timeout=0)


def test_tasks_put_and_get_with_other_processes(no_lost_wake):
    there, back = Queue(2), Queue(2)

    async def main():
        async def feed():
            for number in range(200):
                await there.aput(number)

        *got, _ = await asyncio.gather(*[back.aget() for _ in range(200)], feed())
        return got

    with running(lambda: send(back, iter(there.get, None))):
        assert sorted(asyncio.run(asyncio.wait_for(main(), PATIENCE))) == list(range(200))


def test_timeouts_and_cancellations_of_tasks_lose_nothing():
    async def main(queue):
        for wait in (False,), (True, -1), (True, 0.01):
            with pytest.raises(Empty):
                await queue.aget(*wait)
        getter = asyncio.ensure_future(queue.aget())
        await asyncio.sleep(0.01)
        queue.put(1)
        getter.cancel()
        with pytest.raises(Full):
            await queue.aput(2, timeout=0.01)
        putter = asyncio.ensure_future(queue.aput(3))
        assert [await queue.aget(), await queue.aget(), await putter] == [1, 3, None]
        asyncio.get_running_loop().call_later(0.01, queue.close)
        with pytest.raises(ValueError, match="closed"):
            await queue.aget()

    asyncio.run(main(Queue(1)))
