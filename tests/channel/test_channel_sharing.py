"""Clients that share a seat, and what a client takes with it to another process."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from bare_server import Counting, Loop, answering, server_channel

from shm_ring import Channel, Closed, Timeout

from support import PATIENCE, running, succeeds, wait_until


def test_any_number_of_clients_take_one_seat_however_they_were_made():
    with answering(np.negative, clients=1) as channel:
        clients = [channel.client() for _ in range(300)]
        clients += [pickle.loads(pickle.dumps(clients[0])), Channel.attach(channel.name).client()]
        assert [client(i) for i, client in enumerate(clients)] == list(range(0, -302, -1))
        assert (channel.stats()["clients_attached"], channel.client().version) == (1, None)
        clients.clear()
        assert channel.stats()["clients_attached"] == 0


def test_threads_that_make_and_close_clients_never_disturb_each_other():
    def act(identity):
        start.wait(PATIENCE)
        for turn in range(50):
            with channel.client() as client:
                assert client(100 * identity + turn, timeout=PATIENCE) == -100 * identity - turn

    start = threading.Barrier(16)
    with answering(np.negative, clients=1) as channel, ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(act, range(16)))) == 16
        assert channel.stats()["clients_attached"] == 0


def test_closing_one_client_ends_only_its_own_calls():
    async def main():
        tasks = [asyncio.ensure_future(clients[i % 2].acall(i)) for i in range(600)]
        waiting = [pool.submit(client, 1000 + i) for i, client in enumerate(clients)]
        await asyncio.sleep(0.05)
        clients[0].close(timeout=0)
        outcomes = await asyncio.gather(*tasks[::2], return_exceptions=True)
        assert {type(outcome) for outcome in [*outcomes, waiting[0].exception()]} == {Closed}
        while not (all(task.done() for task in tasks) and waiting[1].done()):
            if gathered := loop.gather():
                loop.batcher._scatter(0, -gathered[1])
            await asyncio.sleep(0)
        assert [task.result() for task in tasks[1::2]] == list(range(-1, -600, -2))
        assert waiting[1].result() == -1001

    with server_channel() as channel, ThreadPoolExecutor(2) as pool:
        loop, clients = Loop(channel, max_batch=64), [channel.client(), channel.client()]
        asyncio.run(main())


def test_a_client_does_not_wait_behind_another_s_backlog_and_each_keeps_its_order():
    async def main():
        task = asyncio.ensure_future(channel.client().acall(-1))
        await asyncio.sleep(0)
        other.submit(-2)
        other.submit(-3)
        while len(seen) < 3003:
            if gathered := loop.gather():
                seen.extend(gathered[1].tolist())
                loop.batcher._scatter(0, gathered[1])
                if 256 < len(seen) < 1000 and -1 in seen:
                    assert await asyncio.wait_for(asyncio.shield(task), PATIENCE) == -1
            await asyncio.sleep(0)

    with server_channel() as channel:
        loop, busy, other, seen = Loop(channel), channel.client(), channel.client(), []
        for i in range(3000):
            busy.submit(i)
        asyncio.run(main())
    assert seen.index(-1) < seen.index(-2) < 300 < seen.index(-3)
    assert [number for number in seen if number >= 0] == list(range(3000))


def test_a_seat_is_lost_only_if_its_last_client_ends_by_an_exception():
    with Channel(0, 0) as channel:
        for others, lost in ([channel.client()._seat()], 0), ([], 1):
            with pytest.raises(KeyError), channel.client():
                raise KeyError
            others.clear()
            assert channel.stats()["clients_lost"] == lost


def test_requests_of_a_dropped_client_outlast_the_close_of_the_last_one():
    with Channel(0, 0) as channel, channel.batcher() as batcher:
        with channel.client():
            for i in range(600):
                channel.client().submit(i)
        seen = []
        while len(seen) < 600:
            batch = next(batcher)
            seen += batch.inputs.tolist()
            batch.reply(batch.inputs)
        assert sorted(seen) == list(range(600))
        wait_until(lambda: channel.stats()["clients_attached"] == 0)


def test_a_forked_child_shares_a_seat_of_its_own():
    def child():
        assert [clients[0](1), channel.client()(2), clients[1](3)] == [-1, -2, -3]
        assert channel.stats()["clients_attached"] == 2
        clients[0].close()
        clients[1].close()

    with answering(np.negative, clients=2) as channel:
        clients = [channel.client(), channel.client()]
        pendings = [client.submit(7) for client in clients]
        with running(child) as process:
            assert succeeds(process)
        assert [pending.result() for pending in pendings] + [clients[0](8)] == [-7, -7, -8]


@pytest.mark.parametrize("keeps", [True, False])
def test_clients_go_to_the_batchers_in_turn(keeps):
    with server_channel(readers=3, clients=6) as channel:
        loops, kept = [Loop(channel, index=index) for index in range(3)], []
        for i in range(7):
            with channel.client() as client:
                pending = client.submit(i)
                assert loops[i % 3].answer(np.negative) == (0, [i])
            assert pending.result() == -i
            kept += [channel.client()._seat() for _ in range(3)] if keeps else []
        assert channel.stats()["clients_attached"] == (3 if keeps else 0)


def test_with_no_seat_free_on_its_batcher_a_client_shares_another():
    with server_channel(readers=2, clients=1) as channel:
        loop, clients = Loop(channel), [channel.client() for _ in range(3)]
        pendings = [client.submit(i) for i, client in enumerate(clients)]
        assert loop.answer(np.negative) == (0, [0, 1, 2])
        assert [pending.result() for pending in pendings] == [0, -1, -2]


def test_params_travel_by_pickle_copy_and_fork_and_state_does_not():
    def check(other):
        assert other([1, 1, 1]).tolist() == [5, 3, 1]
        other.set_params([9])
        assert copy.copy(other)([1, 1, 1]).tolist() == [9, 3, 1]

    with server_channel(state=0, params=1, rows=3) as channel, Counting(channel).running():
        client, params = channel.client(), np.array([2, 3])
        client.set_params(params)
        client.set_params([5])
        params[:] = 0
        assert client([1, 1, 1]).tolist() == [5, 3, 1]
        check(pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(client)))))
        with running(check, client) as child:
            assert succeeds(child)
        assert asyncio.run(copy.deepcopy(client).acall([2])).tolist() == [10]
        assert client([1, 1, 1]).tolist() == [10, 6, 2]
        assert channel.client()([1, 1, 1]).tolist() == [1, 1, 1]


def test_params_that_travelled_outlast_a_withdrawal_and_a_restart():
    with server_channel(params=1, restartable=True) as channel:
        client = channel.client()
        with Counting(channel).running():
            client.set_params(3)
        other = pickle.loads(pickle.dumps(client))
        with pytest.raises(Timeout):
            other(100, timeout=0)
        for _ in range(2):
            loop = Counting(channel)
            loop.batcher._inherit()
            with loop.running():
                assert other(2, timeout=PATIENCE) == 6
