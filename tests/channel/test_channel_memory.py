"""What a channel takes of /dev/shm."""

import os
import time

import numpy as np
import pytest
from bare_server import answering

from shm_ring import Channel, Closed, Ragged, SpecError

from support import FORK, PATIENCE, python, run, running, succeeds, with_dev_shm

MIB = 1 << 20


def open_file(channel):
    return open(f"/dev/shm/shm_ring.{channel.name}", "rb")


def mebibytes(file):
    return os.fstat(file.fileno()).st_blocks * 512 / MIB


def test_memory_follows_the_requests_and_their_replies_up_and_down():
    items = Ragged(np.uint8(0), max=24 * MIB)
    with answering(lambda x: x, items, items) as channel, open_file(channel) as file:
        with channel.client() as client:
            pendings = [client.submit([i]) for i in range(8)]
            assert [pending.result()[0] for pending in pendings] == list(range(8))
            assert mebibytes(file) < 0.5
            assert client(np.ones(8 * MIB, np.uint8)).sum() == 8 * MIB
            assert 16 < mebibytes(file) < 17
            time.sleep(1.05)
            assert client([1, 2]).tolist() == [1, 2]
            assert mebibytes(file) < 0.5
            assert client(np.ones(8 * MIB, np.uint8)).sum() == 8 * MIB
        assert mebibytes(file) < 0.5


def test_memory_follows_the_rows_that_are_sent():
    with answering(lambda x: x, np.zeros(1024), np.zeros(1024), rows=4096) as channel:
        client = channel.client()
        assert client(np.ones((2, 1024))).sum() == 2048
        with open_file(channel) as file:
            assert mebibytes(file) < 0.5


def test_each_client_of_a_seat_adds_to_what_it_may_take():
    frame = np.zeros(11 * MIB, np.uint8)
    with Channel(frame, 0, clients=2) as channel:
        batcher = channel.batcher(max_batch=8, max_wait=0)
        pendings = [channel.client().submit(frame) for _ in range(4)]
        assert len(next(batcher)) == len(pendings)


def test_a_request_for_which_there_is_no_room_fails_by_itself():
    code = """
        import errno, shm_ring
        with shm_ring.Channel(shm_ring.Ragged(bytes, max=64 << 20), 0) as channel:
            client, batcher, sizes = channel.client(), channel.batcher(), [5, 1 << 20, 7, 2 << 20]
            pendings = []
            for size in [8 << 20, *sizes[:2], 8 << 20, *sizes[2:]]:
                try:
                    pendings.append(client.submit(bytes(size)))
                except shm_ring.SegmentError as error:
                    assert error.errno == errno.ENOSPC and size == 8 << 20
            while not all(pending.done() for pending in pendings):
                batch = next(batcher)
                batch.reply([len(blob) for blob in batch.inputs])
            assert [pending.result() for pending in pendings] == sizes
    """
    run([*with_dev_shm("4m"), *python(code)])


def test_no_idle_client_in_any_process_keeps_a_closed_channel_s_memory():
    def ask_and_linger():
        assert client(frame)[0] == -1
        asked.set()
        assert closed.wait(PATIENCE)
        with pytest.raises(Closed):
            client(frame)

    frame, asked, closed = np.ones(MIB, np.float32), FORK.Event(), FORK.Event()
    with answering(np.negative, frame, frame) as channel, open_file(channel) as file:
        client = channel.client()
        with running(ask_and_linger) as child:
            assert asked.wait(PATIENCE) and client(frame)[0] == -1
            channel.close()
            assert mebibytes(file) < 0.5
            closed.set()
            assert succeeds(child)


def test_a_reply_outlasts_its_channel_and_its_memory_goes_when_it_is_collected():
    frame = np.ones(MIB, np.float32)
    with Channel(frame, frame) as channel, open_file(channel) as file:
        client = channel.client()
        pending, batch = client.submit(frame), next(channel.batcher())
        batch.reply(-batch.inputs)
        channel.close()
        assert (pending.result() == -1).all()
        assert mebibytes(file) < 0.5


def test_a_ragged_that_is_too_large_to_allocate_is_refused_by_name():
    with pytest.raises(SpecError, match=r"'clips'.*max=1073741824.*cannot allocate"):
        Channel({"clips": Ragged(np.zeros(1 << 20), max=1 << 30)}, 0)
    with (
        Channel({"clips": Ragged(np.uint8(0), max=200 * MIB)}, 0, clients=4096, rows=4) as channel,
        pytest.raises(SpecError, match=r"'clips'.*a batch of 16384.*max_batch="),
    ):
        next(channel.batcher(max_batch=16384))
    with pytest.raises(ValueError, match=r"rows=128 and text: Ragged\(str, max=1073741824\)"):
        Channel({"text": Ragged(str, max=1 << 30)}, 0, rows=128)
