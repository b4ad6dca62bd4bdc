"""The binding leaks no reference, memory, descriptor or mapping, on its error paths either."""

import collections
import contextlib
import ctypes
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from ring_records import Step

from shm_ring import (
    Channel,
    Closed,
    Empty,
    Full,
    RemoteError,
    Ring,
    SegmentError,
    SpecError,
    Timeout,
)

from leaks import ROUNDS, assert_no_leak, fails, growth
from support import alone

IMAGE = np.zeros((2, 3), np.float32)
RECORD = {"image": IMAGE, "step": Step(np.int16(1), 0.5)}
COLUMNS = {"image": np.stack([IMAGE] * 2), "step": Step(np.ones(2, np.int16), np.ones(2))}
LOOSE = {"step": [1, 1], "image": IMAGE.astype(np.float64)}
STRIDED = {**RECORD, "image": np.zeros((3, 2), np.float32).T}
BAD = {"image": IMAGE, "step": (1.5, 0.5)}
MESSAGE, BUFFER = b"message" * 3, bytearray(32)

WATCHED = [
    *(IMAGE, RECORD, RECORD["step"], COLUMNS, COLUMNS["image"], LOOSE, LOOSE["image"], BAD),
    *(STRIDED["image"], MESSAGE, BUFFER, Step, "image", None, True, False, Ring, np.ndarray),
    *map(np.dtype, (np.float32, np.float64, np.int16, np.uint8)),
    *(Closed, Empty, Full, RemoteError, SegmentError, SpecError, Timeout),
]


def malloc_in_use():
    """Return the bytes that the C library has handed out, or 0 if it cannot say."""

    class Info(ctypes.Structure):
        _fields_ = [(f"word{i}", ctypes.c_size_t) for i in range(10)]

    with contextlib.suppress(AttributeError):
        mallinfo2 = ctypes.CDLL(None).mallinfo2
        mallinfo2.restype = Info
        return mallinfo2().word7
    return 0


@alone
def test_the_check_sees_a_leak():
    kept = collections.deque()
    for leak in (lambda: kept.append(np.zeros(0)), lambda: kept.append(IMAGE)):
        with pytest.raises(AssertionError):
            assert_no_leak(leak, *WATCHED)


@alone
def test_records():
    target = {"image": IMAGE.copy(), "step": Step(0, 0.0)}
    rows = pickle.loads(pickle.dumps(COLUMNS))

    def turn():
        for record in (RECORD, LOOSE, STRIDED):
            out.put(record)
        assert out.put_many(COLUMNS, timeout=0) == 1
        fails(Full, out.put, RECORD, timeout=0)
        fails(Full, out.reserve(timeout=0).__enter__)
        fails(SpecError, out.put, BAD)
        fails(SpecError, out.put_many, [RECORD, BAD])
        fails(TypeError, out.put, RECORD, timeout=IMAGE)
        fails(TypeError, out.reserve, timeout=IMAGE)
        fails(TypeError, out.reserve(1).__enter__)
        fails(SpecError, inp.get, out=LOOSE)
        fails(SpecError, inp.get_many, 3, out=rows)
        fails(ValueError, inp.get, latest=IMAGE)
        next(inp), inp.get(out=target), inp.get_many(2, out=rows)
        fails(Empty, inp.get, out=target, timeout=0)
        fails(Empty, inp.get_many, 1, timeout=0)
        out.put_many([RECORD, LOOSE])
        with out.reserve() as slot:
            slot["image"] = IMAGE
            fails(RuntimeError, out.put, RECORD)
        with out.reserve():
            out.cancel()
        inp.get_many(1)
        with inp.borrow(latest=True):
            fails(RuntimeError, inp.get)

    with Ring(RECORD, capacity=4, producers=2) as ring:
        out, inp = ring.producer(), ring.consumer()
        assert_no_leak(
            turn, *WATCHED, out, inp, target, target["image"], rows["image"], ring._mapping.core
        )


@alone
def test_bytes():
    def turn():
        out.put(MESSAGE), out.put(BUFFER), out.put(STRIDED["image"])
        assert out.put_many([MESSAGE, BUFFER], timeout=0) == 1
        fails(Full, out.put, BUFFER, timeout=0)
        fails(SpecError, out.put, RECORD)
        fails(SpecError, out.put_many, [BUFFER, bytes(1000)])
        fails(TypeError, out.put_many, None)
        fails(SpecError, inp.get, out=bytearray(1))
        fails(TypeError, inp.get, out=MESSAGE)
        inp.get(), inp.get(out=BUFFER), inp.get_many(2)
        fails(Empty, inp.get, out=BUFFER, timeout=0)
        with out.reserve(3):
            pass
        with inp.borrow():
            pass

    with Ring(bytes, capacity=180) as ring:
        out, inp = ring.producer(), ring.consumer()
        assert_no_leak(turn, *WATCHED, out, inp, ring._mapping.core)


class Unloadable:
    def __reduce__(self):
        return int, ("no number",)


@alone
def test_objects():
    def turn():
        out.put(MESSAGE)
        out.put_many([Unloadable(), {"a": 1}, Unloadable()])
        fails(TypeError, out.put_many, [MESSAGE, memoryview(BUFFER)])
        inp.get()
        fails(ValueError, next, inp)
        inp.get_many(9)
        fails(ValueError, inp.get_many, 9)
        out.put(bytes(2000))
        inp.get_many(9)

    with Ring(object, capacity=1000) as ring:
        out, inp = ring.producer(), ring.consumer()
        assert_no_leak(turn, *WATCHED, out, inp, ring._mapping.core)


@pytest.mark.parametrize("rows", [None, 2])
@alone
def test_a_channel(rows):
    request = COLUMNS if rows else RECORD

    def turn():
        fails(SpecError, client, BAD)
        fails(TypeError, client, request, wait=IMAGE)
        fails(Timeout, client, request, timeout=0)  # which withdraws it
        other.submit(request)
        next(batcher)
        fails(Timeout, client, request, timeout=0)
        other.submit(request)
        next(batcher).fail(ValueError())
        pending, batch = client.submit(request), next(batcher)
        fails(Timeout, pending.result, timeout=0)
        fails(SpecError, batch.reply, BAD)
        fails(SpecError, batch.reply, [RECORD] * 3)
        batch.reply(batch.inputs)
        assert pending.done()
        pending = client.submit(request)
        next(batcher).fail(ValueError())
        fails(RemoteError, pending.result)
        fails(RuntimeError, client.get_state)

    with Channel(RECORD, RECORD, rows=rows) as channel:
        client, other, batcher = channel.client(), channel.client(), channel.batcher(max_wait=0)
        assert_no_leak(turn, *WATCHED, client, batcher, channel._mapping.core)


def whole_lives():
    with Ring(RECORD, capacity=1) as ring, Ring.attach(ring.name) as attached:
        out = pickle.loads(pickle.dumps(ring.producer()))
        assert out.put_many(COLUMNS, timeout=0) == 1
        with attached.consumer() as inp, inp.borrow():
            pass
        fails(Closed, out.put_many, COLUMNS)
        fails(Closed, inp.get)
        fails(SegmentError, Channel.attach, ring.name)
    fails(SegmentError, Ring.attach, ring.name)
    fails(ValueError, Ring, RECORD, capacity=2**35)
    Ring(bytes, capacity=1, producers=3).producer().put(b"")
    with Channel(RECORD, RECORD) as channel:
        channel.client().submit(RECORD)
        next(channel.batcher())


@alone
def test_whole_lives_leak_no_python_memory():
    assert_no_leak(whole_lives, *WATCHED)


@alone
def test_whole_lives_leak_no_descriptor_mapping_or_c_memory():
    def measure():
        mappings = Path("/proc/self/maps").read_text().count("shm_ring.")
        return len(os.listdir("/proc/self/fd")), mappings, malloc_in_use()

    descriptors, mappings, memory = growth(whole_lives, measure)
    assert not descriptors.any() and not mappings.any()
    assert min(memory) < 200 * ROUNDS  # the allocator's own caches move it a little
