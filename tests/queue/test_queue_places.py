"""Queues on a system that frees no part of a file, and in processes that change their user."""

import os
import pickle

import pytest

from shm_ring import Queue, SegmentError
from shm_ring._queue import outbox

from support import FORK, PATIENCE, ROOT, alone, python, run, running, succeeds

NOBODY = 65534
NO_HOLES = """
    #include <errno.h>
    int fallocate(void) { errno = EOPNOTSUPP; return -1; }
    int fallocate64(void) { return fallocate(); }
"""


def test_bursts_do_not_grow_a_queue_whose_memory_cannot_be_freed(tmp_path):
    """gVisor answers so. What a queue has been given is then what it takes."""
    code = """
        import os, shm_ring, support
        queue = shm_ring.Queue()

        def size():
            return os.fstat(queue._attachment().identify()[1]).st_size

        def send(items):
            queue.put_many(items)
            queue.close()

        def burst():
            for items in [bytes(100_000)] * 200, [bytes(9 << 20)], [bytes(3000)] * 3000:
                with support.running(send, items) as sender:
                    assert support.succeeds(sender)
                assert [queue.get() for _ in items] == items

        for _ in range(3):
            burst()
        before = size()
        for _ in range(4):
            burst()
        assert size() <= before and before < 4 * 20_000_000, (before, size())
    """
    shim = tmp_path / "no_holes.so"
    run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=NO_HOLES)
    run(python(code), env=os.environ | {"LD_PRELOAD": str(shim)}, cwd=ROOT / "tests")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change its user")
@pytest.mark.parametrize("sender_too", [True, False])
@alone
def test_a_queue_is_passed_on_after_setuid(sender_too):
    def answer():
        os.setuid(NOBODY)
        for replies in iter(requests.get, None):
            replies.put("reply")

    requests = Queue()
    with running(answer) as server:
        if sender_too:
            os.setuid(NOBODY)
        for _ in range(3):
            requests.put(replies := Queue())
            assert replies.get(timeout=PATIENCE) == "reply"
        requests.put(None)
        assert succeeds(server)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can change its user")
def test_the_sender_gives_a_queue_to_nobody_who_lacks_the_secret():
    def try_it():
        os.setuid(NOBODY)
        with pytest.raises(SegmentError, match="gone"):
            pickle.loads(near.recv_bytes()).qsize()

    near, far = FORK.Pipe()
    with running(try_it) as stranger:
        sent = pickle.dumps(Queue())
        (secret,) = (key for key in outbox._kept if key in sent)
        far.send_bytes(sent.replace(secret, bytes(len(secret))))
        assert succeeds(stranger)
    pickle.loads(sent)
