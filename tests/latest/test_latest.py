"""What a `Latest` returns, and how it ends."""

import asyncio
import errno
import multiprocessing
import os
import pickle
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from latest_actors import answer

from shm_ring import Channel, Closed, Empty, Latest, PeerDied, Ring, SegmentError, SpecError

from support import PATIENCE, python, run, running, segments, succeeds, unique_name


@pytest.fixture(params=[0, object], ids=["record", "object"])
def latest(request):
    with Latest(request.param) as latest:
        yield latest


def copy_of(latest):
    return pickle.loads(pickle.dumps(latest))


def test_each_handle_gets_the_newest_value_once(latest):
    other = copy_of(latest)
    for call in latest.peek, lambda: latest.get(timeout=0), lambda: latest.get(timeout=0.01):
        with pytest.raises(Empty):
            call()
    assert [latest.put(10), other.put(value=20), latest.version] == [1, 2, 0]
    assert [latest.get(), latest.version, latest.peek(), other.version] == [20, 2, 20, 0]
    assert [other.peek(), other.version, copy_of(other).get()] == [20, 2, 20]
    for handle in latest, other:
        with pytest.raises(Empty):
            handle.get(timeout=0)


def test_it_reaches_a_child_for_which_the_value_is_new(context):
    with Latest(0) as question, Latest(object) as reply:
        question.put(1)
        question.get()
        with running(answer, question, reply, context=context) as child:
            assert reply.get(timeout=PATIENCE) == 2
            assert succeeds(child)


def test_a_record_is_checked_converted_and_copied():
    with Latest({"image": np.zeros((2, 2), np.uint8), "time": 0.0}) as latest:
        latest.put({"time": 1, "image": [[1, 2], [3, 4]]})
        with pytest.raises(SpecError, match="image"):
            latest.put({"time": 2, "image": [1, 2]})
        latest.peek()["image"][...] = 0
        image = np.empty((2, 2), np.uint8)
        filled = latest.peek(out={"image": image, "time": 0.0})
        assert filled["image"] is image
        assert (image.tolist(), filled["time"], latest.version) == ([[1, 2], [3, 4]], 1, 1)
    with pytest.raises(SpecError, match=r"Latest\(object\)"):
        Latest("text")
    with Latest(object) as latest, pytest.raises(TypeError, match="out="):
        latest.get(out=image)
    with Latest(np.zeros(0)) as latest:
        assert (latest.put([]), latest.get().shape) == (1, (0,))


def test_objects_grow_and_shrink():
    with Latest(object) as latest:
        reader = copy_of(latest)
        for size in 0, 5000, 9 << 20, 10, 3 << 20, 9 << 20, 1, 1, 5 << 20:
            value = {"array": np.arange(size // 8), "bytes": os.urandom(size // 4)}
            latest.put(value)
            np.testing.assert_equal(reader.get(), value)


def test_tensors_go_by_value_even_if_they_are_shared():
    torch = pytest.importorskip("torch")
    weights = torch.nn.Linear(300, 300).share_memory().state_dict()
    weights["sparse"] = torch.eye(2).to_sparse()
    with Latest(object) as latest:
        latest.put(weights)
        expected = weights["weight"].clone()
        weights["weight"].zero_()
        for _ in range(2):
            received = latest.peek()
            assert torch.equal(received["weight"], expected)
            assert not received["weight"].is_shared()
            assert received["sparse"].to_dense().trace() == 2


def test_what_only_one_reader_could_claim_is_refused():
    with Latest(object) as latest, socket.socket() as unconnected:
        for value in unconnected, multiprocessing.Pipe():
            with pytest.raises(TypeError, match="copied for every reader"):
                latest.put([value])
        assert latest.put(None) == 1


class Spoilt:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_object_that_cannot_be_unpickled_fails_one_get():
    with Latest(object) as latest:
        latest.put(Spoilt())
        with pytest.raises(ValueError, match="not a number"):
            latest.get()
        with pytest.raises(Empty):
            latest.get(timeout=0)


def test_attach_says_what_a_name_is():
    with Latest(0, name=unique_name()) as latest, Ring(0) as ring:
        code = "import shm_ring, sys; shm_ring.Latest.attach(sys.argv[1]).put(7)"
        run(python(code, latest.name))
        assert latest.get() == 7
        for kind, wrong in (Ring, latest), (Channel, latest), (Latest, ring):
            with pytest.raises(SegmentError, match=f"use {type(wrong).__name__}.attach") as caught:
                kind.attach(wrong.name)
            assert caught.value.errno == errno.EINVAL


def test_it_ends_with_its_creator_after_the_last_value(latest):
    reader, poller = copy_of(latest), copy_of(latest)
    copy_of(latest).close()
    latest.put(1)
    latest.close()
    assert (list(reader), poller.peek()) == ([1], 1)
    for call in reader.get, poller.peek, lambda: reader.put(2), latest.peek:
        with pytest.raises(Closed):
            call()
    assert f"shm_ring.{latest.name}" not in segments()


@pytest.mark.parametrize(
    ("ending", "error", "words"),
    [
        ("pass", Closed, "finished"),
        ("1 / 0", PeerDied, "exception"),
        ("with latest: 1 / 0", PeerDied, "exception"),
        ("os.kill(os.getpid(), 9)", PeerDied, "killed"),
    ],
)
def test_a_reader_learns_how_the_creator_ended(ending, error, words):
    name = unique_name()
    code = f"import os, shm_ring\nlatest = shm_ring.Latest(0, name={name!r})\n"
    code += f"latest.put(1), input()\n{ending}"
    with (
        subprocess.Popen(python(code), stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as creator,
        Latest.attach(name, timeout=PATIENCE) as reader,
    ):
        assert reader.get(timeout=PATIENCE) == 1
        creator.communicate(b"\n", PATIENCE)
        for call in reader.get, reader.peek, lambda: reader.put(2):
            with pytest.raises(error, match=words):
                call()
    Latest(0, name=name).close()  # it takes over what a killed creator left


def test_threads_share_a_handle_and_close_ends_their_waits(latest):
    handle = copy_of(latest)
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(list, handle) for _ in range(3)]
        for number in range(1, 200):
            handle.put(number)
            time.sleep(0.0002)
        while handle.version < 199:
            time.sleep(0.001)
        handle.close()
        values = [value for reader in readers for value in reader.result(PATIENCE)]
    assert len(values) == len(set(values))
    assert max(values) == 199


def test_tasks_await_it(latest):
    async def collect(handle):
        return [value async for value in handle]

    async def main():
        with pytest.raises(Empty):
            await latest.aget(timeout=0.01)
        tasks = [asyncio.create_task(collect(copy_of(latest))) for _ in range(2)]
        waiting = asyncio.create_task(latest.aget())
        await asyncio.sleep(0.01)
        latest.put(5)
        assert await waiting == 5
        latest.close()
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [[5], [5]]
