"""Requests and replies, with both ends in one thread so that every step is in a known order."""

import collections
import pickle
import re

import numpy as np
import pytest
from bare_server import server_channel

from shm_ring import Channel, Closed, NoSeat, PeerDied, RemoteError, SpecError, Timeout


@pytest.fixture
def channel():
    with Channel(request=0, reply=0, clients=2) as channel:
        yield channel


@pytest.fixture
def batcher(channel):
    with channel.batcher(max_wait=0) as batcher:
        yield batcher


def double(batcher):
    batch = next(batcher)
    batch.reply(2 * batch.inputs)
    return batch.inputs.tolist()


def test_nested_requests_arrive_batch_first_and_replies_go_to_their_askers():
    reply_type = collections.namedtuple("Reply", "action value")
    request = {"obs": np.zeros((2, 3), np.float32), "id": np.uint8(0), "none": np.zeros(0)}
    with Channel(request, reply_type(0, np.zeros(2, np.float16))) as channel:
        asked = [{"none": [], "id": i, "obs": np.full((2, 3), i / 2)} for i in range(3)]
        pendings = [channel.client().submit(request) for request in asked]
        batch = next(channel.batcher())
        assert len(batch) == 3
        assert [(key, f.dtype, f.shape) for key, f in batch.inputs.items()] == [
            ("obs", np.float32, (3, 2, 3)),
            ("id", np.uint8, (3,)),
            ("none", np.float64, (3, 0)),
        ]
        batch.reply([batch.inputs["id"], batch.inputs["obs"][:, :, 0]])
        for i, pending in enumerate(pendings):
            reply = pending.result()
            assert (type(reply), type(reply.action)) == (reply_type, np.int64)
            assert (reply.action, reply.value.tolist()) == (i, [i / 2] * 2)


def test_a_pending_is_done_when_answered_and_keeps_its_result(channel, batcher):
    client = channel.client()
    first = client.submit(1)
    assert not first.done()
    with pytest.raises(Timeout):
        first.result(timeout=0.01)
    double(batcher)
    assert first.done()
    second = client.submit(5)
    double(batcher)
    assert [second.result(), first.result(), second.result()] == [10, 2, 10]
    with pytest.raises(TypeError, match="Pending"):
        pickle.dumps(first)


def test_a_request_that_timed_out_never_answers_a_later_one(channel, batcher):
    client = channel.client()
    with pytest.raises(Timeout):
        client(1, timeout=0)
    with pytest.raises(Timeout):
        client(2, timeout=0.01)
    pending = client.submit(3)
    assert not pending.done()
    assert double(batcher) == [3]
    assert pending.result() == 6


def test_a_pending_that_timed_out_keeps_its_own_reply(channel, batcher):
    client = channel.client()
    old = client.submit(1)
    with pytest.raises(Timeout):
        old.result(timeout=0)
    double(batcher)
    new = client.submit(2)
    double(batcher)
    assert [new.result(), old.result()] == [4, 2]


def test_dropping_a_pending_gives_it_up(channel, batcher):
    client = channel.client()
    client.submit(1)
    next(batcher).fail(ValueError("nobody hears this"))
    pending = client.submit(2)
    double(batcher)
    assert pending.result() == 4


def test_a_seat_s_next_holder_gets_no_reply_of_the_last():
    with Channel(0, 0, clients=1) as channel, channel.batcher(max_wait=0) as batcher:
        first = channel.client()
        pending = first.submit(1)
        first.close(timeout=0)
        with pytest.raises(Closed):
            pending.result()
        second, batch = channel.client(), next(batcher)
        with pytest.raises(Timeout):
            second(2, timeout=0)
        batch.reply([100])
        pending = second.submit(2)
        double(batcher)
        assert pending.result() == 4


def test_a_bad_request_is_refused_in_the_writer(channel, batcher):
    client = channel.client()
    with pytest.raises(SpecError, match=re.escape("expected int64 (), got int64 (1,)")):
        client([1])
    pending = client.submit(1)
    assert double(batcher) == [1]
    assert pending.result() == 2


def test_a_bad_reply_leaves_the_batch_open_and_a_good_one_ends_it(channel, batcher):
    pending, batch = channel.client().submit(1), next(batcher)
    for bad in (1, [1, 2], [], [0.5], [[1]], None):
        with pytest.raises(SpecError):
            batch.reply(bad)
    with pytest.raises(TypeError, match="must be an exception"):
        batch.fail("text")
    batch.reply([7])
    for again in (lambda: batch.reply([8]), lambda: batch.fail(ValueError())):
        with pytest.raises(RuntimeError, match="has been answered"):
            again()
    assert pending.result() == 7


@pytest.mark.parametrize(
    "text", ["plain", "é" * 50_000, "\0\udc80%s%n"], ids=["plain", "long", "odd"]
)
def test_fail_carries_the_traceback(channel, batcher, text):
    def the_model():
        raise KeyError(f"start {text} end") from OSError("the cause")

    pendings = [channel.client().submit(i) for i in range(2)]
    try:
        the_model()
    except KeyError as error:
        next(batcher).fail(error)
    for pending in 2 * pendings:
        assert pending.done()
        with pytest.raises(
            RemoteError, match=r"(?s)^KeyError: .start .*the cause.*the_model.* end"
        ):
            pending.result()


def test_a_batch_that_is_passed_over_fails_and_cannot_answer_the_next(channel, batcher):
    first, old = channel.client().submit(1), next(batcher)
    second, new = channel.client().submit(2), next(batcher)
    with pytest.raises(RemoteError, match="without a reply"):
        first.result()
    for late in (lambda: old.reply([100]), lambda: old.fail(ValueError())):
        with pytest.raises(RuntimeError, match="has been answered"):
            late()
    new.reply([4])
    assert second.result() == 4


@pytest.mark.parametrize("end", [Channel.finish, Channel.close])
def test_the_end_of_a_channel_reaches_everyone(channel, batcher, end):
    answered = channel.client().submit(1)
    double(batcher)
    client = channel.client()
    unanswered = client.submit(2)
    end(channel)
    assert list(batcher) == []
    assert answered.result() == 2
    assert unanswered.done()
    for call in (unanswered.result, lambda: client(3), lambda: client.submit(3)):
        with pytest.raises(Closed):
            call()


def test_only_the_creator_s_close_ends_a_channel(channel, batcher):
    with Channel.attach(channel.name) as attached:
        client = attached.client()
    pending = client.submit(1)
    double(batcher)
    assert pending.result() == 2


@pytest.mark.parametrize(("error", "seen"), [(GeneratorExit, Closed), (ValueError, PeerDied)])
def test_a_batcher_that_leaves_is_noticed_and_a_successor_answers(channel, error, seen):
    pending = channel.client().submit(1)
    with pytest.raises(error), channel.batcher() as batcher:
        batch = next(batcher)
        raise error
    with pytest.raises(seen, match="batcher"):
        pending.result()
    for call in (lambda: batch.reply([1]), lambda: next(batcher)):
        with pytest.raises(Closed):
            call()
    double(channel.batcher())
    assert pending.result() == 2


def test_no_seat_names_the_argument_to_raise(channel, batcher):
    stateful = server_channel(state=0, clients=2)
    with stateful, stateful.client(), stateful.client(), pytest.raises(NoSeat, match="clients=2"):
        stateful.client()(1)
    with pytest.raises(NoSeat, match="its one batcher"):
        next(channel.batcher())


def test_state_and_params_need_a_server(channel):
    client = channel.client()
    client.reset()
    assert client.version is None
    with pytest.raises(RuntimeError, match="state="):
        client.get_state()
    with pytest.raises(RuntimeError, match="params="):
        client.set_params(0)


def test_a_bad_argument_is_named(channel):
    for options, error, text in [
        ({"clients": 0}, ValueError, "clients"),
        ({"clients": 4097}, ValueError, "clients"),
        ({"clients": None}, TypeError, "clients"),
        ({"rows": 0}, ValueError, "rows"),
        ({"rows": 65537}, ValueError, "rows"),
        ({"rows": 65536, "request": np.zeros(1 << 18)}, ValueError, "rows=65536"),
        ({"name": "a/b"}, ValueError, "name"),
        ({"request": bytes}, SpecError, "^request"),
        ({"reply": {}}, SpecError, "^reply"),
    ]:
        with pytest.raises(error, match=text):
            Channel(**{"request": 0, "reply": 0, **options})
    for name, values, error in [
        ("max_batch", [0, 2**40], ValueError),
        ("max_batch", [1.0], TypeError),
        ("max_wait", [-1, np.nan, np.inf, 10**400], ValueError),
        ("max_wait", ["1", True], TypeError),
    ]:
        for value in values:
            with pytest.raises(error, match=name):
                channel.batcher(**{name: value})
    client = channel.client()
    for call, text in [
        (client, "'request'"),
        (lambda: client(1, 0.1), "keyword-only"),
        (lambda: client(1, request=1), "'request'"),
        (lambda: client(1, wait=1), "'wait'"),
        (lambda: client(1, timeout="1"), "timeout"),
    ]:
        with pytest.raises(TypeError, match=text):
            call()
