"""What a channel counts, and what it tells of how the other side ended."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shm_ring import (
    Batcher,
    Channel,
    Empty,
    PeerDied,
    RemoteError,
    Ring,
    SegmentError,
    SpecError,
    _core,
)
from shm_ring._records.example import read_example
from shm_ring._transport.channel import create_channel

from support import FORK, PATIENCE, running, segments, signal_at_each_point, unique_name


def test_a_split_batch_runs_again_in_halves_before_any_other_request():
    with Channel(0, 0) as channel, channel.batcher(max_wait=0) as batcher:
        pendings, seen = [channel.client().submit(i) for i in range(5)], []
        for batch in batcher:
            seen.append(batch.inputs.tolist())
            if len(seen) == 1:
                pendings.append(channel.client().submit(5))
            if 3 not in seen[-1]:
                batch.reply(-batch.inputs)
            elif not batcher._split(0):
                batch.fail(ValueError("three"))
            if 5 in seen[-1]:
                break
        assert seen == [[0, 1, 2, 3, 4], [0, 1, 2], [3, 4], [3], [4], [5]]
        with pytest.raises(RemoteError, match="three"):
            pendings.pop(3).result()
        assert [pending.result() for pending in pendings] == [0, -1, -2, -4, -5]
        stats = channel.stats()
        assert [stats[key] for key in ("requests", "rows", "errors", "restarts")] == [6, 6, 1, 0]


def test_latencies_run_from_a_request_to_its_reply():
    with Channel(0, 0) as channel, channel.batcher() as batcher, channel.client() as client:
        assert channel.stats()["latency_p99"] == 0
        took = []
        for delay in (0, 0, 0.1):
            began = time.monotonic()
            pending = client.submit(1)
            time.sleep(delay)
            next(batcher).reply([1])
            took.append(time.monotonic() - began)
            pending.result()
        stats = Channel.attach(channel.name).stats()
    assert 0 < stats["latency_p50"] <= 1.07 * sorted(took)[1]
    assert 0.093 < stats["latency_p99"] <= 1.07 * max(took)


def test_a_post_is_needed_until_it_is_dealt_with_whatever_the_version():
    spec = read_example("example", 0).spec
    with Channel._on(create_channel(None, [spec, spec], 1, 0, store_bytes=8)) as channel:
        segment = channel._attached()
        batcher = Batcher._on(segment, 0, 1, 0)
        batcher._bind(0, np.zeros(1, int), np.zeros(1, int), np.zeros(1, np.uint8))
        segment.core.post()
        assert batcher._gather(0, 0) == (0, True)
        batcher._adopt(1, 0)
        assert batcher._gather(0, 0) == (0, False)
        assert (segment.core.status().handled, segment.core.status().version) == (1, 0)
        segment.release()


def test_an_abort_reaches_waiters_and_later_calls_and_outlasts_a_finish():
    with Channel(0, 0) as channel, ThreadPoolExecutor(1) as pool:
        core, client = channel._attached().core, channel.client()
        waiting = pool.submit(channel.client().submit(1).result, timeout=PATIENCE)
        core.abort("it got SIGSEGV %s")
        channel.finish()
        for call in (waiting.result, lambda: client(1), core.check_batchers):
            with pytest.raises(PeerDied, match=r"^it got SIGSEGV %s$"):
                call()
        assert core.status().abort_text == "it got SIGSEGV %s"


def test_a_reader_that_leaves_by_an_exception_is_not_said_to_be_killed():
    with Ring(0, capacity=1) as ring, ring.producer() as out:
        with pytest.raises(Empty), ring.consumer() as inp:
            inp.get(timeout=0)
        out.put(1)
        with pytest.raises(PeerDied, match=r"consumer .* ended by an exception$"):
            out.put(2, timeout=PATIENCE)

        def take_and_hang(inp):
            inp.get()
            time.sleep(PATIENCE)

        with running(take_and_hang, ring.consumer()):
            while ring._attached().core.lane(0).read == 0:
                time.sleep(0.005)
        out.put(2)
        with pytest.raises(PeerDied, match="killed"):
            out.put(3, timeout=PATIENCE)


def test_attach_waits_for_the_name():
    name, made = unique_name(), []
    with pytest.raises(SegmentError) as caught:
        Channel.attach(name, timeout=0.02)
    assert caught.value.errno == errno.ENOENT
    with pytest.raises(ValueError, match="timeout"):
        Channel.attach(name, timeout=-1)
    creator = threading.Timer(0.05, lambda: made.append(Channel(0, 0, name=name)))
    creator.start()
    assert Channel.attach(name, timeout=PATIENCE).name == name
    creator.join()
    made[0].close()


def test_none_in_a_reply_takes_no_field():
    with Channel(0, (None, {"x": 0, "aux": None})) as channel, channel.batcher() as batcher:
        pending, batch = Channel.attach(channel.name).client().submit(1), next(batcher)
        with pytest.raises(SpecError, match=r"'1\.aux': expected None"):
            batch.reply((None, {"x": [2], "aux": [3]}))
        batch.reply((None, {"aux": None, "x": [2]}))
        assert pending.result() == (None, {"x": 2, "aux": None})


def test_a_close_that_was_interrupted_can_be_made_again():
    channels, before = [Channel(0, 0)], segments()
    for _ in signal_at_each_point(lambda: channels[-1].close()):
        channels[-1].close()
        assert len(segments()) == len(before) - 1
        channels.append(Channel(0, 0))


def test_creating_rings_opens_a_number_of_files_in_proportion(monkeypatch):
    def hold_rings(ready):
        rings = [Ring(0, capacity=1) for _ in range(60)]
        ready.set()
        time.sleep(PATIENCE * len(rings))

    def count(name, remove):
        swept.append(name)
        return sweep(name, remove)

    swept, sweep, ready, before = [], _core.sweep, FORK.Event(), segments()
    with running(hold_rings, ready):
        assert ready.wait(PATIENCE)
        monkeypatch.setattr(_core, "sweep", count)
        rings = [Ring(0, capacity=1) for _ in range(100)]
        assert 0 < len(swept) <= 13 * len(rings)
    del rings
    for _ in range(20):
        Ring(0, capacity=1).close()
    assert segments() <= before
