"""Opening, checking, and the ring's functions, through cffi and against Python's endpoints."""

import errno
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from c_support import error, fails, get, opened, put

from shm_ring import Channel, Closed, Empty, Ring
from shm_ring.capi import ffi, lib

from support import PATIENCE, running, succeeds, unique_name, wait_until

PRODUCER, CONSUMER, CLIENT = lib.SHM_RING_PRODUCER, lib.SHM_RING_CONSUMER, lib.SHM_RING_CLIENT
MISUSE, SPEC_ERROR, NULL = lib.SHM_RING_MISUSE, lib.SHM_RING_SPEC_ERROR, ffi.NULL


@pytest.fixture
def ring():
    with Ring(bytes, capacity=64) as ring:
        yield ring


def refused(name, role, status, words):
    out = ffi.new("shm_ring_endpoint **", ffi.cast("void *", 1))
    fails(lib.shm_ring_open(name and name.encode(), role, out), status, words)
    assert out[0] == NULL


def test_open_refuses_bad_arguments(ring):
    refused("a/b", PRODUCER, MISUSE, "a name is 1 to")
    refused("x" * 1000, PRODUCER, MISUSE, "a name is 1 to")
    refused(NULL, PRODUCER, MISUSE, "needs a name")
    for role in (-1, 4):
        refused(ring.name, role, MISUSE, "a role")
    fails(lib.shm_ring_open(ring.name.encode(), PRODUCER, NULL), MISUSE, "a place")
    refused(ring.name, CLIENT, MISUSE, "is a ring, not a channel")
    with Channel(0.0, 0.0) as channel:
        for role in (PRODUCER, CONSUMER):
            refused(channel.name, role, MISUSE, "is a channel, not a ring")


def test_open_sets_errno_for_a_missing_or_foreign_segment():
    name = unique_name()
    refused(name, PRODUCER, lib.SHM_RING_SEGMENT_ERROR, "no segment is named")
    assert ffi.errno == errno.ENOENT
    file = Path(f"/dev/shm/shm_ring.{name}")
    file.write_text("some other program's file")
    try:
        refused(name, PRODUCER, lib.SHM_RING_SEGMENT_ERROR, "lacks the magic")
        assert ffi.errno == errno.EBADMSG
    finally:
        file.unlink()


def test_close_frees_the_seat_and_leaves_the_segment(ring):
    with opened(ring, PRODUCER):
        refused(ring.name, PRODUCER, lib.SHM_RING_NO_SEAT, "producers=1")
    with opened(ring, PRODUCER) as out:
        assert put(out, b"again") == 0


@pytest.mark.parametrize(
    "dtype", sorted({np.dtype(code).name for code in "?" + np.typecodes["AllInteger"] + "efdgFDG"})
)
def test_the_layout_is_that_of_a_c_struct(dtype):
    struct = np.dtype([("a", "i1"), ("b", dtype, 3), ("c", "i1")], align=True)
    example = {"a": np.int8(0), "b": np.zeros(3, dtype), "c": np.int8(0)}
    with Ring(example) as ring, opened(ring, PRODUCER) as out:
        assert lib.shm_ring_size(out, lib.SHM_RING_RECORD) == struct.itemsize
        for name, (field, offset) in struct.fields.items():
            terms = name.encode(), field.base.name.encode(), offset, field.itemsize
            assert lib.shm_ring_check(out, lib.SHM_RING_RECORD, *terms) == 0, error()


def test_check_names_what_differs():
    with Ring({"x": np.zeros(2, np.float32)}) as ring, opened(ring, PRODUCER) as out:
        for terms in (b"int32", 0, 8), (b"float32", 4, 8), (b"float32", 0, 4):
            status = lib.shm_ring_check(out, 0, b"x", *terms)
            fails(status, SPEC_ERROR, "field 'x': expected 8 bytes of float32 at offset 0, got")
        fails(lib.shm_ring_check(out, 0, b"y", b"float32", 0, 8), SPEC_ERROR, "no field 'y'")
        fails(lib.shm_ring_check(out, 1, b"x", b"float32", 0, 8), SPEC_ERROR, "no field 'x'")
        for terms in (2, b"x", b"bool"), (-1, b"x", b"bool"), (0, NULL, b"bool"), (0, b"x", NULL):
            fails(lib.shm_ring_check(out, *terms, 0, 8), MISUSE, "needs")
        assert [lib.shm_ring_size(out, side) for side in (-1, 0, 1, 2)] == [0, 8, 0, 0]


def test_messages_of_every_length_cross_both_ways(ring):
    messages = [bytes(range(length)) for length in range(65)] * 3
    with opened(ring, PRODUCER) as out, ring.consumer() as inp:
        assert lib.shm_ring_size(out, lib.SHM_RING_RECORD) == 64
        for message in messages:
            assert put(out, message) == 0
            assert inp.get(timeout=0) == message
        assert put(out, bytes(65), lib.SHM_RING_FOREVER) == SPEC_ERROR
    with ring.producer() as out, opened(ring, CONSUMER) as inp:
        for message in messages:
            out.put(message, timeout=0)
            assert get(inp) == message


def test_a_record_of_the_wrong_size_is_not_sent():
    with Ring(0.0) as ring, opened(ring, PRODUCER) as out, ring.consumer() as inp:
        for size in (0, 7, 9):
            fails(put(out, bytes(size)), SPEC_ERROR, f"expected a record of 8 bytes, got {size}")
        with pytest.raises(Empty):
            inp.get(timeout=0)


def test_a_message_with_no_room_stays_and_tells_its_size(ring):
    with opened(ring, PRODUCER) as out, opened(ring, CONSUMER) as inp:
        put(out, b"eleven long")
        size = ffi.new("size_t *")
        fails(lib.shm_ring_get(inp, NULL, 0, size, 0), SPEC_ERROR, "has 11 bytes")
        assert get(inp, room=10) == SPEC_ERROR
        assert get(inp, room=size[0]) == b"eleven long"


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_timeouts(ring, timeout):
    with opened(ring, PRODUCER) as out, opened(ring, CONSUMER) as inp:
        fails(get(inp, timeout=timeout), lib.SHM_RING_TIMEOUT, "is empty")
        assert put(out, bytes(64)) == 0
        fails(put(out, b"x", timeout), lib.SHM_RING_TIMEOUT, "is full")


def test_finish_ends_the_stream_after_what_was_sent(ring):
    with opened(ring, PRODUCER) as out, opened(ring, CONSUMER) as inp:
        put(out, b"last")
        assert lib.shm_ring_finish(inp) == 0
        fails(put(out, b"late"), lib.SHM_RING_CLOSED, "is finished")
        assert [get(inp), get(inp)] == [b"last", lib.SHM_RING_CLOSED]
    with pytest.raises(Closed):
        ring.producer().put(b"late")


def test_expect_counts_producers_that_have_closed(ring):
    with opened(ring, CONSUMER) as inp:
        fails(lib.shm_ring_expect(inp, 0), MISUSE, "1 or more")
        assert lib.shm_ring_expect(inp, 2) == 0
        for after in lib.SHM_RING_TIMEOUT, lib.SHM_RING_CLOSED:
            with ring.producer() as out:
                out.put(b"x")
            assert [get(inp), get(inp)] == [b"x", after]
    with opened(ring, CONSUMER) as inp:
        fails(lib.shm_ring_expect(inp, 2), MISUSE, "running total")
        assert get(inp) == lib.SHM_RING_TIMEOUT
        assert lib.shm_ring_expect(inp, 3) == 0


def test_peers_that_fail_or_close_are_reported(ring):
    with opened(ring, CONSUMER) as inp:
        with pytest.raises(KeyError), ring.producer():
            raise KeyError
        fails(get(inp, timeout=PATIENCE), lib.SHM_RING_PEER_DIED, "ended by an exception")
    with opened(ring, PRODUCER) as out:
        put(out, bytes(64))
        fails(put(out, b"x", PATIENCE), lib.SHM_RING_CLOSED, "has closed")


def test_a_null_endpoint_is_misuse():
    for status in (
        put(NULL, b""),
        get(NULL),
        lib.shm_ring_check(NULL, 0, b"", b"bool", 0, 1),
        lib.shm_ring_expect(NULL, 1),
        lib.shm_ring_finish(NULL),
        lib.shm_ring_call(NULL, NULL, 0, NULL, 0, 0),
        lib.shm_ring_reset(NULL, NULL, 0),
    ):
        assert status == MISUSE
    assert (lib.shm_ring_size(NULL, 0), lib.shm_ring_version(NULL)) == (0, -1)
    lib.shm_ring_close(NULL)


def test_wrong_roles_null_data_and_bad_timeouts_are_misuse(ring):
    with opened(ring, PRODUCER) as out, opened(ring, CONSUMER) as inp:
        fails(put(inp, b"x"), MISUSE, "needs a producer, not a consumer")
        fails(get(out), MISUSE, "needs a consumer, not a producer")
        fails(lib.shm_ring_expect(out, 1), MISUSE, "needs a consumer")
        fails(lib.shm_ring_call(out, NULL, 0, NULL, 0, 0), MISUSE, "needs a client")
        fails(lib.shm_ring_reset(inp, NULL, 0), MISUSE, "needs a client")
        assert lib.shm_ring_version(out) == -1
        fails(lib.shm_ring_put(out, NULL, 1, 0), MISUSE, "NULL")
        fails(lib.shm_ring_get(inp, NULL, 1, NULL, 0), MISUSE, "NULL")
        for timeout in (-0.5, -2, float("nan"), -float("inf")):
            fails(put(out, b"x", timeout), MISUSE, "a timeout is")
            fails(get(inp, timeout=timeout), MISUSE, "a timeout is")
        assert put(out, b"fine", float("inf")) == 0
        assert get(inp) == b"fine"


def test_a_second_thread_is_refused_and_errors_are_per_thread(ring):
    with opened(ring, CONSUMER) as inp, ThreadPoolExecutor(1) as pool, ring.producer() as out:

        def receive():
            while (message := get(inp, timeout=PATIENCE)) == MISUSE:
                pass
            return message, get(NULL)

        waiting = pool.submit(receive)
        wait_until(lambda: get(inp) == MISUSE)
        out.put(b"whole")
        assert waiting.result() == (b"whole", MISUSE)
        assert "another thread" in error()


def test_a_forked_copy_is_refused_and_cannot_free_the_seat(ring):
    def child():
        status = put(out, b"child")
        lib.shm_ring_close(out)
        sys.exit(status != MISUSE or "after fork" not in error())

    with opened(ring, PRODUCER) as out, ring.consumer(expect=1) as inp:
        with running(child) as process:
            assert succeeds(process)
        with pytest.raises(Empty):
            inp.get(timeout=0)
        assert put(out, b"parent") == 0
        assert inp.get(timeout=0) == b"parent"


def test_an_object_that_is_larger_than_its_ring_is_refused_and_stays():
    with Ring(object, capacity=64) as ring, ring.producer() as out:
        out.put("x" * 1000)
        with opened(ring, CONSUMER) as inp:
            fails(get(inp, room=2000), SPEC_ERROR, "only Python can receive")
        assert ring.consumer().get(timeout=0) == "x" * 1000
