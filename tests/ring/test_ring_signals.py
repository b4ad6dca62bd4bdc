"""A signal handler raises at each point of each call."""

import contextlib
import functools
import itertools
import multiprocessing
import signal
import sys

import pytest
from unpickling import Call, echo

from shm_ring import Empty, Ring

from support import signal_at_each_point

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


@pytest.mark.parametrize("receive", RECEIVES.values(), ids=RECEIVES)
@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (plain_handler, TimeoutError),
        (functools.partial(plain_handler), TimeoutError),
        (handler_that_leaves, SystemExit),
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
