"""A `Latest` through the C interface."""

import struct

from c_support import fails, get, opened, put

from shm_ring import Latest, Ring
from shm_ring.capi import ffi, lib


def test_c_and_python_write_and_read_one_value():
    data = ffi.new("int64_t *")
    with Latest(0) as latest, opened(latest, lib.SHM_RING_LATEST) as own:
        assert lib.shm_ring_check(own, lib.SHM_RING_RECORD, b"", b"int64", 0, 8) == 0
        fails(lib.shm_ring_peek(own, data, 8), lib.SHM_RING_TIMEOUT, "no value yet")
        latest.put(1), latest.put(2)
        assert (get(own), lib.shm_ring_version(own)) == (struct.pack("q", 2), 2)
        fails(get(own, timeout=0.01), lib.SHM_RING_TIMEOUT, "no new value")
        assert (lib.shm_ring_peek(own, data, 8), data[0]) == (0, 2)
        fails(put(own, b"short"), lib.SHM_RING_SPEC_ERROR, "8 bytes, got 5")
        assert put(own, struct.pack("q", 3)) == 0
        assert (latest.get(), latest.version) == (3, 3)
        fails(get(own, room=4), lib.SHM_RING_SPEC_ERROR, "room for 4")
        latest.close()
        assert get(own) == struct.pack("q", 3)
        for status in get(own), lib.shm_ring_peek(own, data, 8), put(own, bytes(8)):
            assert status == lib.SHM_RING_CLOSED


def test_the_wrong_role_or_kind_is_refused():
    def open_as(handle, role):
        return lib.shm_ring_open(handle.name.encode(), role, ffi.new("shm_ring_endpoint **"))

    with Latest(0) as latest, Latest(object) as anything, Ring(0) as ring:
        for role in lib.SHM_RING_PRODUCER, lib.SHM_RING_CONSUMER, lib.SHM_RING_CLIENT:
            fails(open_as(latest, role), lib.SHM_RING_MISUSE, "is a Latest, not a")
        fails(open_as(ring, lib.SHM_RING_LATEST), lib.SHM_RING_MISUSE, "is a ring, not a Latest")
        fails(open_as(anything, lib.SHM_RING_LATEST), lib.SHM_RING_SPEC_ERROR, "Python object")
