"""Who keeps a queue alive, and what it costs in memory and descriptors."""

import copy
import errno
import os
import pickle
import resource
import time

import numpy as np
import pytest
import queue_actors
from queue_actors import drain, files, memory
from unpickling import Call

from shm_ring import Empty, Full, NoSeat, Queue, SegmentError, _core
from shm_ring._objects import data

from support import FORK, PATIENCE, python, run, running, succeeds, wait_until, with_dev_shm

MB = 1 << 20


def test_the_parent_may_close_it_as_soon_as_the_child_has_started(context):
    source, target = Queue(), Queue()
    source.put("kept")
    with running(queue_actors.relay, source, target, context=context) as child:
        source.close()
        assert target.get(timeout=PATIENCE) == "kept" and succeeds(child)


def test_two_objects_for_one_queue_are_closed_apart_and_can_both_be_inherited(context):
    queue = Queue()
    first, second = (pickle.loads(pickle.dumps(queue)) for _ in range(2))
    queue.put(1)
    queue.close()
    with running(queue_actors.relay, first, second, context=context) as child:
        assert succeeds(child)
    assert drain(second) == [1]
    with pytest.raises(ValueError, match="closed"):
        pickle.dumps(queue)


def test_a_queue_inside_a_queue_is_kept_until_it_arrives_and_no_longer():
    outer, reply = Queue(), Queue()
    before = files()

    def answer():
        reply.put(outer.get().get())

    with running(answer) as child:
        inner = Queue()
        inner.put("kept")
        outer.put(inner)
        del inner
        assert reply.get(timeout=PATIENCE) == "kept" and succeeds(child)
    wait_until(lambda: files() <= before)


def test_queues_that_have_arrived_are_let_go_as_others_are_sent():
    outer, reply = Queue(), Queue()

    def answer():
        while True:
            outer.get().close()
            reply.put(None)

    with running(answer):
        before = files()
        for _ in range(200):
            outer.put(Queue())
            reply.get(timeout=PATIENCE)
            assert files() < before + 40


def test_a_new_putter_does_not_visit_the_backlog():
    def put(count):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        queue.put_many([bytes(20_000)] * count)
        faults.put(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        queue.close()

    queue, faults = Queue(), Queue()
    for count in 50, 1, 8000, 1:
        with running(put, count) as putter:
            assert succeeds(putter)
    _, short, _, long = drain(faults)
    assert long < short + 60


def test_a_queue_that_could_not_be_sent_is_not_kept():
    outer = Queue(1)
    outer.put(0)
    before = files()
    with pytest.raises(Full):
        outer.put_nowait(Queue())
    wait_until(lambda: files() <= before)


def test_a_pickle_whose_sender_has_gone_finds_another_holder_or_raises_at_first_use():
    mail, held = Queue(), Queue()

    def post():
        mail.put_many([pickle.dumps(held), Queue()])

    with running(post) as sender:
        assert succeeds(sender)
    run(
        python(
            "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).put(7)", mail.get().hex()
        )
    )
    assert held.get_nowait() == 7
    orphan = mail.get()
    for call in orphan.get, orphan.qsize, lambda: orphan.put(1):
        with pytest.raises(SegmentError, match="gone") as caught:
            call()
        assert caught.value.errno == errno.ENOENT
    orphan.close()


def test_an_unknown_layout_is_refused():
    queue = Queue()
    os.pwrite(queue._attachment().identify()[1], b"\x63", 8)
    code = """
        import pickle, sys, shm_ring
        try:
            pickle.loads(bytes.fromhex(sys.argv[1])).get()
        except shm_ring.SegmentError as error:
            print(error)
    """
    sent = pickle.dumps(queue)
    assert "layout version 99" in run(python(code, sent.hex())).stdout
    pickle.loads(sent)


@pytest.mark.frees_memory
def test_the_last_close_frees_what_was_never_read():
    queue = Queue()
    watch = os.open(f"/proc/self/fd/{queue._attachment().identify()[1]}", os.O_RDONLY)
    queue.put(bytes(9 * MB))
    queue.close()
    assert os.fstat(watch).st_blocks * 512 < MB and queue.qsize() == 1
    os.close(watch)


@pytest.mark.parametrize(("size", "count"), [(10, 300_000), (MB, 50), (40 * MB, 1)])
@pytest.mark.frees_memory
def test_a_backlog_gives_its_memory_back_as_it_drains(size, count):
    queue, item = Queue(), bytes(size)
    for _ in range(2):
        for _ in range(count):
            queue.put(item)
        peak = memory(queue)
        for left in reversed(range(count)):
            assert queue.get() == item
            assert left != count // 4 or memory(queue) < 0.75 * peak
        assert peak >= size * count and memory(queue) < MB


@pytest.mark.parametrize("end", ["getter waits", "putter exits", "small items follow"])
@pytest.mark.frees_memory
def test_a_stream_keeps_its_pages_until_it_ends(end):
    queue, go = Queue(2), FORK.Semaphore(0)

    def stream():
        for _ in iter(go.acquire, False):
            queue.put(np.ones(3 * MB, np.uint8))
            while go.get_value() == 0 and flag.value:
                if flag.value == 1:
                    return
                queue.put(bytes(9000))

    flag = FORK.RawValue("i")
    with running(stream) as putter:
        wait_until(lambda: (go.release(), queue.get(), time.sleep(0.01), memory(queue))[3] > 3 * MB)
        if end == "getter waits":
            while memory(queue) > MB:
                with pytest.raises(Empty):
                    queue.get(timeout=0.1)
        else:
            flag.value = 1 if end == "putter exits" else 2
            go.release()
            queue.get()
            while flag.value == 2 and memory(queue) > 2 * MB:
                queue.get()
            assert flag.value == 2 or (succeeds(putter) and memory(queue) < MB)


@pytest.mark.parametrize("grown", [2, 30])
@pytest.mark.frees_memory
def test_an_idle_getter_frees_what_a_killed_putter_left(grown):
    queue = Queue()
    for _ in range(3):
        before = memory(queue)
        with running(queue.put, bytes(40 * MB)):
            while memory(queue) < before + grown * MB:
                pass
    wait_until(lambda: (drain(queue), memory(queue))[1] < MB)


def test_a_copy_and_a_kept_bad_item_hold_nothing_once_dropped():
    def use():
        queue = Queue()
        queue.put_many([1, Call(int, "x")])
        assert copy.copy(queue).get_many(2) == [1]

    before = files()
    use()
    assert files() <= before


def test_a_small_dev_shm_limits_nothing():
    code = """
        import resource, shm_ring
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        queues = [shm_ring.Queue() for _ in range(1000)]
        for number, queue in enumerate(queues):
            queue.put(number)
        assert [queue.get() for queue in queues] == list(range(1000))
        queue.put_many([bytes(20 << 20)] * 2)
        assert len(queue.get()) == 20 << 20
    """
    run([*with_dev_shm("1m"), *python(code)])


@pytest.mark.parametrize("limit", ["RLIMIT_FSIZE", "RLIMIT_AS", "RLIMIT_NOFILE"])
def test_when_the_system_refuses_put_raises_and_the_rest_is_delivered(limit):
    code = """
        import os, resource, sys, psutil, shm_ring
        queue, name, sent = shm_ring.Queue(), sys.argv[1], 0
        queue.put(b"first")
        if os.fork():
            sys.exit(os.wait()[1] != 0)
        room = {"RLIMIT_NOFILE": 0, "RLIMIT_FSIZE": 12 << 20}
        room["RLIMIT_AS"] = psutil.Process().memory_info().vms + (24 << 20)
        limit, items = getattr(resource, name), [bytes(100_000)] * 20 + [bytes(30 << 20)]
        before = resource.getrlimit(limit)
        resource.setrlimit(limit, (room[name] + (32 << 20) * (name == "RLIMIT_AS"), before[1]))
        try:
            for item in items:
                queue.put(item)
                sent += 1
        except shm_ring.SegmentError:
            assert queue.qsize() == 1 + sent
        else:
            sys.exit("nothing was refused")
        assert queue.get_many(99) == [b"first", *items[:sent]]
        resource.setrlimit(limit, before)
        queue.put(items[-1])
        assert queue.get() == items[-1]
    """
    run(python(code, limit))


@pytest.mark.frees_memory
def test_putters_that_come_and_die_reuse_a_few_lanes():
    queue = Queue()
    for number in range(60):
        if not (pid := os.fork()):
            queue.put(number)
            os._exit(0)
        os.waitpid(pid, 0)
    assert memory(queue) < 60 * 4096 // 2 and drain(queue) == list(range(60))


def test_the_putter_past_the_limit_is_refused_until_one_leaves():
    """Each putter here has an attachment of its own, as a process would."""
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 5000:
        pytest.skip("this needs 5,000 descriptors")
    queue, putters = Queue(), [_core.Queue() for _ in range(4096)]
    identity, descriptor = queue._attachment().identify()
    for number, putter in enumerate(putters):
        putter._bind(_core.adopt_queue(os.dup(descriptor), identity, data))
        putter.put(number)
    with pytest.raises(NoSeat, match="4096 processes"):
        queue.put(4096)
    putters[7].close()
    queue.put(4096)
    assert drain(queue) == list(range(4097))
