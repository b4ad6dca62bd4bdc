"""Args, Ragged and methods."""

import pickle
import re
import time

import numpy as np
import pytest
from bare_server import Loop, answering, server_channel
from hypothesis import given
from hypothesis import strategies as st

from shm_ring import Args, Channel, Ragged, Ring, SpecError

from support import running, succeeds

TOKENS = Ragged(np.int64(0), max=6, pad=-1)


def test_args_arrive_by_position_and_keyword():
    example = Args(np.zeros(2), {"a": 0}, legal=False, request=0, self=0)
    with Channel(pickle.loads(pickle.dumps(example)), 0) as channel:
        client = Channel.attach(channel.name).client()
        pending = client.submit([1, 2], {"a": 3}, self=6, request=5, legal=True, timeout=1)
        batch = next(channel.batcher())
        assert isinstance(batch.inputs, Args) and batch.lengths is None
        np.testing.assert_equal(batch.inputs.args, ([[1, 2]], {"a": [3]}))
        np.testing.assert_equal(batch.inputs.kwargs, {"legal": [True], "request": [5], "self": [6]})
        batch.reply([7])
        assert pending.result() == 7


def test_wrong_arguments_are_refused_in_the_sender():
    with answering(lambda x: x.args[0] + x.kwargs["b"], Args(0, b=0)) as channel:
        client = channel.client()
        for args, kwargs in [
            ((), {"b": 1}),
            ((1, 2), {}),
            ((1,), {"c": 1}),
            ((1,), {"b": 1, "c": 1}),
        ]:
            with pytest.raises(
                TypeError,
                match=re.escape(
                    f"['b'], as in the example's Args; got {len(args)} and {list(kwargs)}"
                ),
            ):
                client(*args, **kwargs)
        with pytest.raises(SpecError, match="field 'b': expected int64"):
            client(1, b=0.5)
        assert client(1, b=2, timeout=30) == 3
        assert channel.stats()["requests"] == 1


def test_without_args_the_request_may_be_a_keyword():
    with answering(np.negative) as channel:
        assert channel.client()(request=1) == channel.client().submit(request=1).result() == -1


@pytest.mark.parametrize(
    ("request_", "reply", "text"),
    [
        (Args(timeout=0), 0, "'timeout'"),
        (0, Args(), "for requests only"),
        ({"a": Args(0)}, 0, "'a': Args can only be a whole request"),
        (0, Args(0), "requests only"),
        (TOKENS, Ragged(str, max=6), "requests only"),
        (0, TOKENS, "needs a Ragged array"),
        (TOKENS, Ragged(0, max=5), "at most 5"),
        (Ragged(np.uint8(0), max=2, pad=-1), 0, "pad="),
        (Ragged(0, max=2, pad=[1]), 0, "pad="),
        (Ragged({"a": 0}, max=2), 0, "item"),
        (Ragged(int, max=2), 0, "item"),
    ],
)
def test_a_bad_example_is_named(request_, reply, text):
    with pytest.raises(SpecError, match=text):
        Channel(request_, reply)


def test_a_ring_refuses_both_and_max_is_checked():
    for example in (Args(0), TOKENS, {"a": Ragged(str, max=1)}):
        with pytest.raises(SpecError, match=r"Args|Ragged"):
            Ring(example)
    for most, error in [(0, ValueError), (2**31, ValueError), (1.0, TypeError)]:
        with pytest.raises(error, match="max"):
            Ragged(0, max=most)


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 6)), min_size=1, max_size=6), st.booleans()
)
def test_ragged_arrays_are_padded_to_the_longest_and_replies_trimmed(extents, with_rows):
    request = {
        "ids": TOKENS,
        "n": np.uint8(0),
        "xy": Ragged(np.zeros(3, np.float16), max=9, pad=0.5),
    }
    reply = (Ragged(np.zeros(3, np.float32), max=6), 0, Ragged(np.int8(0), max=7))
    extents = [(rows if with_rows else 1, length) for rows, length in extents]
    with Channel(request, reply, rows=3 if with_rows else None) as channel:
        client, asked = channel.client(), []
        for number, (rows, length) in enumerate(extents):
            ids = np.arange(rows * length).reshape(rows, length) + number
            whole = {"xy": np.stack([ids] * 3, -1), "ids": ids.tolist(), "n": [number] * rows}
            asked.append(
                (ids, client.submit(whole if with_rows else {k: v[0] for k, v in whole.items()}))
            )
        batch = next(channel.batcher())
        lengths = [length for rows, length in extents for _ in range(rows)]
        assert batch.lengths.tolist() == lengths
        padding = np.arange(max(*lengths, 1)) >= batch.lengths[:, None]
        assert ((batch.inputs["ids"] == -1) == padding).all()
        assert (batch.inputs["xy"][padding] == 0.5).all()
        with pytest.raises(SpecError, match="length"):
            batch.reply((batch.inputs["xy"][:, 1:], batch.inputs["n"], batch.inputs["ids"][:, 1:]))
        batch.reply((2 * batch.inputs["xy"], batch.inputs["n"], batch.inputs["ids"]))
        for number, (ids, pending) in enumerate(asked):
            expected = 2 * np.stack([ids] * 3, -1), np.full(len(ids), number), ids
            for got, right in zip(pending.result(), expected, strict=True):
                assert np.array_equal(got, right if with_rows else right[0])


def test_a_request_that_does_not_fit_is_refused_in_its_sender():
    with Channel(Args(TOKENS, TOKENS, Ragged(str, max=4), Ragged(bytes, max=2)), 0) as channel:
        for args, text in [
            ((range(10**12), [], "", b""), "'0': expected at most max=6 items, got 1000000000000"),
            (([], np.zeros(7, int), "", b""), "'1': expected at most max=6 items, got 7"),
            (([1], [1, 2], "", b""), "one length"),
            ((1, 1, "", b""), r"expected int64 \(length,\)"),
            (([], [], "éé!", b""), "max=4 bytes of UTF-8, got 5"),
            (([], [], b"", b""), "expected str, got bytes"),
            (([], [], "", b"abc"), "max=2 bytes, got 3"),
            (([], [], "", ""), "expected bytes, got str"),
        ]:
            with pytest.raises(SpecError, match=text):
                channel.client()(*args, timeout=0)


TEXT = st.text(st.characters() | st.sampled_from("\0\ud83d\ude00"), max_size=5)


@given(
    st.lists(st.lists(st.tuples(TEXT, st.binary(max_size=3)), min_size=1, max_size=3), min_size=1)
)
def test_any_text_arrives_in_a_list(requests):
    example = Ragged(str, max=20), TOKENS, Ragged(bytes, max=3)
    with Channel(example, 0, rows=3) as channel, Channel(example[0], 0) as single:
        client = channel.client()
        for rows in requests:
            texts, blobs = zip(*rows, strict=True)
            client.submit((list(texts), [[7]] * len(rows), tuple(map(bytearray, blobs))))
        texts, tokens, blobs = next(channel.batcher()).inputs
        assert list(zip(texts, blobs, strict=True)) == [row for rows in requests for row in rows]
        assert (tokens == 7).all()
        single.client().submit(texts[0])
        assert next(single.batcher()).inputs == texts[:1]
        with pytest.raises(SpecError, match="a list of str"):
            client(("abc", [[]] * 3, [b""] * 3))


def test_ragged_requests_and_replies_survive_a_wait_for_a_slot():
    example = Args(TOKENS, name=Ragged(str, max=9))
    with answering(
        lambda x: x.args[0] + [[len(n)] for n in x.kwargs["name"]], example, TOKENS
    ) as channel:
        client = channel.client()
        pendings = [client.submit([i] * (i % 7), name="x" * (i % 10)) for i in range(900)]
        for i, pending in reversed(list(enumerate(pendings))):
            assert pending.result().tolist() == [i + i % 10] * (i % 7)


def test_lengths_can_be_rounded_up_to_a_power_of_two():
    with server_channel(TOKENS, TOKENS) as channel:
        loop, client = Loop(channel, round_lengths=True), channel.client()
        for length, padded in [(0, 1), (1, 1), (2, 2), (3, 4), (5, 6)]:
            pending = client.submit([9] * length)
            assert loop.answer(np.negative) == (0, [[9] * length + [-1] * (padded - length)])
            assert pending.result().tolist() == [-9] * length


def test_like_lengths_go_together_once_padding_is_seen_to_cost_and_the_oldest_always_goes():
    with Channel(Ragged(0, max=1000), 0) as channel, channel.batcher(max_wait=0) as batcher:
        client, widths = channel.client(), []
        for _ in range(8):
            waiting = [1000, *[2] * 20, 990, *[3] * 20]
            for length in waiting:
                client.submit([0] * length)
            while waiting:
                batch = next(batcher)
                assert batch.lengths[0] == waiting[0]
                widths.append(set(batch.lengths.tolist()))
                waiting = [length for length in waiting if length not in widths[-1]]
                time.sleep(batch.inputs.size * 5e-6)
                batch.reply([0] * len(batch))
        assert widths[0] == {2, 3, 990, 1000}
        assert any(width <= {2, 3} for width in widths)


METHODS = {"negate": (0, 0), "_add": (Args(0, to=0), 0), "total": (TOKENS, 0)}


def test_a_batch_holds_one_method_and_the_oldest_request_decides_which():
    with server_channel(methods=METHODS) as channel:
        loop, client = Loop(channel), channel.client()
        methods = client.methods
        pendings = [methods.negate.submit(1), client.submit(2), methods._add.submit(3, to=4)]
        pendings += [methods.negate.submit(5), methods.total.submit([6, 7])]
        assert loop.answer(np.negative) == (1, [1, 5])
        pendings.append(methods.negate.submit(8))
        assert loop.answer(np.square) == (0, [2])
        assert loop.answer(np.add) == (2, [3])
        assert loop.answer(lambda x: x.sum(1)) == (3, [[6, 7]])
        assert loop.answer(np.negative) == (1, [8])
        assert [pending.result() for pending in pendings] == [-1, 4, 7, -5, 13, -8]


def test_methods_have_no_other_public_name_and_cross_processes():
    def act(pickled):
        methods, negate = pickle.loads(pickled)
        assert (methods.negate(1), negate(2)) == (-1, -2)

    with server_channel(None, None, methods=METHODS) as channel:
        loop, methods = Loop(channel), Channel.attach(channel.name).client().methods
        assert [name for name in dir(methods) if name[0] != "_"] == ["negate", "total"]
        with pytest.raises(AttributeError, match=r"no method 'submit'.*'negate'"):
            methods.submit(1)
        with pytest.raises(TypeError, match="no plain call"):
            methods(1)
        with running(act, pickle.dumps((methods, methods.negate))) as actor:
            for _ in range(2):
                loop.batcher._scatter(0, -loop.gather(timeout=30)[1])
            assert succeeds(actor)


@pytest.mark.parametrize(
    "names", [["a b"], ["__call__"], [f"m{i}" for i in range(65)]], ids=lambda n: n[0]
)
def test_bad_method_names_are_refused(names):
    with pytest.raises(ValueError, match="method"):
        server_channel(methods=dict.fromkeys(names, (0, 0)))


def test_the_usual_mistakes_with_text_name_their_cure():
    with pytest.raises(SpecError, match=r"Ragged\(str, max="):
        Channel("hello", 0)
    with Channel(Ragged(str, max=9), 0) as channel, pytest.raises(SpecError, match="one text"):
        channel.client()(["hello"])
