"""Segments that are visited, short of room, or damaged."""

import contextlib
import errno
import random
from pathlib import Path

import numpy as np
import pytest

from shm_ring import Channel, Error, Ring, SegmentError

from support import python, run, running, succeeds, unique_name, with_dev_shm


def file_of(name):
    return Path("/dev/shm", f"shm_ring.{name}")


def test_an_unrelated_interpreter_attaches_and_exits():
    code = """
        import sys, warnings, shm_ring
        warnings.simplefilter("error")
        ring = shm_ring.Ring.attach(sys.argv[1])
        out = ring.producer()
        out.put({"obs": [1, 2]})
    """
    with Ring({"obs": np.zeros(2)}) as ring:
        assert run(python(code, ring.name)).stderr == ""
        inp = Ring.attach(ring.name).consumer(expect=1)
        assert [record["obs"].tolist() for record in inp] == [[1, 2]]


NO_ROOM = """
        import errno, os, re, numpy, shm_ring
        def no_room(call, least):
            try:
                call()
            except shm_ring.SegmentError as error:
                pattern = r"(\\d+) bytes needed, (\\d+) bytes free.*--shm-size"
                needed, free = map(int, re.search(pattern, str(error)).groups())
                assert error.errno == errno.ENOSPC and free < least <= needed, error
            else:
                raise AssertionError("there was room")
"""


def test_a_4_mb_ring_on_a_1_mb_dev_shm():
    code = """
        no_room(lambda: shm_ring.Ring(bytes, capacity=4 << 20), 4 << 20)
        no_room(lambda: shm_ring.Ring(0, capacity=1 << 19), 4 << 20)
        no_room(lambda: shm_ring.Channel(numpy.zeros(1 << 19), 0), 4 << 20)
        assert os.listdir("/dev/shm") == []
    """
    run([*with_dev_shm("1m"), *python(NO_ROOM + code)])


def test_dev_shm_fills_after_creation():
    code = """
        size = 200_000
        ring = shm_ring.Ring(bytes, capacity=size, producers=64)
        channel = shm_ring.Channel(numpy.zeros(size, "u1"), 0)
        with open("/dev/shm/filler", "wb", 0) as filler:
            filler.write(bytes(1 << 20))
        assert os.statvfs("/dev/shm").f_bavail == 0
        first, second, inp = ring.producer(), ring.producer(), ring.consumer()
        for _ in range(3):
            first.put(b"x" * size)
            assert inp.get() == b"x" * size
        no_room(lambda: second.put(b""), size)
        pending = channel.client().submit(numpy.ones(size, "u1"))
        if not (child := os.fork()):  # whose client needs a seat of its own
            no_room(channel.client().__enter__, size)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        next(channel.batcher()).reply([1])
        assert pending.result() == 1
        no_room(lambda: shm_ring.Ring(0), 1)
        os.remove("/dev/shm/filler")
        second.put(b"room again")
        assert inp.get() == b"room again"
        ring.close()
        channel.close()
        assert os.listdir("/dev/shm") == []
    """
    run([*with_dev_shm("1m"), *python(NO_ROOM + code)])


def test_a_refused_lane_gives_its_memory_back():
    code = """
        with shm_ring.Ring(bytes, capacity=10 << 20, producers=2) as ring, ring.producer():
            free = os.statvfs("/dev/shm").f_bavail
            no_room(ring.producer().__enter__, 10 << 20)
            assert os.statvfs("/dev/shm").f_bavail == free
    """
    run([*with_dev_shm("16m"), *python(NO_ROOM + code)])


def overwrite(name, offset, data):
    with file_of(name).open("r+b") as file:
        file.seek(offset)
        file.write(data)


def test_a_segment_is_truncated_before_attach():
    def attach_to_each_length():
        whole = file_of(ring.name).stat().st_size
        for size in (whole - 1, whole // 2, 4096, 200, 20, 8, 3, 0):
            with file_of(ring.name).open("r+b") as file:
                file.truncate(size)
            with pytest.raises(SegmentError):
                Ring.attach(ring.name)

    with Ring({"a": 0}, producers=2) as ring, running(attach_to_each_length) as process:
        assert succeeds(process)


def test_a_segment_s_header_holds_rubbish():
    def attach_after_each_flip():
        original = file_of(ring.name).read_bytes()
        # The magic, the version, then past the pid and id: the checksum, the plan, and the spec.
        text = original.index(b"some field")
        for offset in (*range(12), *range(24, 104), *range(text, text + 420)):
            overwrite(ring.name, offset, bytes([original[offset] ^ 0x81]))
            with pytest.raises(SegmentError) as caught:
                Ring.attach(ring.name)
            assert caught.value.errno == (errno.EPROTO if 8 <= offset < 12 else errno.EBADMSG)
            overwrite(ring.name, offset, original[offset : offset + 1])
        Ring.attach(ring.name)

    with Ring({"some field": 0}) as ring, running(attach_after_each_flip) as process:
        assert succeeds(process)


def test_a_foreign_file_is_neither_joined_nor_replaced():
    name = unique_name()
    file_of(name).write_bytes(b"another program's data")
    try:
        for call in (lambda: Ring.attach(name), lambda: Ring(0, name=name)):
            with pytest.raises(SegmentError):
                call()
        assert file_of(name).read_bytes() == b"another program's data"
    finally:
        file_of(name).unlink()


def find_cursors(name, value):
    """Return the offsets of a lane's `written` and `read`, which both hold `value`."""
    words = np.frombuffer(file_of(name).read_bytes()[:8192], np.uint64)
    lines = np.flatnonzero(words[::16] == value) * 128
    return next((a, a + 128) for a in map(int, lines) if a + 128 in lines)


@pytest.mark.parametrize("example", [0, bytes], ids=["records", "bytes"])
@pytest.mark.parametrize("cursor", [0, 1], ids=["written", "read"])
def test_a_segment_s_cursors_hold_rubbish(example, cursor):
    def meet_each_value():
        for rubbish in (77 + 10**6, 2**63, 2**64 - 10**6):
            with Ring(example, capacity=2000) as ring:
                out, inp, message = ring.producer(), ring.consumer(), b"" if example else 0
                out.put_many([message] * 77)
                inp.get_many(77)
                overwrite(ring.name, find_cursors(ring.name, 77)[cursor], np.uint64(rubbish))
                with pytest.raises(SegmentError, match="damaged"):
                    out.put_many([message] * 3000, timeout=0) if cursor else inp.get(timeout=0)
                out.close()
                inp.close()
                for use in (ring.consumer().get, lambda r=ring, m=message: r.producer().put(m)):
                    with pytest.raises(SegmentError, match="damaged"):
                        use()

    with running(meet_each_value) as process:
        assert succeeds(process)


def test_rubbish_anywhere_in_a_live_segment_crashes_nothing():
    def scribble(handle, rng):
        size = min(file_of(handle.name).stat().st_size, 16384)
        for _ in range(60):
            word = rng.choice([1, 17, 4096, 2**32 - 1, 2**64 - 1, rng.getrandbits(64)])
            overwrite(handle.name, rng.randrange(0, size, 8), np.uint64(word))

    def attempt(*calls):
        for call in 3 * calls:
            with contextlib.suppress(Error):
                call()

    def try_one(rng):
        for example, message in ((np.zeros(5), np.ones(5)), (bytes, b"x" * 40)):
            with Ring(example, capacity=100, producers=2) as ring:
                out, inp = ring.producer(), ring.consumer().__enter__()
                out.put_many([message] * 2, timeout=0)
                scribble(ring, rng)
                attempt(
                    lambda inp=inp: inp.get_many(1, timeout=0),
                    lambda out=out, message=message: out.put_many([message] * 200, timeout=0),
                    lambda inp=inp: inp.get(timeout=0, latest=True),
                )
        with Channel(0, 0, clients=2, rows=3) as channel:
            client = channel.client()
            pending = client.submit([1, 2])
            next(channel.batcher()).reply([3, 4])
            scribble(channel, rng)
            attempt(pending.done, lambda: client([1], timeout=0))

    with running(lambda: [try_one(random.Random(seed)) for seed in range(60)]) as process:
        assert succeeds(process)
