"""What holds for every wait: it is woken, releases the GIL, and answers signals and `close()`."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import pytest

from shm_ring import Channel, Closed, Ring, _core

from support import PATIENCE, running, succeeds


class Wait(NamedTuple):
    owner: Ring | Channel
    endpoint: Any
    call: Callable[[], Any]  # it blocks
    relieve: Callable[[], Any]  # until this is called


def entering(loan):
    with loan:
        pass


def answer(batcher):
    batch = next(batcher)
    batch.reply(batch.inputs)


CALLS = {
    "get": lambda inp: inp.get(),
    "get_many": lambda inp: inp.get_many(2),
    "borrow": lambda inp: entering(inp.borrow()),
    "put": lambda out: out.put(0),
    "put_many": lambda out: out.put_many([0]),
    "reserve": lambda out: entering(out.reserve()),
    "call": lambda client: client(0),
    "result": lambda client: client.submit(0).result(),
    "next batch": lambda batcher: next(batcher, None),
}


@pytest.fixture(params=CALLS)
def blocked(request):
    name = request.param
    with Ring(0, capacity=1) as ring, Channel(0, 0) as channel:
        out, inp = ring.producer(), ring.consumer()
        client, batcher = channel.client(), channel.batcher()
        if name in ("get", "get_many", "borrow"):
            owner, endpoint, relieve = ring, inp, lambda: out.put(0)
        elif name in ("put", "put_many", "reserve"):
            owner, endpoint, relieve = ring, out, inp.get
            out.put(0)
        elif name == "next batch":
            owner, endpoint, relieve = channel, batcher, lambda: client.submit(0)
        else:
            owner, endpoint, relieve = channel, client, lambda: answer(batcher)
        with out, inp, client, batcher:
            yield Wait(owner, endpoint, lambda: CALLS[name](endpoint), relieve)


@pytest.fixture
def deep_sleep():
    """A lost wake now outlasts the test's patience, where it would cost 50 ms."""
    previous = _core.set_sleep_bound(2 * PATIENCE)
    yield
    _core.set_sleep_bound(previous)


@contextlib.contextmanager
def in_a_thread(call):
    """That this thread runs at all meanwhile shows that the wait has released the GIL."""
    began = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: began.set() or call())
        began.wait()
        assert not wait([future], timeout=0.03).done
        yield future


def assert_ended(future):
    with contextlib.suppress(Closed):
        assert future.result(PATIENCE) is None  # an iteration just stops


def test_a_sleeper_is_woken(blocked, deep_sleep):
    with in_a_thread(blocked.call) as future:
        blocked.relieve()
        future.result(PATIENCE)


def test_finish_wakes_a_sleeper(blocked, deep_sleep):
    with in_a_thread(blocked.call) as future:
        blocked.owner.finish()
        assert_ended(future)


def test_close_from_another_thread_ends_a_wait_and_frees_the_seat(blocked):
    role = type(blocked.endpoint).__name__.lower()
    with in_a_thread(blocked.call) as future:
        blocked.endpoint.close()
        assert_ended(future)
    entering(getattr(blocked.owner, role)())


def test_a_peer_that_closes_wakes_a_sleeper(deep_sleep):
    with Ring(0, capacity=1) as ring, Channel(0, 0) as channel:
        out, inp = ring.producer(), ring.consumer(expect=1)
        for peer, call in [
            (out, inp.get),
            (inp, lambda: ring.producer().put_many([1, 2])),
            (channel.batcher(), lambda: channel.client()(0)),
        ]:
            with peer, in_a_thread(call) as future:
                peer.close()
                assert isinstance(future.exception(PATIENCE), Closed)


@contextlib.contextmanager
def signal_soon(handler, interrupt=True):
    """Without `interrupt`, the signal goes to another thread, so that it cuts no sleep short."""

    def send():
        began.wait()
        time.sleep(0.03)
        signal.pthread_kill(main if interrupt else threading.get_ident(), signal.SIGUSR1)

    main, began, sender = threading.get_ident(), threading.Event(), threading.Thread(target=send)
    previous = signal.signal(signal.SIGUSR1, handler)
    sender.start()
    try:
        began.set()
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


def test_ctrl_c_ends_a_wait_and_the_endpoint_goes_on(blocked):
    def keep_relieving():
        while True:
            blocked.relieve()

    with pytest.raises(KeyboardInterrupt), signal_soon(signal.default_int_handler):
        blocked.call()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_relieving)
        try:
            blocked.call()
        finally:
            blocked.owner.finish()


def test_ctrl_c_is_answered_when_every_wait_is_short(deep_sleep):
    def trickle(out):
        until = time.monotonic() + PATIENCE
        with pytest.raises(Closed):
            while time.monotonic() < until:
                out.put(0)
                time.sleep(0.002)

    with Ring(0) as ring, running(trickle, ring.producer()) as producer:
        inp = ring.consumer(expect=1)
        inp.get()
        with pytest.raises(KeyboardInterrupt), signal_soon(signal.default_int_handler, False):
            list(inp)  # no Python code runs between its waits
        ring.finish()
        assert succeeds(producer)  # it was still sending


def test_a_signal_handler_can_close_the_endpoint(blocked):
    with contextlib.suppress(Closed), signal_soon(lambda *_: blocked.endpoint.close()):
        assert blocked.call() is None


def test_a_harmless_signal_neither_ends_nor_restarts_a_timeout():
    previous = signal.signal(signal.SIGVTALRM, lambda *_: None)
    main, done = threading.get_ident(), threading.Event()

    def pester():
        while not done.wait(0.005):
            signal.pthread_kill(main, signal.SIGVTALRM)

    with Channel(0, 0) as channel, ThreadPoolExecutor(1) as pool:
        pool.submit(pester)
        began = time.monotonic()
        try:
            with pytest.raises(TimeoutError):
                channel.client()(0, timeout=0.15)
        finally:
            done.set()
    signal.signal(signal.SIGVTALRM, previous)
    assert time.monotonic() - began >= 0.15


def dawdle(turn):
    """Vary the moment of a commit, across the peer's spinning, yielding and falling asleep."""
    until = time.perf_counter() + turn % 97 * 1.5e-6
    while time.perf_counter() < until:
        pass


def test_no_wake_is_lost_between_processes(deep_sleep):
    def produce(out):
        for turn in range(2000):
            dawdle(turn)
            out.put(turn)

    with (
        Ring(0, capacity=1, producers=2) as ring,
        running(produce, ring.producer()) as one,
        running(produce, ring.producer()) as two,
    ):
        inp, total = ring.consumer(), 0
        for turn in range(4000):
            dawdle(3 * turn)
            began = time.monotonic()
            total += inp.get()
            assert time.monotonic() - began < PATIENCE
        assert succeeds(one) and succeeds(two)
    assert total == 2 * sum(range(2000))


def test_no_wake_is_lost_in_a_channel(deep_sleep):
    def ask(client):
        for turn in range(1000):
            dawdle(turn)
            assert client(turn) == turn

    def serve(batcher):
        for turn, batch in enumerate(batcher):
            dawdle(3 * turn)
            batch.reply(batch.inputs)

    with Channel(0, 0) as channel, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(channel.client()) for _ in range(31)]  # so two futexes serve
        stack.enter_context(running(serve, channel.batcher()))
        actors = [stack.enter_context(running(ask, client)) for client in idle[:3]]
        assert all(map(succeeds, actors))
