"""The exceptions, the public names, and the examples in docstrings."""

import doctest
import errno
import importlib.metadata
import pickle
import queue
import traceback

import pytest

import shm_ring

from support import FORK, PATIENCE, unique_name

ALSO = {
    "Empty": queue.Empty,
    "Full": queue.Full,
    "Timeout": TimeoutError,
    "Closed": EOFError,
    "PeerDied": ConnectionError,
    "RemoteError": RuntimeError,
    "SpecError": ValueError,
    "NoSeat": RuntimeError,
    "Misuse": RuntimeError,
    "SegmentError": OSError,
}


@pytest.mark.parametrize(("name", "base"), ALSO.items())
def test_each_error_has_its_bases_and_survives_pickling(name, base):
    kind = getattr(shm_ring, name)
    twin = pickle.loads(pickle.dumps(kind("what happened")))
    assert type(twin) is kind
    assert isinstance(twin, shm_ring.Error) and isinstance(twin, base)
    assert traceback.format_exception_only(twin) == [f"shm_ring.{name}: what happened\n"]


def test_errors_come_back_from_a_pool():
    with shm_ring.Ring(0) as ring, FORK.Pool(1) as pool:
        with pytest.raises(shm_ring.SegmentError, match="no segment") as caught:
            pool.apply_async(shm_ring.Ring.attach, [unique_name()]).get(PATIENCE)
        assert caught.value.errno == errno.ENOENT
        with pytest.raises(shm_ring.Empty):
            pool.apply_async(shm_ring.Consumer.get, [ring.consumer()], {"timeout": 0}).get(PATIENCE)
        with pytest.raises(RuntimeError, match="cancel") as caught:
            pool.apply_async(shm_ring.Producer.cancel, [ring.producer()]).get(PATIENCE)
        assert isinstance(caught.value, shm_ring.Error)


def test_the_handles_have_no_public_name_beyond_the_contract():
    for kind, names in {
        shm_ring.Ring: "attach close consumer finish name producer",
        shm_ring.Producer: "aput cancel close put put_many reserve",
        shm_ring.Consumer: "aget borrow close get get_many",
        shm_ring.Channel: "attach batcher client close finish name stats",
        shm_ring.Client: "acall close get_state methods reset set_params submit version",
        shm_ring.Pending: "done result",
        shm_ring.Batcher: "close",
        shm_ring.Batch: "fail inputs lengths reply",
    }.items():
        assert [name for name in dir(kind) if not name.startswith("_")] == names.split()
        assert all(getattr(kind, name).__doc__ for name in names.split() if name != "inputs")


@pytest.mark.parametrize(
    "module", ["shm_ring", "shm_ring._transport.ring", "shm_ring._transport.channel"]
)
def test_the_examples_in_docstrings(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted and not results.failed


def test_the_version_is_the_installed_one():
    assert shm_ring.__version__ == importlib.metadata.version("shm-ring")
