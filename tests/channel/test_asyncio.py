"""The coroutines of clients, producers and consumers."""

import asyncio
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bare_server import Counting, Loop, answering, server_channel

from shm_ring import (
    Channel,
    Closed,
    Empty,
    Full,
    Misuse,
    NoSeat,
    PeerDied,
    Ring,
    SpecError,
    Timeout,
    _core,
)
from shm_ring._transport.client import ClientSeat
from shm_ring._transport.watcher import calls_of

from support import PATIENCE, alone, python, run, running, wait_until


@pytest.fixture
def no_ticks():
    """A lost wake is a hang."""
    previous = _core.set_sleep_bound(1000)
    yield
    _core.set_sleep_bound(previous)


def threads():
    return len(os.listdir("/proc/self/task"))


async def started(coroutine):
    task = asyncio.ensure_future(coroutine)
    await asyncio.sleep(0.01)
    return task


@pytest.mark.parametrize("clients", [1, 200])
@alone
def test_tasks_get_their_own_replies_with_no_thread_each(no_ticks, clients):
    async def act(client, identity):
        for turn in range(5):
            assert await client.acall(identity * 10 + turn) == -(identity * 10 + turn)
        return threads()

    async def main():
        seats = [channel.client() for _ in range(clients)]
        return await asyncio.gather(*(act(seats[i % clients], i) for i in range(600)))

    with answering(np.negative, clients=clients) as channel:
        before = threads()
        assert max(asyncio.run(main())) <= before + 2
        wait_until(lambda: threads() == before)  # the kernel lists a joined thread a little longer


def test_a_turn_s_calls_arrive_together_and_loops_and_threads_share_a_client(no_ticks):
    async def burst(first):
        return await asyncio.gather(*map(client.acall, range(first, first + 100)))

    with answering(np.negative) as channel, ThreadPoolExecutor(3) as pool:
        client = channel.client()
        assert asyncio.run(burst(0)) == list(range(0, -100, -1))
        assert channel.stats()["batches"] <= 2
        jobs = [pool.submit(asyncio.run, burst(first)) for first in range(0, 3000, 100)]
        assert [client(i) for i in range(100)] == list(range(0, -100, -1))
        assert [reply for job in jobs for reply in job.result()] == list(range(0, -3000, -1))


def test_timeouts_cancellations_and_errors_touch_no_other_call(no_ticks):
    async def main():
        loop, client = Loop(channel), channel.client()
        pending = client.submit(1)
        method, twice = await started(client.methods.square.acall(3)), await started(pending)
        for doomed in (await started(client.acall(2)), await started(pending)):
            doomed.cancel()
        with pytest.raises(Timeout):
            await client.acall(4, timeout=0.01)
        with pytest.raises(SpecError):
            await client.acall([5])
        with pytest.raises(ValueError, match="timeout"):
            await client.acall(5, timeout=-1)
        loop.batcher._adopt(0, 7)
        assert loop.answer(np.negative) == (0, [1])
        loop.answer(np.square)
        assert [await method, await twice, client.version] == [9, -1, None]
        assert [await pending, client.version] == [-1, 7]

    with server_channel(methods={"square": (0, 0)}) as channel:
        asyncio.run(main())


def test_with_state_a_cancelled_call_is_given_up_on_and_the_next_does_not_block():
    async def main():
        loop, client = Counting(channel), channel.client()
        first = await started(client.acall(1))
        with pytest.raises(Misuse, match="in flight"):
            await client.acall(1)
        first.cancel()
        await asyncio.sleep(0)
        with pytest.raises(Misuse, match=r"reset\(\)"):
            await client.acall(1)
        client.reset()
        second = await started(client.acall(5))
        with loop.running():
            assert [await second, await client.acall(2)] == [5, 7]

    with server_channel(state=0) as channel:
        asyncio.run(main())


@pytest.mark.parametrize(
    ("end", "error"), [("finish", Closed), ("close", Closed), ("kill", PeerDied)]
)
def test_the_end_reaches_every_task(end, error):
    def take_and_hang(batcher):
        next(batcher)
        time.sleep(PATIENCE)

    async def main():
        tasks = [asyncio.ensure_future(client.acall(i)) for i in range(300)]
        while not channel.stats()["requests"]:
            await asyncio.sleep(0.005)
        close = functools.partial(client.close, timeout=0)
        {"finish": channel.finish, "close": close, "kill": batcher.kill}[end]()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with Channel(0, 0) as channel, running(take_and_hang, channel.batcher()) as batcher:
        client = channel.client()
        assert {type(outcome) for outcome in asyncio.run(main())} == {error}


@pytest.mark.parametrize("example", [0, object])
def test_tasks_share_the_ends_of_a_ring_and_take_turns(no_ticks, example):
    async def collect(inp):
        return [record async for record in inp]

    async def main():
        with ring.producer() as out, ring.consumer() as inp:
            puts = [asyncio.ensure_future(out.aput(i)) for i in range(200)]
            readers = [asyncio.ensure_future(collect(inp)) for _ in range(3)]
            await asyncio.gather(*puts)
            ring.finish()
            return await asyncio.gather(*readers)

    with Ring(example, capacity=2 if example == 0 else 100) as ring:
        parts = asyncio.run(main())
    assert all(part == sorted(part) for part in parts)
    assert sorted(record for part in parts for record in part) == list(range(200))


def test_a_cancelled_aget_loses_nothing_from_another_process(no_ticks):
    def send(out):
        with out:
            for record in range(300):
                out.put(record)
                time.sleep(record % 3 * 1e-4)

    async def main():
        got = []
        while True:
            task = asyncio.ensure_future(inp.aget())
            await asyncio.sleep(len(got) % 4 * 1e-4)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                if task.exception():
                    return got
                got.append(task.result())

    with Ring(0, capacity=4) as ring, running(send, ring.producer()):
        inp = ring.consumer(expect=1)
        assert asyncio.run(main()) == list(range(300))


def test_the_ring_s_coroutines_take_their_twins_arguments_and_see_a_death():
    def put_and_hang(out):
        out.put([5, 5])
        time.sleep(PATIENCE)

    async def main():
        with ring.producer() as out:
            for timeout in (0, 0.01):
                with pytest.raises(Empty):
                    await inp.aget(timeout=timeout)
            out.put_many([[1, 1], [2, 2]])
            for timeout in (0, 0.01):
                with pytest.raises(Full):
                    await out.aput([3, 3], timeout=timeout)
        into = np.zeros(2)
        assert await inp.aget(out=into, latest=True) is into and into[0] == 2
        with running(put_and_hang, ring.producer()) as child:
            assert (await inp.aget())[0] == 5
            waiting = await started(inp.aget())
            child.kill()
            with pytest.raises(PeerDied):
                await waiting

    with Ring(np.zeros(2), capacity=2) as ring, ring.consumer() as inp:
        asyncio.run(main())


def test_a_stream_that_is_always_ready_lets_other_tasks_run():
    async def main():
        other = None
        async for _ in inp:
            other = other or asyncio.ensure_future(asyncio.sleep(0))
            if other.done():
                return True

    with Ring(0) as ring, ring.consumer() as inp:
        ring.producer().put_many(range(100))
        ring.finish()
        assert asyncio.run(main())


def test_acall_waits_for_a_seat_without_blocking_the_loop():
    async def main():
        with channel.client(), pytest.raises(NoSeat):
            await channel.client().acall(1, timeout=0.02)
        with channel.client():
            task = await started(channel.client().acall(1))
        assert await task == 1

    with server_channel(state=0, clients=1) as channel, Counting(channel).running():
        asyncio.run(main())


def test_a_turn_looks_only_at_the_calls_that_have_had_a_slot(monkeypatch):
    def count(seat, waiting):
        looks.append(len(waiting))
        return _core.ClientSeat._ready(seat, waiting)

    async def main():
        awaited = [client.submit(i) for i in range(5000, 10_000)]
        calls = [*map(client.acall, range(5000)), *reversed(awaited)]
        return await asyncio.gather(*calls)

    looks = []
    monkeypatch.setattr(ClientSeat, "_ready", count)
    with answering(np.negative) as channel, channel.client() as client:
        assert asyncio.run(main()) == [*range(0, -5000, -1), *range(-9999, -4999)]
    assert sum(looks) < 10 * 10_000


def test_a_call_without_a_timeout_outlasts_a_change_of_batchers():
    async def main():
        batcher = channel.batcher().__enter__()
        task = await started(client.acall(1))
        batcher.close()
        calls_of(client.submit(0)._seat).wake()
        with channel.batcher() as successor:
            await asyncio.sleep(0.01)
            next(successor).reply([2, 0])
            assert await task == 2

    with Channel(0, 0) as channel, channel.client() as client:
        asyncio.run(main())


@alone
def test_waiting_tasks_sleep():
    async def main():
        tasks = [
            await started(call) for call in (channel.client().acall(1), ring.consumer().aget())
        ]
        before, began = time.process_time(), time.monotonic()
        await asyncio.sleep(0.5)
        assert time.process_time() - before < 0.1 * (time.monotonic() - began)
        assert not any(task.done() for task in tasks)

    with Channel(0, 0) as channel, Ring(0) as ring:
        asyncio.run(main())


def test_blocking_use_imports_no_asyncio():
    code = """
        import sys, shm_ring
        with shm_ring.Channel(shm_ring.Args(0), 0) as channel:
            channel.client().submit(1)
        assert "asyncio" not in sys.modules
    """
    run(python(code))
