"""`reserve`, `borrow` and `out=`: the calls that work in place."""

import collections
import copy
import gc
import tracemalloc

import numpy as np
import pytest
from ring_records import Step, assert_same

from shm_ring import Closed, Empty, Full, Ring, SpecError

from support import alone


@pytest.fixture
def ends():
    example = {"obs": np.zeros(3, np.float32), "more": {"done": False, "pair": (0, 0)}}
    with Ring(example, capacity=1) as ring, ring.producer() as out, ring.consumer() as inp:
        yield out, inp


RECORD = {"obs": np.array([1, 2, 3], np.float32), "more": {"done": True, "pair": (4, 5)}}


def test_assigning_to_a_key_writes_through(ends):
    out, inp = ends
    with out.reserve() as slot:
        slot["obs"] = [0, 1, 2]
        slot["obs"] += 1
        slot["more"]["done"] = True
        slot["more"].update(pair=(4, 5))
        with pytest.raises(KeyError):
            slot["typo"] = 0
    assert_same(inp.get(), RECORD)


def test_a_whole_record_can_be_assigned_to_a_slot_and_copied_from_it(ends):
    out, inp = ends
    with out.reserve() as slot:
        slot[...] = RECORD
        kept = copy.deepcopy(slot)
    assert_same(inp.get(), RECORD)
    assert_same(kept, RECORD)


def test_a_slot_is_published_at_the_end_of_its_block_and_is_not_cleared(ends):
    out, inp = ends
    out.put(RECORD)
    inp.get()
    with out.reserve(), pytest.raises(Empty):
        inp.get(timeout=0)
    assert_same(inp.get(), RECORD)


def test_cancel_holds_for_one_block_only(ends):
    out, inp = ends
    loan = out.reserve()
    with loan:
        out.cancel()
    with pytest.raises(Empty):
        inp.get(timeout=0)
    with pytest.raises(RuntimeError, match="inside a reserve"):
        out.cancel()
    with loan:
        pass
    inp.get(timeout=0)


def test_a_loan_that_is_dropped_publishes_nothing(ends):
    out, inp = ends
    out.reserve().__enter__()
    out.put(RECORD, timeout=0)
    assert_same(inp.get(), RECORD)


def test_a_borrowed_record_is_read_only_and_holds_its_slot(ends):
    out, inp = ends
    out.put(RECORD)
    with inp.borrow() as lent:
        with pytest.raises(ValueError, match="read-only"):
            lent["obs"][0] = 0
        with pytest.raises(ValueError, match="WRITEABLE"):
            lent["obs"].flags.writeable = True
        with pytest.raises(Full):
            out.put(RECORD, timeout=0)
    out.put({**RECORD, "obs": [7, 8, 9]}, timeout=0)
    assert lent["obs"].tolist() == [7, 8, 9]


def test_other_calls_inside_a_loan_raise(ends):
    out, inp = ends
    with out.reserve() as slot:
        slot[...] = RECORD
        for call in (lambda: out.put(RECORD), lambda: out.put_many([]), out.reserve().__enter__):
            with pytest.raises(RuntimeError, match="has lent a slot"):
                call()
    with inp.borrow() as lent:
        for call in (inp.get, lambda: inp.get_many(1), inp.borrow().__enter__, inp.__next__):
            with pytest.raises(RuntimeError, match="has lent a slot"):
                call()
        assert_same(lent, RECORD)


@pytest.mark.parametrize("end", ["close", "finish"])
def test_a_slot_that_can_no_longer_be_published_says_so(end):
    with Ring(0) as ring:
        out = ring.producer()
        with pytest.raises(Closed), out.reserve() as slot:
            out.close() if end == "close" else ring.finish()
            slot[...] = 1
        ring.finish()
        assert list(ring.consumer()) == []


def test_a_view_outlives_every_handle():
    with Ring(np.zeros(3)) as ring, ring.producer() as out, out.reserve() as slot:
        slot[...] = 7
    del ring, out
    gc.collect()
    assert slot.tolist() == [7, 7, 7]


def test_what_each_kind_of_ring_lends():
    with Ring(0) as records, Ring(bytes, capacity=8) as messages, Ring(object) as objects:
        for loan, error, text in [
            (records.producer().reserve(8), TypeError, "nbytes"),
            (messages.producer().reserve(), TypeError, "nbytes"),
            (objects.producer().reserve(), TypeError, "objects"),
            (objects.consumer().borrow(), TypeError, "objects"),
        ]:
            with pytest.raises(error, match=text), loan:
                pass
    with Ring(bytes, capacity=8) as ring, pytest.raises(SpecError, match="never fit"):
        ring.producer().reserve(9).__enter__()


@alone
def test_get_into_a_record_allocates_no_arrays():
    frame = {"image": np.ones(1 << 20, np.uint8), "reward": np.ones(())}
    with Ring(frame, capacity=1) as ring, ring.producer() as out, ring.consumer() as inp:
        target = {key: np.zeros_like(field) for key, field in frame.items()}
        out.put(frame)
        tracemalloc.start()
        try:
            got = inp.get(out=target)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert got is target
    assert_same(target, frame)
    assert peak < 1000


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_the_scalars_of_an_earlier_result_are_replaced(ends, kind):
    out, inp = ends
    target = kind(obs=np.zeros(3, np.float32), more=kind(done=np.False_, pair=(0, 0)))
    obs = target["obs"]
    out.put(RECORD)
    assert inp.get(out=target) is target
    assert target["obs"] is obs
    assert_same({"obs": obs, "more": dict(target["more"])}, RECORD)


def test_cpu_tensors_can_be_filled():
    torch = pytest.importorskip("torch")
    record = {"obs": np.array([1, 2], np.float32), "reward": np.float32(3), "step": np.int64(4)}
    with Ring(record) as ring, ring.consumer() as inp:
        ring.producer().put_many([record] * 2)
        obs, reward = torch.zeros(2), torch.zeros(())
        got = inp.get(out={"obs": obs, "reward": reward, "step": 0})
        assert got["obs"] is obs and got["reward"] is reward
        assert (obs.tolist(), reward.item(), got["step"]) == ([1, 2], 3, 4)
        rows = {"obs": torch.zeros(1, 2), "reward": torch.zeros(1), "step": torch.zeros(1).long()}
        inp.get_many(1, out=rows)
        assert [column.tolist() for column in rows.values()] == [[[1, 2]], [3], [4]]
        for bad in (obs.double(), obs.bfloat16(), obs.to("meta"), obs.clone().requires_grad_()):
            with pytest.raises(SpecError, match="out= field 'obs'"):
                inp.get(out={**got, "obs": bad}, timeout=0)


def test_a_named_tuple_to_fill_must_have_its_fields_in_order():
    swapped = collections.namedtuple("Swapped", "reward obs")(0.0, np.zeros(2))
    with Ring(Step(np.zeros(2), 0.0)) as ring:
        ring.producer().put(([1, 2], 3))
        inp = ring.consumer()
        with pytest.raises(SpecError, match="out="):
            inp.get(out=swapped)
        assert_same(inp.get(out=Step(np.zeros(2), 0.0)), Step(np.array([1.0, 2.0]), 3.0))


def test_get_many_returns_the_rows_that_it_filled():
    with Ring(0) as ring:
        ring.producer().put_many([1, 2])
        target = np.full(4, -1)
        got = ring.consumer().get_many(3, out=target)
    assert (got.tolist(), target.tolist()) == ([1, 2], [1, 2, -1, -1])
    assert got.base is target


def test_a_bad_out_is_refused_before_any_wait():
    frozen = np.zeros(3)
    frozen.flags.writeable = False
    with Ring(np.zeros(3)) as ring, ring.consumer() as inp:
        for bad in (
            np.zeros(4),
            np.zeros(3, "f4"),
            np.zeros(3, ">f8"),
            np.zeros(6)[::2],
            frozen,
            [],
        ):
            with pytest.raises(SpecError, match="out="):
                inp.get(out=bad, timeout=0)
        for bad in (np.zeros(3), np.zeros((1, 3))):
            with pytest.raises(SpecError, match="out="):
                inp.get_many(2, out=bad, timeout=0)
    with Ring(bytes) as ring, ring.consumer() as inp:
        for bad in (b"frozen", frozen, np.zeros(6)[::2], np.array([None]), []):
            with pytest.raises(TypeError, match="out="):
                inp.get(out=bad, timeout=0)
    with Ring(object) as ring, pytest.raises(TypeError, match="out="):
        ring.consumer().get(out=bytearray(8), timeout=0)


def test_a_message_too_long_for_out_stays_in_the_ring():
    with Ring(bytes) as ring, ring.consumer() as inp:
        ring.producer().put(b"abcd")
        with pytest.raises(SpecError, match="out= has 3 bytes"):
            inp.get(out=bytearray(3))
        target = np.zeros((2, 3), np.uint8)
        assert inp.get(out=target) == b"abcd"
        assert target.tobytes() == b"abcd\0\0"
