"""A request carries its deadline, and one that would be late makes way for those that would not."""

import asyncio
import time

import numpy as np
import pytest
from bare_server import Loop, server_channel

from shm_ring import Misuse, Timeout

from support import PATIENCE


def teach(loop, client, rows, seconds):
    """Let the batcher see that a batch of so many rows takes so long."""
    pendings = [client.submit(0) for _ in range(rows)]
    loop.answer(lambda values: time.sleep(seconds) or values)
    for pending in pendings:
        pending.result()


async def ask(client, *timeouts):
    """Send the numbers from 0 on, each with its timeout."""
    tasks = [asyncio.ensure_future(client.acall(i, timeout=t)) for i, t in enumerate(timeouts)]
    for _ in range(3):
        await asyncio.sleep(0)
    return tasks


def test_a_request_that_would_be_late_makes_way_and_its_caller_hears_of_it():
    async def main():
        hopeless, *others = await ask(client, 0.15, PATIENCE, None)
        assert loop.answer(np.negative) == (0, [1, 2])
        with pytest.raises(Timeout, match="too busy"):
            await hopeless
        assert await asyncio.gather(*others) == [-1, -2]

    with server_channel() as channel:
        loop, client = Loop(channel), channel.client()
        for _ in range(3):
            teach(loop, client, 1, 0.2)
        asyncio.run(main())
        assert (channel.stats()["requests"], channel.stats()["errors"]) == (5, 0)


def test_a_prediction_alone_never_keeps_an_idle_batcher_from_trying():
    async def main():
        tasks = await ask(client, 0.29, 0.29)
        assert loop.answer(np.negative) == (0, [0, 1])
        assert await asyncio.gather(*tasks) == [0, -1]

    with server_channel() as channel:
        loop, client = Loop(channel), channel.client()
        for _ in range(3):
            teach(loop, client, 1, 0.3)
        asyncio.run(main())


def test_a_batch_is_kept_small_enough_for_its_most_urgent_request():
    async def main():
        tasks = await ask(client, 1, *[None] * 99)
        first = loop.answer(np.negative)[1]
        assert first == list(range(len(first))) and len(first) < 40
        loop.answer(np.negative)
        assert await asyncio.gather(*tasks) == [-i for i in range(100)]

    with server_channel() as channel:
        loop, client = Loop(channel, max_batch=128), channel.client()
        for rows in 1, 1, 8:
            teach(loop, client, rows, 0.03 * rows)
        asyncio.run(main())


def test_an_expired_request_never_runs_and_ends_as_any_timeout_does():
    async def main():
        (task,) = await ask(client, 0.02)
        time.sleep(0.03)  # the event loop is held up, and cannot withdraw it
        assert loop.gather() is None
        with pytest.raises(Timeout):
            await task

    with server_channel(state=0) as channel:
        loop, client = Loop(channel), channel.client()
        asyncio.run(main())
        with pytest.raises(Misuse, match=r"reset\(\)"):
            client(1)


def test_fresh_requests_get_the_slots_first_and_stale_ones_still_get_theirs():
    async def main():
        tasks = await ask(client, None, 2, 2)
        await asyncio.sleep(0.55)
        tasks.append(asyncio.ensure_future(client.acall(3, timeout=PATIENCE)))
        order = []
        while len(order) < 4:
            await asyncio.sleep(0.002)
            if gathered := loop.gather():
                order += gathered[1].tolist()
                loop.batcher._scatter(0, -gathered[1])
        assert order == [0, 3, 1, 2]
        assert await asyncio.gather(*tasks) == [0, -1, -2, -3]

    with server_channel(slots=1) as channel:
        loop, client = Loop(channel), channel.client()
        asyncio.run(main())
