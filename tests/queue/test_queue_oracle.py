"""Queue and JoinableQueue do what multiprocessing's do."""

import doctest
import importlib
import inspect
import multiprocessing
import multiprocessing.queues
import pickle
import queue as standard
import sys
import threading
import time
import typing

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from queue_actors import drain
from unpickling import Call

import shm_ring
from shm_ring import JoinableQueue, Queue

from support import FORK, PATIENCE

ITEMS = st.none() | st.text() | st.tuples(st.integers()) | st.integers(0, 70_000).map(bytes)
WAITS = st.sampled_from([(False,), (False, 99), (0, None), (True, 0), (1, -1), (True, 0.001)])


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (standard.Empty, standard.Full, ValueError) as error:
        return next(k for k in (standard.Empty, standard.Full, ValueError) if isinstance(error, k))


class Twins(RuleBasedStateMachine):
    """The same calls on both. The oracle gets time, as its items travel through a thread."""

    @initialize(maxsize=st.integers(-1, 3))
    def create(self, maxsize):
        self.ours, self.oracle = JoinableQueue(maxsize), FORK.JoinableQueue(maxsize)
        self.unfinished = 0

    def oracle_get(self, *wait):
        return self.oracle.get(*((True, PATIENCE) if self.oracle.qsize() else wait))

    @rule(item=ITEMS, wait=WAITS)
    def put(self, item, wait):
        result = outcome(self.oracle.put, item, *wait)
        assert outcome(self.ours.put, item, *wait) == result
        self.unfinished += result is None

    @rule(items=st.lists(ITEMS, max_size=5))
    def put_many(self, items):
        sent = [outcome(self.oracle.put_nowait, item) for item in items].count(None)
        assert self.ours.put_many(items, timeout=0) == sent
        self.unfinished += sent

    @rule(wait=WAITS)
    def get(self, wait):
        assert outcome(self.ours.get, *wait) == outcome(self.oracle_get, *wait)

    @precondition(lambda self: self.oracle.qsize())
    @rule(count=st.integers(1, 4))
    def get_many(self, count):
        expected = [self.oracle_get() for _ in range(min(count, self.oracle.qsize()))]
        assert self.ours.get_many(count) == expected

    @rule()
    def task_done(self):
        result = outcome(self.oracle.task_done)
        assert outcome(self.ours.task_done) == result
        self.unfinished -= result is None

    @rule()
    def join(self):
        if self.unfinished:
            with pytest.raises(shm_ring.Timeout):
                self.ours.join(timeout=0)
        else:
            assert self.ours.join() is self.oracle.join()

    @rule()
    def count(self):
        size = self.oracle.qsize()
        assert (self.ours.qsize(), self.ours.empty()) == (size, not size)
        assert self.ours.full() == self.oracle.full()

    def teardown(self):
        if hasattr(self, "ours"):
            assert drain(self.ours) == [self.oracle_get() for _ in range(self.oracle.qsize())]
            self.oracle.close()
            self.oracle.join_thread()


TestTwins = Twins.TestCase
TestTwins.settings = settings(max_examples=60, stateful_step_count=40)


@pytest.mark.parametrize(
    ("name", "added"),
    [("Queue", []), ("JoinableQueue", ["join"])],
)
def test_the_methods_and_their_signatures(name, added):
    def methods(queue):
        names = [name for name in dir(queue) if not name.startswith("_")]
        assert queue is not ours or all(getattr(queue, name).__doc__ for name in names)
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(call).parameters.values()]
            for name in names
            if (call := getattr(queue, name))
        }

    ours = getattr(shm_ring, name)(maxsize=2)
    mine, theirs = methods(ours), methods(getattr(FORK, name)(maxsize=2))
    different = {name for name in mine | theirs if mine.get(name) != theirs.get(name)}
    assert different == {"aget", "aput", "get_many", "put_many", *added}
    ours.put(obj=1, block=True, timeout=None)
    ours.put_nowait(obj=2)
    assert [ours.get(block=False, timeout=None), ours.get_nowait()] == [1, 2]


@pytest.mark.parametrize("make", [JoinableQueue, FORK.JoinableQueue], ids=["ours", "oracle"])
def test_what_both_do_after_close(make):
    queue = make(1)
    queue.put(1)
    queue.close()
    queue.close()
    for call in queue.get, queue.get_nowait, lambda: queue.put(2), lambda: queue.put_nowait(2):
        with pytest.raises(ValueError, match=r"Queue .* is closed"):
            call()
    assert queue.qsize() == 1 and queue.full()
    queue.task_done()
    queue.join()
    with pytest.raises(ValueError, match=r"task_done\(\) called too many times"):
        queue.task_done()
    queue.cancel_join_thread()
    queue.join_thread()


def test_bad_arguments():
    queue = Queue(np.int8(1))
    for call, kind in [
        (lambda: Queue(None), TypeError),
        (lambda: Queue(1.5), TypeError),
        (lambda: queue.put(), TypeError),
        (lambda: queue.put(1, True, "soon"), TypeError),
        (lambda: queue.get(wait=1), TypeError),
        (lambda: queue.get(True, float("nan")), ValueError),
        (lambda: queue.get_many(0), ValueError),
        (lambda: queue.put_many("text"), shm_ring.SpecError),
        (lambda: queue.put_many(1), TypeError),
    ]:
        with pytest.raises(kind):
            call()
    assert queue.empty() and not Queue(10**30).full()


def test_a_timeout_is_waited_out():
    queue, began = JoinableQueue(1), time.monotonic()
    with pytest.raises(standard.Empty):
        queue.get(timeout=0.06)
    assert queue.put_many([1, 2], timeout=0.06) == 1
    with pytest.raises(standard.Full):
        queue.put(2, timeout=0.06)
    with pytest.raises(shm_ring.Timeout):
        queue.join(timeout=0.06)
    assert time.monotonic() - began >= 0.24


def test_what_cannot_be_pickled_raises_in_put_and_takes_no_place():
    queue = JoinableQueue(1)
    for call in queue.put, queue.put_many:
        with pytest.raises(TypeError, match="pickle"):
            call([1, (x for x in ())])
    queue.join(timeout=0)
    assert queue.empty()


@pytest.mark.parametrize(
    ("bad", "kind"), [(Call(int, "x"), ValueError), (Call(sys.exit), SystemExit)]
)
def test_what_cannot_be_unpickled_raises_once_and_stays_unfinished(bad, kind):
    queue = JoinableQueue()
    queue.put_many([bad, 1, 2, bad, 3, bad])
    with pytest.raises(kind):
        queue.get()
    for expected in [1, 2], [3]:
        assert queue.get_many(9) == expected
        with pytest.raises(kind):
            queue.get_many(9)
    assert queue.empty()
    for _ in range(6):
        with pytest.raises(shm_ring.Timeout):
            queue.join(timeout=0)
        queue.task_done()
    queue.join()


def test_an_object_is_read_at_put():
    queue, items, array = Queue(), [], np.zeros(5000)
    for step in range(3):
        items.append(step)
        array[:] = step
        queue.put((items, array))
    assert [(len(items), array[-1]) for items, array in drain(queue)] == [(1, 0), (2, 1), (3, 2)]


def test_a_subclass_is_heard_by_the_nowait_calls_and_types_can_be_given():
    class Doubling(Queue[int]):
        def put(self, obj, block=True, timeout=None):
            super().put(2 * obj, block, timeout)

    queue = Doubling()
    queue.put_nowait(2)
    assert queue.get() == 4
    assert typing.get_args(JoinableQueue[str]) == (str,) and Queue[int](1).empty()


class Named(JoinableQueue):
    def __init__(self, name):
        super().__init__(2, ctx=multiprocessing.get_context())
        self.name = name


class NamedByItsOwnState(Named):
    def __init__(self, name):
        super().__init__(name)
        self.lock = threading.Lock()

    def __getstate__(self):
        return (*super().__getstate__(), self.name)

    def __setstate__(self, state):
        super().__setstate__(state[:-1])
        self.name = state[-1]


@pytest.mark.parametrize("kind", [Named, NamedByItsOwnState])
def test_a_subclass_that_was_written_for_multiprocessing_travels(kind):
    queue = kind("results")
    other = pickle.loads(pickle.dumps(queue))
    other.put(other.name)
    assert type(other) is kind and queue.get_nowait() == "results"


def test_a_context_is_the_standard_one_with_other_queues(context):
    method = context.get_start_method()
    ours = shm_ring.get_context(method)
    assert isinstance(ours, type(context)) and ours.Process is context.Process
    assert type(ours.Queue(1)) is Queue and type(ours.JoinableQueue()) is JoinableQueue
    assert type(ours.SimpleQueue()) is multiprocessing.queues.SimpleQueue
    assert ours.get_context() is ours is shm_ring.get_context().get_context(method)
    with pytest.raises(ValueError, match="cannot find context"):
        shm_ring.get_context("thread")


@pytest.mark.parametrize(
    "module", ["_queue.queues", "_pool.context", "_pool.pool", "_pool.executor"]
)
def test_the_examples_in_docstrings(module):
    failed, tried = doctest.testmod(importlib.import_module(f"shm_ring.{module}"))
    assert tried and not failed
