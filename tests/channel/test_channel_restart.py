"""What a batcher's successor inherits, and what its clients notice."""

import threading
import time

import numpy as np
import pytest
from bare_server import Counting, Loop, server_channel

from shm_ring import Misuse, PeerDied, RemoteError, Timeout
from shm_ring._transport.stats import good_batches

from support import PATIENCE


def successor(channel, kind=Loop, explained=False):
    loop = kind(channel)
    assert loop.batcher._inherit() == explained
    return loop


def test_clients_only_wait_until_the_owner_aborts():
    with server_channel(restartable=True) as channel:
        core, pending = channel._attached().core, channel.client().submit(1)
        Loop(channel).die()
        with pytest.raises(Timeout):
            pending.result(timeout=0.4)
        Loop(channel).batcher.close()
        assert not pending.done()
        core.check_batchers()
        core.abort("it died five times")
        with pytest.raises(PeerDied, match="five times"):
            pending.result()


@pytest.mark.parametrize("speaks", [True, False])
def test_without_restart_the_owner_gets_a_moment_to_say_what_happened(speaks):
    with server_channel() as channel:
        core, client = channel._attached().core, channel.client()
        Loop(channel).die()
        with pytest.raises(PeerDied, match="exception"):
            channel.client()(1, timeout=0)
        began, owner = time.monotonic(), threading.Timer(0.02, core.abort, ["status 37"])
        if speaks:
            owner.start()
        for call in (lambda: client(1), core.check_batchers):
            with pytest.raises(PeerDied) as caught:
                call()
            assert "status 37" in str(caught.value) or time.monotonic() - began >= 0.3
        if speaks:
            owner.join()


def test_open_requests_run_one_by_one_and_one_that_kills_again_fails_alone():
    with server_channel(restartable=True) as channel:
        loop, client = Loop(channel), channel.client()
        pendings = [client.submit(i) for i in range(3)]
        assert loop.gather()[1].tolist() == [0, 1, 2]
        loop.die()

        loop = successor(channel)
        pendings += [client.submit(i) for i in range(3, 5)]
        assert loop.answer(np.negative) == (0, [0])
        assert loop.gather(0)[1].tolist() == [1]
        assert loop.gather(1, timeout=0.01) is None
        loop.die()

        successor(channel, explained=True).die()
        loop = successor(channel)
        pendings += [client.submit(i) for i in range(5, 7)]
        assert [loop.answer(np.negative)[1] for _ in range(4)] == [[2], [3], [4], [5, 6]]
        with pytest.raises(RemoteError, match="died on this request"):
            pendings.pop(1).result()
        assert [pending.result() for pending in pendings] == [0, -2, -3, -4, -5, -6]
        stats = channel.stats()
        assert [stats[key] for key in ("requests", "errors", "restarts")] == [7, 1, 3]
        assert good_batches(channel._attached(), 0) == 5


def test_params_come_back_and_state_is_lost_until_a_reset():
    with server_channel(state=0, params=1, rows=3, restartable=True) as channel:
        client, fresh, idle = channel.client(), channel.client(), channel.client()
        with Counting(channel).running():
            client.set_params([2, 3, 4])
            client.set_params([5])
            assert client([1, 1, 1]).tolist() == [5, 3, 4]
            assert idle([1]).tolist() == [1]
        open_one, first_one = client.submit([1]), fresh.submit([7])
        with successor(channel, Counting).running():
            assert first_one.result(timeout=PATIENCE).tolist() == [7]
            for call in (open_one.result, open_one.result, lambda: client([1]), idle.get_state):
                with pytest.raises(Misuse, match=r"lost.*reset\(\)"):
                    call()
            client.reset()
            assert client([1, 2, 3]).tolist() == [5, 6, 12]
            assert client([1, 0, 0]).tolist() == [10, 6, 12]
        client.reset([True, False, False])
        with successor(channel, Counting).running():
            assert client([1]).tolist() == [5]
            with pytest.raises(Misuse, match="lost"):
                client([1, 1])
            client.reset([False, True, True])
            assert client([1, 1]).tolist() == [10, 3]


def test_params_alone_need_no_reset_and_never_reach_the_seat_s_next_holder():
    with server_channel(params=1, restartable=True) as channel:
        client = channel.client()
        with Counting(channel).running():
            client.set_params(3)
        with successor(channel, Counting).running():
            assert client(2) == 6
        client.close()
        with successor(channel, Counting).running():
            assert channel.client()(2) == 2
