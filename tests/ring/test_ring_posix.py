"""A segment is plain POSIX shared memory, as another program sees it."""

import mmap

import pytest

import shm_ring


def test_posix_ipc_opens_a_segment_and_finds_a_message_there():
    posix_ipc = pytest.importorskip("posix_ipc")
    with shm_ring.Ring(bytes) as ring:
        ring.producer().put(b"a message in plain sight")
        name = f"/shm_ring.{ring.name}"
        memory = posix_ipc.SharedMemory(name, read_only=True)
        with mmap.mmap(memory.fd, memory.size, prot=mmap.PROT_READ) as view:
            memory.close_fd()
            assert view[:8] == b"shm_ring" and int.from_bytes(view[8:12], "little") == 3
            assert view.find(b"a message in plain sight") > 0
        assert ring.consumer().get() == b"a message in plain sight"
    with pytest.raises(posix_ipc.ExistentialError):
        posix_ipc.SharedMemory(name)
