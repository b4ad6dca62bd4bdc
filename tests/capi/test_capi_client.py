"""The client's functions, through cffi and against a channel's batcher or a served model."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from c_support import call, fails, opened

import shm_ring
from shm_ring import Args, Channel, Ragged
from shm_ring._records.example import read_example
from shm_ring._records.spec import OBJECT_REPLY
from shm_ring._transport.channel import create_channel
from shm_ring.capi import ffi, lib

from support import running

CLIENT, NULL = lib.SHM_RING_CLIENT, ffi.NULL


def double(channel):
    for batch in channel.batcher():
        if (batch.inputs < 0).any():
            batch.fail(ValueError("a negative input"))
        else:
            batch.reply(2 * batch.inputs)


@contextlib.contextmanager
def doubling(channel):
    with ThreadPoolExecutor(1) as pool:
        batcher = pool.submit(double, channel)
        try:
            yield
        finally:
            channel.finish()
        batcher.result()


def test_replies_errors_and_the_end():
    with Channel(0.0, 0.0) as channel, doubling(channel), opened(channel, CLIENT) as client:
        assert lib.shm_ring_version(client) == -1
        assert call(client, 21) == [42]
        assert lib.shm_ring_version(client) == 0
        fails(call(client, -1), lib.SHM_RING_REMOTE_ERROR, "ValueError: a negative input")
        assert call(client, 2) == [4]
        assert lib.shm_ring_finish(client) == 0
        fails(call(client, 2), lib.SHM_RING_CLOSED, "is finished")


def test_rows_follow_from_the_sizes():
    with Channel(0.0, 0.0, rows=3) as channel, doubling(channel), opened(channel, CLIENT) as client:
        for rows in ([], [1], [1, 2, 3]):
            assert call(client, rows) == [2 * row for row in rows]
        fails(call(client, [1, 2, 3, 4]), lib.SHM_RING_SPEC_ERROR, "up to 3 rows")


@pytest.mark.parametrize("rows", [None, 4])
def test_bad_sizes_and_pointers_are_refused(rows):
    data = ffi.new("char[64]")
    with Channel(0.0, np.int16(0), rows=rows) as channel, opened(channel, CLIENT) as client:
        assert [lib.shm_ring_size(client, side) for side in (0, 1)] == [8, 2]
        assert lib.shm_ring_check(client, lib.SHM_RING_REPLY, b"", b"int16", 0, 2) == 0
        for request, reply in (7, 2), (8, 1), (8, 4), (16, 2), (0, 2), (2**63, 2**61):
            status = lib.shm_ring_call(client, data, request, data, reply, 0)
            fails(status, lib.SHM_RING_SPEC_ERROR, "expected 8 bytes of request and 2 of reply")
        fails(lib.shm_ring_call(client, NULL, 8, data, 2, 0), lib.SHM_RING_MISUSE, "NULL")
        fails(lib.shm_ring_call(client, data, 8, NULL, 2, 0), lib.SHM_RING_MISUSE, "NULL")
        fails(lib.shm_ring_call(client, data, 8, data, 2, -2), lib.SHM_RING_MISUSE, "a timeout")
        fails(lib.shm_ring_reset(client, data, 5), lib.SHM_RING_SPEC_ERROR, "mask")


def test_a_request_given_up_on_never_answers_a_later_one():
    with Channel(0.0, 0.0) as channel, opened(channel, CLIENT) as client:
        fails(call(client, 1, timeout=0.01), lib.SHM_RING_TIMEOUT, "in time")
        with doubling(channel):
            assert call(client, 5) == [10]


def test_a_killed_batcher_is_reported():
    def answer_once():
        batcher = channel.batcher()
        next(batcher).reply([7.0])
        time.sleep(1000)

    with Channel(0.0, 0.0) as channel, opened(channel, CLIENT) as client:
        with running(answer_once):
            assert call(client, 1) == [7]
        fails(call(client, 1), lib.SHM_RING_PEER_DIED, "killed or crashed")


def test_reset_restores_the_state_of_the_masked_rows():
    def total(x, state):
        return state + x, state + x

    with (
        shm_ring.serve(
            total, example=0.0, state=0.0, rows=3, device="cpu", in_process=True
        ) as server,
        opened(server, CLIENT) as client,
    ):
        assert [call(client, [1, 2, 3]) for _ in range(2)] == [[1, 2, 3], [2, 4, 6]]
        assert lib.shm_ring_reset(client, b"\0\1", 2) == 0
        assert call(client, [1, 1, 1]) == [3, 1, 7]
        assert lib.shm_ring_reset(client, NULL, 0) == 0
        assert call(client, [1, 1, 1]) == [1, 1, 1]


def test_the_plain_call_of_args_works_and_what_has_no_fixed_shape_says_so():
    number = read_example("example", 0.0).spec
    with Channel(Args(x=0.0), 0.0) as channel, opened(channel, CLIENT) as client:
        assert lib.shm_ring_check(client, lib.SHM_RING_REQUEST, b"x", b"float64", 0, 8) == 0
        fails(call(client, 4, timeout=0), lib.SHM_RING_TIMEOUT, "in time")
        with ThreadPoolExecutor(1) as pool:
            reply, batch = pool.submit(call, client, 5), next(channel.batcher())
            batch.reply(batch.inputs.kwargs["x"])
            assert (batch.inputs.kwargs["x"].tolist(), reply.result()) == ([5], [5])
    with Channel(Ragged(0.0, max=3), 0.0) as channel, opened(channel, CLIENT) as client:
        fails(call(client, 1), lib.SHM_RING_SPEC_ERROR, "ragged")
        checked = lib.shm_ring_check(client, lib.SHM_RING_REQUEST, b"", b"float64", 0, 8)
        fails(checked, lib.SHM_RING_SPEC_ERROR, "ragged")
    segment = create_channel(None, [None, None], 1, 0, methods={"value": (number, number)})
    with opened(segment, CLIENT) as client:
        fails(call(client, 1), lib.SHM_RING_SPEC_ERROR, "only methods")
    segment.release()
    segment = create_channel(None, [number, OBJECT_REPLY], 1, 0)
    with opened(segment, CLIENT) as client:
        fails(call(client, 1), lib.SHM_RING_SPEC_ERROR, "replies with objects")
    segment.release()
