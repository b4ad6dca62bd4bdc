"""Many calls at once on one seat, and signals among them."""

import _thread
import operator
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bare_server import Counting, Loop, answering, server_channel

from shm_ring import Channel, Closed, Misuse, RemoteError, Timeout

from support import PATIENCE, python, run, signal_at_each_point, wait_until, with_dev_shm

LARGE = np.zeros(11 << 20, np.uint8)  # a lane has room for two of these


def double(inputs):
    return 2 * inputs


def test_submits_beyond_the_slots_are_sent_in_order_with_no_further_call():
    with Channel(0, 0, clients=1) as channel, channel.batcher(max_wait=0) as batcher:
        client, seen = channel.client(), []
        pendings = [client.submit(i) for i in range(1500)]
        del pendings[700:800]
        while len(seen) < 1500:
            batch = next(batcher)
            seen += batch.inputs.tolist()
            batch.fail(ValueError()) if 0 in batch.inputs else batch.reply(-batch.inputs)
        assert seen == list(range(1500))
        asked = list(zip([*range(700), *range(800, 1500)], pendings, strict=True))
        random.Random(0).shuffle(asked)
        for request, pending in asked:
            if request < 256:
                with pytest.raises(RemoteError, match="ValueError"):
                    pending.result(timeout=0)
            else:
                assert pending.result(timeout=0) == -request


def test_waiting_requests_are_still_sent_after_a_batcher_has_come_and_gone():
    with Channel(0, 0) as channel:
        with channel.batcher():
            client, rows = channel.client(), 0
        pendings = [client.submit(i) for i in range(600)]
        time.sleep(0.02)
        for batch in channel.batcher():
            batch.reply(batch.inputs)
            if (rows := rows + len(batch)) == 600:
                break
        assert [pending.result() for pending in pendings] == list(range(600))


def test_a_call_is_not_held_up_for_ever_by_requests_that_others_keep_dropping():
    with Channel(0, 0) as channel, ThreadPoolExecutor(1) as pool, channel:
        client, batcher = channel.client(), channel.batcher(max_wait=0)
        client.submit(0)
        call, deadline = pool.submit(client, 3), time.monotonic() + PATIENCE
        while not call.done():
            assert time.monotonic() < deadline
            batch = next(batcher)
            client.submit(0)
            batch.reply(batch.inputs)
        assert call.result() == 3


def test_submit_copies_a_request_that_has_to_wait():
    with Channel(LARGE, 0) as channel, channel.batcher(max_batch=1) as batcher:
        client, frame, pendings = channel.client(), LARGE.copy(), []
        for mark in range(5):
            frame[-1] = mark
            pendings.append(client.submit(frame))
        for _ in pendings:
            batch = next(batcher)
            batch.reply(batch.inputs[:, -1])
        assert [pending.result() for pending in pendings] == list(range(5))


def test_a_call_that_times_out_before_it_has_a_slot_is_never_sent():
    with Channel(0, 0) as channel, channel.batcher(max_wait=0) as batcher:
        client, seen = channel.client(), []
        pendings = [client.submit(1) for _ in range(256)]
        with pytest.raises(Timeout):
            client(2, timeout=0.01)
        pendings.append(client.submit(3))
        while 3 not in seen:
            batch = next(batcher)
            seen += batch.inputs.tolist()
            batch.reply(batch.inputs)
        assert seen == [1] * 256 + [3]


@pytest.mark.parametrize(
    ("example", "threads", "turns"), [(0, 300, 10), (LARGE, 5, 4)], ids=["small", "large"]
)
def test_threads_share_one_seat_from_its_first_use(example, threads, turns):
    def act(identity):
        start.wait(PATIENCE)
        for turn in range(turns):
            mark = (identity * turns + turn) % 251
            request = np.full_like(example, mark)
            reply = client(request) if turn % 2 else client.submit(request).result()
            assert reply == mark

    start = threading.Barrier(threads)
    with (
        answering(lambda x: x.reshape(len(x), -1)[:, -1], example, clients=1) as channel,
        ThreadPoolExecutor(threads) as pool,
    ):
        client = channel.client()
        assert len(list(pool.map(act, range(threads)))) == threads
        assert channel.stats()["requests"] == threads * turns


def test_threads_wait_for_one_pending_and_close_ends_their_waits():
    with Channel(0, 0) as channel, channel.batcher() as batcher, ThreadPoolExecutor(4) as pool:
        client = channel.client()
        pending = client.submit(1)
        waits = [pool.submit(pending.result) for _ in range(4)]
        next(batcher).reply([5])
        assert [wait.result(PATIENCE) for wait in waits] == [5] * 4
        waits = [pool.submit(client, i) for i in range(4)]
        wait_until(lambda: channel._attached().core.lane(0).written == 4)
        client.close(timeout=0)
        assert all(isinstance(wait.exception(PATIENCE), Closed) for wait in waits)
        assert channel.stats()["clients_attached"] == 0


def test_the_version_is_that_of_the_last_reply_that_this_thread_collected():
    with server_channel() as channel, ThreadPoolExecutor(1) as pool:
        loop, client, pendings = Loop(channel), channel.client(), []
        for version in range(3):
            loop.batcher._adopt(0, version)
            pendings.append(client.submit(0))
            loop.answer(double)
        assert all(pending.done() for pending in pendings)
        pendings[0].result()
        assert pendings[2].done()
        assert pool.submit(lambda: client.version).result() is None
        assert pool.submit(lambda: (pendings[1].result(), client.version)).result() == (0, 1)
        assert client.version == 0
        client.close()
        pendings.clear()
        with channel.client() as fresh:
            assert fresh.version is None


def test_with_state_a_client_has_one_call_at_a_time():
    with server_channel(state=0) as channel:
        loop, client = Counting(channel), channel.client()
        old = client.submit(1)
        for call in (client, client.submit):
            with pytest.raises(Misuse, match="in flight"):
                call(2)
        with pytest.raises(Timeout):
            old.result(timeout=0)
        loop.step()
        client.reset()
        new = client.submit(5)
        loop.step()
        assert old.done()
        with pytest.raises(Misuse, match="given up on"):
            old.result()
        assert new.result() == 5


def test_slots_take_memory_only_while_their_client_lives():
    with answering(double) as channel:
        path = f"/dev/shm/shm_ring.{channel.name}"
        before = os.stat(path).st_blocks
        with channel.client() as client:
            assert [client(i) for i in range(300)] == list(range(0, 600, 2))
            assert os.stat(path).st_blocks == before
            pendings = [client.submit(i) for i in range(300)]
            assert [pending.result() for pending in pendings] == list(range(0, 600, 2))
            assert os.stat(path).st_blocks > before
        wait_until(lambda: os.stat(path).st_blocks == before)


def test_a_small_dev_shm_means_fewer_slots_and_no_error():
    code = """
        import numpy as np, shm_ring
        frame = np.zeros(1 << 20, np.uint8)
        with shm_ring.Channel(frame, 0) as channel:
            client, batcher, rows = channel.client(), channel.batcher(), 0
            pendings = [client.submit(frame + i) for i in range(20)]
            with channel.client():
                while rows < 20:
                    batch = next(batcher)
                    batch.reply(batch.inputs[:, 0])
                    rows += len(batch)
            assert [pending.result() for pending in pendings] == list(range(20))
    """
    run([*with_dev_shm("4m"), *python(code)])


def test_a_quiet_seat_is_heard_again():
    with server_channel(state=0, clients=70) as channel, Counting(channel).running():
        clients = [channel.client() for _ in range(70)]
        for turn in range(1, 4):
            assert [client(1, timeout=PATIENCE) for client in clients] == [turn] * 70
            time.sleep(0.08)


@pytest.mark.parametrize("backlog", [0, 300])
def test_a_signal_at_any_point_leaves_the_client_usable(backlog):
    with answering(double) as channel, channel.client() as client:
        for call in (lambda: client.submit(1), lambda: client([1][0]), lambda: client(np.uint8(1))):
            kept = [client.submit(i) for i in range(backlog)]
            for _ in signal_at_each_point(call):
                assert client(10, timeout=PATIENCE) == 20
            assert [pending.result() for pending in kept] == list(range(0, 2 * backlog, 2))
        pending = client.submit(4)
        for _ in signal_at_each_point(lambda: pending.result()):
            assert pending.result() == 8


def test_a_signal_at_any_point_of_a_stateful_call_never_hides_a_step():
    with server_channel(state=0) as channel, Counting(channel).running():
        client = channel.client()
        for _ in signal_at_each_point(lambda: client.submit(np.uint8(1))):
            try:
                assert client(0, timeout=PATIENCE) == 0
            except Misuse as error:
                assert "reset()" in str(error)
            client.reset()


def test_ctrl_c_just_before_a_stateful_reply_leaves_the_state_unknown():
    def interrupt_and_answer():
        while not loop.gather(timeout=None):
            pass
        signal.raise_signal(signal.SIGINT)
        loop.batcher._scatter(0, [1])

    with server_channel(state=0) as channel, ThreadPoolExecutor(1) as pool:
        loop, client = Loop(channel), channel.client()
        for _ in range(10):
            answer = pool.submit(interrupt_and_answer)
            with pytest.raises(KeyboardInterrupt):
                client(1)
                time.sleep(PATIENCE)
            answer.result()
            with pytest.raises(Misuse, match=r"reset\(\)"):
                client(1)
            client.reset()


@pytest.mark.parametrize("submits", [False, True])
def test_a_signal_while_a_stateful_reply_is_copied_never_hides_a_step(submits):
    """The timer goes off a moment after the answer, and the copy takes far longer."""

    def interrupt(*_):
        raise InterruptedError

    def answer():
        while not loop.gather(timeout=None):
            pass
        loop.batcher._scatter(0, frames)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)

    frames, previous = np.ones((1, 64 << 20), np.uint8), signal.signal(signal.SIGVTALRM, interrupt)
    with server_channel(0, frames[0], state=0) as channel, ThreadPoolExecutor(1) as pool:
        loop, client, lost = Loop(channel, max_batch=1), channel.client(), 0
        try:
            while lost < 3:
                answered, replies = pool.submit(answer), []
                with pytest.raises(InterruptedError):
                    replies += [client.submit(1).result() if submits else client(1)]
                    while True:
                        pass
                answered.result()
                if not replies:
                    lost += 1
                    with pytest.raises(Misuse, match=r"reset\(\)"):
                        client(1, timeout=0)
                client.reset()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, previous)


def test_ctrl_c_as_a_pending_is_dropped_is_delivered():
    with Channel(0, 0) as channel:
        held = [channel.client().submit(1)]
        with pytest.raises(KeyboardInterrupt):
            list(map(operator.call, [_thread.interrupt_main, held.clear]))
            time.sleep(PATIENCE)


def test_a_signal_handler_may_call_the_client_that_it_interrupts():
    def nested(*_):
        replies.append(client.submit(2))
        while not replies[0].done():
            batch = next(batcher)
            batch.reply(2 * batch.inputs)

    replies, previous = [], signal.signal(signal.SIGUSR1, nested)
    with Channel(0, 0) as channel, channel.batcher() as batcher, channel.client() as client:

        def signal_when_asked():
            wait_until(lambda: channel._attached().core.lane(0).written)
            signal.raise_signal(signal.SIGUSR1)

        threading.Thread(target=signal_when_asked).start()
        try:
            assert (client(1, timeout=PATIENCE), replies[0].result()) == (2, 4)
        finally:
            signal.signal(signal.SIGUSR1, previous)
