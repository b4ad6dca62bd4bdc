"""Ways of using rings and channels that break other libraries."""

import contextlib
import itertools
import re
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np
import pytest
from transport_actors import ask, double, use_each

from shm_ring import Channel, Empty, Misuse, RemoteError, Ring, SpecError
from shm_ring._transport.stats import read_stats

from support import FORK, PATIENCE, running, succeeds


@contextlib.contextmanager
def doubling(**options):
    with Channel(0, 0, **options) as channel, running(double, channel.batcher()):
        yield channel


def test_the_model_raises_or_returns_the_wrong_layout_for_one_batch():
    def model(inputs):
        return inputs[:, None] if inputs[0] == 1 else [6 // int(inputs[0])]

    def serve(batcher):
        for batch in batcher:
            try:
                batch.reply(model(batch.inputs))
            except Exception as error:
                batch.fail(error)

    with Channel(0, 0) as channel, running(serve, channel.batcher()), channel.client() as client:
        for request, text in ((0, "(?s)ZeroDivisionError.*in model"), (1, "expected int64")):
            with pytest.raises(RemoteError, match=text):
                client(request)
            assert client(2) == 3


@pytest.mark.parametrize("used", [False, True], ids=["fresh", "used"])
def test_a_handle_used_or_not_crosses_each_start_method(context, used):
    with doubling() as channel, Ring(0) as there, Ring(0, producers=2) as back:
        inp, client, out = there.consumer(), channel.client(), back.producer()
        if used:
            out.put(client(0))
        there.producer().put(21)
        with running(use_each, inp, client, out, context=context) as child:
            assert succeeds(child)
        out.put(client(1))
        assert back.consumer().get_many(9).tolist() == [0] * used + [42, 2]


def test_pool_map_with_one_task_per_child_and_more_tasks_than_seats():
    with doubling(clients=2) as channel, FORK.Pool(2, maxtasksperchild=1) as pool:
        tasks = [(channel.client(), request) for request in range(20)]
        assert pool.starmap(ask, tasks, chunksize=1) == list(range(0, 40, 2))
        assert read_stats(channel._attached())["clients_lost"] == 0


def test_float16_bool_0d_empty_and_strided_fields_with_dict_keys_reordered():
    record = {
        "half": np.array([0.1, np.nan, 65504], np.float16),
        "same_size": np.array([1, 2, 3], np.float16),
        "flag": np.True_,
        "0-d": np.array(2.5),
        "empty": np.zeros((2, 0), np.int32),
        "strided": np.arange(24, dtype=np.int16).reshape(4, 6).T[::2, ::-1],
    }

    def reordered(fields):
        return dict(reversed(fields.items()))

    def echo(batcher):
        for batch in batcher:
            batch.reply(reordered(batch.inputs))

    def act(client, out):
        out.put(reordered(client(reordered(record))))

    with (
        Channel(record, record) as channel,
        Ring(record) as ring,
        running(echo, channel.batcher()),
        running(act, channel.client(), ring.producer()),
    ):
        got = ring.consumer().get(timeout=PATIENCE)
    assert [(key, f.dtype, f.shape, f.tobytes()) for key, f in got.items()] == [
        (key, f.dtype, f.shape, f.tobytes()) for key, f in record.items()
    ]


def test_one_actor_sends_shape_1_for_a_scalar():
    def offend(client):
        for turn in range(200):
            with pytest.raises(SpecError, match=re.escape("expected int64 (), got int64 (1,)")):
                client(np.array([turn]))

    with doubling() as channel, running(offend, channel.client()) as offender:
        client, asked = channel.client(), 0
        while offender.is_alive() or asked < 200:
            assert client(asked) == 2 * asked
            asked += 1
        assert succeeds(offender)
        assert read_stats(channel._attached())["requests"] == asked


@pytest.mark.parametrize("kind", ["records", "bytes", "objects"])
def test_results_are_kept_while_the_ring_wraps_many_times(kind):
    frames = np.arange(600 * 50).reshape(600, 50)
    example = {"records": frames[0], "bytes": bytes, "objects": object}[kind]
    with (
        Ring(example, capacity=3 if kind == "records" else 2000) as ring,
        running(ring.producer().put_many, list(frames)),
    ):
        inp, kept = ring.consumer(), []
        while len(kept) < len(frames):
            kept += [inp.get(timeout=PATIENCE)] if len(kept) % 2 else list(inp.get_many(3))
    assert b"".join(map(bytes, kept)) == frames.tobytes()


def test_two_threads_share_an_endpoint():
    """The frames are large enough to be copied without the GIL, so the threads do collide."""
    size, collided, deadline = 300_000, set(), time.monotonic() + PATIENCE
    counts = {"put": itertools.count(), "get": itertools.count()}

    def hammer(role, call):
        while len(collided) < 2 and time.monotonic() < deadline:
            try:
                call()
            except RuntimeError as error:
                assert re.search(f"another thread.* this {role}", str(error))
                collided.add(role)
                time.sleep(0.001)

    def put(mark):
        if out.put_many(np.full((1, size), mark, np.uint8), timeout=0.01):
            next(counts["put"])

    def get():
        with contextlib.suppress(Empty):
            frame = inp.get(timeout=0.01)
            next(counts["get"])
            assert frame.min() == frame.max()

    with Ring(np.zeros(size, np.uint8)) as ring, ThreadPoolExecutor(4) as pool:
        out, inp = ring.producer(), ring.consumer()
        jobs = [("producer", lambda: put(1)), ("producer", lambda: put(2))]
        jobs += [("consumer", get)] * 2
        for future in [pool.submit(hammer, *job) for job in jobs]:
            future.result()
        ring.finish()
        assert next(counts["get"]) + len(list(inp)) == next(counts["put"])
    assert collided == {"producer", "consumer"}


def test_two_threads_share_a_batcher():
    """One is refused while the other is inside, and neither can answer the other's batch."""

    def take_turn():
        try:
            return next(batcher)
        except Misuse as error:
            return error

    with Channel(0, 0) as channel, ThreadPoolExecutor(2) as pool, channel:
        batcher, client = channel.batcher(max_wait=0), channel.client()
        turns = [pool.submit(take_turn) for _ in range(2)]
        [refused], [waiting] = wait(turns, PATIENCE, FIRST_COMPLETED)
        assert re.search("another thread.* this batcher", str(refused.result()))
        first = client.submit(1)
        passed_over = waiting.result(PATIENCE)
        second = client.submit(2)
        batch = pool.submit(take_turn).result(PATIENCE)
        with pytest.raises(Misuse, match="has been answered"):
            passed_over.reply([100])
        batch.reply(2 * batch.inputs)
        with pytest.raises(RemoteError, match="without a reply"):
            first.result(timeout=0)
        assert second.result(timeout=0) == 4


@pytest.mark.parametrize("capacity", [1, 4080, 4096, 5001])
@pytest.mark.parametrize("lane", [0, 1, 2])
def test_the_largest_message_at_every_wrap_offset_then_one_byte_more(capacity, lane):
    """Offsets are multiples of 16, and each turn moves on by an odd number of them."""
    data = np.random.default_rng(0).bytes(capacity + 512)
    padding = [b""] * (-(-capacity // 16) % 2)

    def send(out):
        for turn in range(512):
            out.put_many([data[turn : turn + capacity], *padding])
        with pytest.raises(SpecError, match=f"{capacity + 1} bytes .*capacity={capacity}"):
            out.put(data[: capacity + 1])

    with Ring(bytes, capacity=capacity, producers=3) as ring, contextlib.ExitStack() as stack:
        for _ in range(lane):
            stack.enter_context(ring.producer())
        sender, inp = stack.enter_context(running(send, ring.producer())), ring.consumer()
        for turn in range(512):
            for expected in (data[turn : turn + capacity], *padding):
                assert inp.get(timeout=PATIENCE) == expected
        assert succeeds(sender)
