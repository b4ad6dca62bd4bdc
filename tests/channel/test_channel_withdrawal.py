"""A call that timed out or was cancelled never reaches the batcher's caller."""

import asyncio

import numpy as np
import pytest
from bare_server import Counting, Loop, server_channel

from shm_ring import Channel, Misuse, Timeout

from support import PATIENCE


def time_out(client, request):
    with pytest.raises(Timeout):
        client(request, timeout=0)


def test_only_calls_that_timed_out_are_left_out():
    with server_channel() as channel:
        loop, client = Loop(channel), channel.client()
        time_out(client, 1)
        client.submit(2)
        retried = client.submit(3)
        with pytest.raises(Timeout):
            retried.result(timeout=0)
        time_out(client, 4)
        assert loop.answer(np.negative) == (0, [2, 3])
        assert retried.result() == -3
        stats = channel.stats()
        assert (stats["requests"], stats["errors"]) == (2, 0)


def test_a_request_that_the_batcher_has_noticed_can_still_be_withdrawn():
    async def main():
        tasks = [asyncio.ensure_future(client.acall(i)) for i in range(6)]
        await asyncio.sleep(0.01)
        assert loop.gather()[1].tolist() == [0, 1]
        for i in (1, 2, 4):
            tasks[i].cancel()
        await asyncio.sleep(0)
        loop.batcher._scatter(0, [10, 11])
        assert loop.answer(np.negative) == (0, [3, 5])
        assert [await tasks[i] for i in (0, 3, 5)] == [10, -3, -5]

    with server_channel() as channel:
        loop, client = Loop(channel, max_batch=2), channel.client()
        asyncio.run(main())


def test_a_batch_that_runs_again_leaves_out_what_was_withdrawn_meanwhile():
    async def main():
        tasks = [asyncio.ensure_future(client.acall(i)) for i in range(4)]
        await asyncio.sleep(0.01)
        assert loop.gather()[1].tolist() == [0, 1, 2, 3]
        assert loop.batcher._split(0)
        tasks[1].cancel()
        tasks[3].cancel()
        await asyncio.sleep(0)
        assert [loop.answer(np.negative)[1] for _ in range(2)] == [[0], [2]]

    with server_channel() as channel:
        loop, client = Loop(channel), channel.client()
        asyncio.run(main())


def test_slots_come_back_and_a_withdrawal_never_hits_their_next_requests():
    with server_channel() as channel:
        loop = Loop(channel)
        for turn in range(3):
            with channel.client() as client:
                for _ in range(600):
                    time_out(client, -1)
                assert loop.gather() is None
            with channel.client() as client:
                pending = client.submit(turn)
                assert loop.answer(np.negative) == (0, [turn])
                assert pending.result() == -turn


def test_a_successor_runs_no_withdrawn_request():
    with server_channel(restartable=True) as channel:
        loop, client = Loop(channel), channel.client()
        time_out(client, 1)
        pending = client.submit(2)
        loop.die()
        loop = Loop(channel)
        loop.batcher._inherit()
        assert loop.answer(np.negative) == (0, [2])
        assert pending.result() == -2


def test_a_withdrawn_request_takes_no_reset_or_params_with_it():
    with server_channel(state=0, params=1, rows=2, clients=1) as channel:
        loop = Counting(channel)
        with channel.client() as last_holder:
            with pytest.raises(Timeout):
                last_holder.set_params([5, 5], timeout=0)
            loop.step()
            pending = last_holder.submit([1, 1])
            loop.step()
            assert pending.result().tolist() == [5, 5]
        client = channel.client()
        time_out(client, [100, 100])
        with pytest.raises(Misuse, match=r"reset\(\)"):
            client([1, 1])
        client.reset()
        with loop.running():
            assert client([1, 2], timeout=PATIENCE).tolist() == [1, 2]
        assert channel.stats()["requests"] == 2


def test_a_channel_s_own_batcher_never_gets_an_empty_batch():
    with Channel(0, 0) as channel, channel.batcher() as batcher:
        client = channel.client()
        time_out(client, 1)
        client.submit(2)
        assert next(batcher).inputs.tolist() == [2]
