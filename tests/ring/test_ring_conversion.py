"""What goes into which field, and what SpecError says of the rest."""

import re
from fractions import Fraction

import numpy as np
import pytest
from ring_records import DTYPES, Step, assert_same

from shm_ring import Empty, Ring, SpecError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

EDGES = sorted(
    {
        sign * (2**power + step)
        for power in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64, 70, 127, 128)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    }
)


def exact(scalar):
    real = scalar.real
    return int(real) if real.dtype.kind != "f" else Fraction(*real.as_integer_ratio())


def holds(dtype, number):
    if dtype.kind in "fc":
        with np.errstate(all="ignore"):
            nearest = np.finfo(dtype).dtype.type(np.longdouble(str(number)))
        return bool(np.isfinite(nearest)) and exact(nearest) == number
    return (
        number in (0, 1)
        if dtype.kind == "b"
        else np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_integer_goes_into_exactly_the_types_that_hold_it(dtype):
    with Ring(np.zeros((), dtype)) as ring:
        out, inp = ring.producer(), ring.consumer()
        for number in EDGES:
            typed = [
                kind(number) for kind in (np.int64, np.uint64) if holds(np.dtype(kind), number)
            ]
            for value in (number, *typed):
                if holds(dtype, number):
                    out.put(value)
                    out.put_many([0, value])
                    assert [exact(got) for got in inp.get_many(3)] == [number, 0, number]
                else:
                    with pytest.raises(SpecError, match=f"expected {dtype}, got .* cannot hold"):
                        out.put(value)
                    with pytest.raises(SpecError):
                        out.put_many([0, value])


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        (np.float32, 0.1, 0.1),
        (np.float32, np.array([0.1, np.nan, -np.inf]), [0.1, np.nan, -np.inf]),
        (np.float32, np.array([0.1, 0.2, 0.3])[::2], [0.1, 0.3]),
        (np.float32, np.array([0.1], ">f8"), [0.1]),
        (np.float32, [1e300, 1], [np.inf, 1]),
        (np.float32, np.array([1e300]), [np.inf]),
        (np.float16, [0.1, True], [0.1, 1]),
        (np.float64, np.float32(0.5), 0.5),
        (np.float64, [2**70, 0.5], [2.0**70, 0.5]),
        (np.complex64, [0.5, 1j], [0.5, 1j]),
        (np.complex128, [2**70, 1j], [2.0**70, 1j]),
        (np.int8, [3.0, -128.0], [3, -128]),
        (np.int8, np.True_, 1),
        (np.int64, [2**53 + 1, 1.0], [2**53 + 1, 1]),
        (np.uint64, [np.uint64(2**64 - 1), np.int64(1)], [2**64 - 1, 1]),
        (np.bool_, [0, 1], [False, True]),
        (np.int16, range(3), [0, 1, 2]),
        (np.int16, ((1, 2), [3, 4]), [[1, 2], [3, 4]]),
    ],
)
def test_what_is_converted(dtype, value, expected):
    expected = np.array(expected, dtype)
    with Ring(expected) as ring:
        ring.producer().put(value)
        assert_same(ring.consumer().get(), expected)


EXAMPLE = {
    "camera": {"rgb": np.zeros((2, 2, 3), np.uint8)},
    "step": Step(np.zeros(2, np.float32), 0.0),
    "action": 0,
}


def changed(**fields):
    return {**EXAMPLE, **fields}


REFUSED = [
    (
        changed(camera={"rgb": np.zeros((3, 2, 2), np.uint8)}),
        "field 'camera.rgb': expected uint8 (2, 2, 3), got uint8 (3, 2, 2)",
    ),
    (changed(camera={"rgb": 0}), "field 'camera.rgb': expected uint8 (2, 2, 3), got int64 ()"),
    (changed(camera={"rgb": np.full((2, 2, 3), 256)}), "'camera.rgb': expected uint8, got 256"),
    (changed(camera={"rgb": np.full((2, 2, 3), -1)}), "'camera.rgb': expected uint8, got -1"),
    (changed(camera={}), "field 'camera.rgb' is missing: expected keys ['rgb'], got []"),
    (
        changed(camera={"bgr": 0}),
        "field 'camera.rgb' is missing: expected keys ['rgb'], got ['bgr']",
    ),
    (changed(extra=0), "field 'extra' is not in the example"),
    (changed(camera=0), "field 'camera': expected a dict with keys ['rgb'], got int"),
    (changed(step=([0, 0],)), "field 'step': expected a tuple of 2, got tuple of 1"),
    (changed(step=([0], 0)), "field 'step.obs': expected float32 (2,), got int64 (1,)"),
    (changed(step=([[0.0, 0.0]], 0)), "got float64 (1, 2): leave out the batch axis"),
    (changed(step=([0, [0]], 0)), "field 'step.obs': expected an array of numbers"),
    (changed(step=([10**400, 0.5], 0)), "field 'step.obs': expected float32, got 1000"),
    (changed(step=([0, 0], 1j)), "field 'step.reward': expected float64, got complex128"),
    (changed(step=([2**70, 1j], 0)), "field 'step.obs': expected float32, got "),
    (changed(action=[1]), "field 'action': expected int64 (), got int64 (1,)"),
    (changed(action=0.5), "field 'action': expected int64, got 0.5"),
    (changed(action=np.nan), "field 'action': expected int64, got nan"),
    (changed(action=2.0**63), "field 'action': expected int64, got 9223372036854775808"),
    (changed(action=10**5000), "field 'action': expected int64, got "),
    (changed(action="1"), "field 'action': expected numbers, got '1'"),
    (changed(action=None), "field 'action': expected numbers, got None"),
    (changed(action=np.array(1, object)), "field 'action': expected numbers"),
    (changed(action=np.timedelta64(1, "s")), "field 'action': expected numbers"),
    (None, "record: expected a dict with keys ['camera', 'step', 'action'], got NoneType"),
]


@pytest.mark.parametrize(("record", "text"), REFUSED, ids=range(len(REFUSED)))
def test_what_is_refused_and_how(record, text):
    with Ring(EXAMPLE) as ring:
        out, inp = ring.producer(), ring.consumer()
        with pytest.raises(SpecError, match=re.escape(text)):
            out.put(record)
        with pytest.raises(SpecError, match=re.escape(text)):
            out.put_many([EXAMPLE, record])
        with pytest.raises(Empty):
            inp.get(timeout=0)
        out.put(EXAMPLE)
        assert_same(inp.get(), EXAMPLE)


def test_put_many_needs_one_leading_axis():
    with Ring({"a": 0, "b": np.zeros(2)}) as ring:
        out = ring.producer()
        with pytest.raises(SpecError, match=re.escape("'a': expected int64 (n,), got int64 ()")):
            out.put_many({"a": 0, "b": np.zeros(2)})
        with pytest.raises(SpecError, match=re.escape("(3, 2), got float64 (1, 2)")):
            out.put_many({"a": [1, 2, 3], "b": np.zeros((1, 2))})
        assert out.put_many([]) == out.put_many({"a": [], "b": []}) == 0


def test_a_list_of_arrays_is_the_columns_of_a_tuple_and_a_list_of_tuples_its_rows():
    with Ring((0, 0)) as ring:
        out, inp = ring.producer(), ring.consumer()
        for records in ([np.array([1, 2]), np.array([3, 4])], [(1, 3), (2, 4)]):
            assert out.put_many(records) == 2
            assert_same(inp.get_many(2), ([1, 2], [3, 4]))


@pytest.mark.parametrize("message", ["text", 5, None, [1], np.array([None]), np.zeros(1, "M8[s]")])
def test_a_bytes_ring_takes_only_bytes(message):
    with Ring(bytes) as ring:
        out = ring.producer()
        with pytest.raises(SpecError, match="expected a bytes-like message"):
            out.put(message)
        with pytest.raises(SpecError, match="expected a bytes-like message"):
            out.put_many([b"fine", message])
        with pytest.raises(Empty):
            ring.consumer().get(timeout=0)


@pytest.mark.parametrize("kind", [bytes, object])
@pytest.mark.parametrize("one", [b"ab", "ab", bytearray(2), memoryview(b"ab"), {b"key": b"value"}])
def test_put_many_does_not_take_one_message_apart(kind, one):
    with Ring(kind) as ring, pytest.raises(SpecError, match="a list of messages"):
        ring.producer().put_many(one)


HIDDEN = np.ma.masked_less([1.0, -1.0], 0)


@pytest.mark.parametrize(
    "value",
    [np.ma.stack([HIDDEN] * 2), [HIDDEN] * 2, [[1, 2], (3, np.ma.masked)]],
    ids=["array", "list of arrays", "constant in lists"],
)
def test_a_mask_is_never_dropped(value):
    with Ring({"obs": np.zeros((2, 2))}) as ring, ring.producer() as out, ring.consumer() as inp:

        def reserve(record):
            with out.reserve() as slot:
                slot[...] = record

        for send in (out.put, lambda record: out.put_many([record]), reserve):
            with pytest.raises(SpecError, match=r"'obs'.*mask"):
                send({"obs": value})
        out.put({"obs": np.ma.array(np.eye(2), mask=False)})
        assert inp.get_many(9)["obs"].tolist() == [np.eye(2).tolist()]


def test_a_bytes_ring_drops_no_mask():
    with Ring(bytes) as ring, pytest.raises(SpecError, match="MaskedArray"):
        ring.producer().put(HIDDEN)
