"""A signal handler raises at each point of each call."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import socket
import sys

import numpy as np
import pytest
from unpickling import Call, echo

from shm_ring import Empty, Ring

from support import alone, segments, signal_at_each_point, signal_inside, wait_until

KINDS = {"records": (0, float), "objects": (object, functools.partial(Call, echo))}


def drain(inp):
    got = []
    with contextlib.suppress(Empty):
        while True:
            got.append(inp.get(timeout=0))
    return got


@pytest.mark.parametrize(("example", "make"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("seated", [True, False])
@pytest.mark.parametrize("count", [1, 2], ids=["put", "put_many"])
def test_an_interrupted_put_sends_all_or_nothing(example, make, seated, count):
    with Ring(example) as ring, ring.consumer() as inp:
        out, items = ring.producer(), [make(1)] * count
        out.put(0)
        inp.get()

        def send():
            return out.put_many(items) if count > 1 else out.put(*items)

        for _ in signal_at_each_point(send):
            out.put(2)
            assert drain(inp) in ([2], [1] * count + [2])
            if not seated:
                out.close()
                out = ring.producer()


# Each keeps its result with no step in between, as a handler may also raise just after a call.
RECEIVES = {
    "get": lambda inp, got: got.extend(itertools.starmap(inp.get, [()])),
    "get_many": lambda inp, got: got.extend(itertools.chain.from_iterable(map(inp.get_many, [9]))),
    "next": lambda inp, got: got.extend(itertools.islice(inp, 1)),
}


@pytest.mark.parametrize(("example", "make"), KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("receive", RECEIVES.values(), ids=RECEIVES)
def test_an_interrupted_get_loses_nothing(example, make, receive):
    def fill():
        for number in range(4):
            ends[number % 2].put(make(number))
        return ring.consumer(), []

    def attempt():
        receive(inp, got)

    with Ring(example, producers=2) as ring:
        ends = ring.producer(), ring.producer()
        inp, got = fill()
        for interrupt in signal_at_each_point(attempt):
            assert interrupt and got + drain(inp) == [0, 1, 2, 3]
            inp.close()
            inp, got = fill()


def test_an_interrupted_get_loses_no_descriptor():
    near, far = multiprocessing.Pipe()
    with Ring(object) as ring, ring.producer() as out, ring.consumer() as inp:
        got = []
        out.put(far)
        for _ in signal_at_each_point(lambda: RECEIVES["get"](inp, got)):
            (end,) = got + drain(inp)
            end.send("through")
            assert near.recv() == "through"
            got.clear()
            out.put(far)


def test_an_interrupted_loan_is_ended():
    def lend():
        with out.reserve() as slot:
            slot["x"] = 1
        with inp.borrow() as record:
            seen.append(record["x"] + 0)

    with Ring({"x": 0}) as ring:
        out, inp, seen = ring.producer(), ring.consumer(), []
        for _ in signal_at_each_point(lend):
            out.put({"x": 2})
            assert seen + [record["x"] for record in drain(inp)] in ([2], [1, 2])
            seen.clear()


def fail(kind):
    raise kind


def plain_handler(number, frame):
    raise TimeoutError


def handler_that_leaves(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    sys.exit(1)


def handler_that_leaves_no_trace(number, frame):
    signal.signal(number, signal.SIG_IGN)
    del number, frame
    raise TimeoutError


class Job:
    def __call__(self, *arguments):
        del arguments
        raise TimeoutError


@pytest.mark.parametrize("receive", RECEIVES.values(), ids=RECEIVES)
@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (plain_handler, TimeoutError),
        (functools.partial(plain_handler), TimeoutError),
        (handler_that_leaves, SystemExit),
        (handler_that_leaves_no_trace, TimeoutError),
        (Job(), TimeoutError),
        (Job().__call__, TimeoutError),
        (signal.default_int_handler, KeyboardInterrupt),
    ],
)
def test_a_handlers_exception_costs_no_object_and_an_objects_own_only_itself(
    receive, handler, kind
):
    previous = signal.signal(signal.SIGUSR1, handler)
    with Ring(object) as ring, ring.producer() as out, ring.consumer() as inp:
        out.put_many([0, Call(signal.raise_signal, signal.SIGUSR1), 1, Call(fail, kind), 2])
        got = []
        try:
            while 2 not in got:
                try:
                    receive(inp, got)
                except kind:
                    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
                    got.append("raised")
        finally:
            signal.signal(signal.SIGUSR1, previous)
    assert got in ([0, "raised", None, 1, "raised", 2], ["raised", 0, None, 1, "raised", 2])


def raise_in_other_words():
    try:
        signal.raise_signal(signal.SIGUSR1)
    except TimeoutError as error:
        raise ValueError("could not load") from error


def call_the_handler_by_hand():
    plain_handler(signal.SIGUSR1, None)


def call_another_with_this_frame():
    complain(signal.SIGUSR1, sys._getframe())


def complain(number, frame):
    raise ValueError


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (raise_in_other_words, True),
        (call_the_handler_by_hand, False),
        (call_another_with_this_frame, False),
    ],
)
def test_only_what_a_handler_caused_keeps_an_object(function, is_kept):
    previous = signal.signal(signal.SIGUSR1, plain_handler)
    with Ring(object) as ring, ring.producer() as out, ring.consumer() as inp:
        out.put_many([Call(function), "next"])
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:  # as in a program that drains its ring after Ctrl-C
            with pytest.raises((ValueError, TimeoutError)):
                inp.get()
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        assert drain(inp) == [None] * is_kept + ["next"]
    signal.signal(signal.SIGUSR1, previous)


FRAME = np.ones(1 << 20, np.uint8)
COPIES = {
    "get": lambda inp: inp.get,
    "get_many": lambda inp: functools.partial(inp.get_many, 2),
    "latest": lambda inp: functools.partial(inp.get, latest=True),
    "next": lambda inp: inp.__next__,
}


@pytest.mark.parametrize("example", [FRAME, bytes, object], ids=["record", "bytes", "object"])
@pytest.mark.parametrize("capacity", [1, 2 << 20])
@pytest.mark.parametrize("call", COPIES.values(), ids=COPIES)
def test_a_signal_that_comes_while_c_copies_loses_nothing(example, capacity, call):
    if example is not object:
        capacity = 1 if example is FRAME else 2 << 20
    with Ring(example, capacity=capacity) as ring, ring.producer() as out:
        with ring.consumer() as inp:
            out.put(FRAME)
            signal_inside(call(inp))
        assert bytes(ring.consumer().get(timeout=0)) == FRAME.tobytes()


def test_a_signal_that_comes_while_out_is_filled_loses_nothing():
    with Ring(FRAME) as ring, ring.producer() as out, ring.consumer() as inp:
        out.put(FRAME)
        signal_inside(functools.partial(inp.get, out=FRAME * 0))
        signal_inside(functools.partial(inp.get_many, 1, out=FRAME[None] * 0))
        assert len(drain(inp)) == 1


@pytest.mark.parametrize("make", [lambda: multiprocessing.Pipe()[0], socket.socket])
@alone
def test_an_interrupted_put_leaks_no_descriptor(make):
    with Ring(object) as ring, ring.producer() as out, ring.consumer() as inp, make() as end:
        out.put(end)
        inp.get().close()
        before = len(os.listdir("/proc/self/fd"))
        for _ in signal_at_each_point(lambda: out.put(end)):
            for got in drain(inp):
                got.close()
        inp.get().close()
        wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_dropping_a_ring_swallows_no_signal():
    rings = [Ring(0)]
    name = f"shm_ring.{rings[0]._name}"

    for interrupt in signal_at_each_point(rings.clear):
        rings.clear()
        assert interrupt and name not in segments()
        rings.append(Ring(0))
        name = f"shm_ring.{rings[0]._name}"
