"""What is put into a ring of objects is what arrives."""

import collections
import copyreg
import multiprocessing
import os
import pickle
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shm_ring import Consumer, Full, Producer, Ring

from support import python, run, with_dev_shm

Box = collections.namedtuple("Box", "content")  # no subclass is plain, so this goes by pickle
PATHS = pytest.mark.parametrize("wrap", [lambda x: (x,), Box], ids=["plain", "pickled"])


def carried(value, **options):
    with Ring(object, **options) as ring:
        ring.producer().put(value)
        return ring.consumer().get()


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def assert_equal(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert got.flags.writeable or isinstance(sent, np.generic)
        assert got.flags.aligned and got.flags.fnc == sent.flags.fnc
    elif isinstance(sent, dict):
        assert_equal(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_equal(*pair)
    else:
        assert repr(got) == repr(sent)


ARRAYS = arrays.arrays(
    arrays.scalar_dtypes() | arrays.byte_string_dtypes() | arrays.array_dtypes(),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=12),
)
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(codec=None))
    | st.binary()
    | st.integers(1000, 5000).map(bytes)
    | ARRAYS
    | ARRAYS.map(np.transpose)
    | ARRAYS.map(lambda array: array[::2] if array.ndim else array)
    | (arrays.integer_dtypes(endianness="=") | st.just(np.dtype("e"))).flatmap(arrays.from_dtype)
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.tuples(inner, inner)
        | inner.map(Box)
        | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(max_examples=200)
@given(VALUES)
def test_any_value_arrives_equal(value):
    assert_equal(carried(value), value)


@PATHS
@pytest.mark.parametrize("size", [0, 3, 3000])
def test_an_array_is_the_receivers_own_and_writable(wrap, size):
    for array in np.arange(size), np.frombuffer(bytes(size), "u1"), np.broadcast_to(1.0, size):
        (got,) = carried(wrap(array))
        assert_equal(got, array)
        assert not np.shares_memory(got, array)


def test_what_is_unusual_about_an_array_stays():
    masked, objects, tagged = carried(
        [
            np.ma.masked_less([1, 2], 2),
            np.array([None, "a"]),
            np.zeros(1, np.dtype(int, metadata={"unit": "m"})),
        ]
    )
    assert masked.tolist() == [None, 2] and objects.tolist() == [None, "a"]
    assert tagged.dtype.metadata == carried(tagged).dtype.metadata == {"unit": "m"}
    scaled = carried(np.ones(2, np.dtype(float, metadata={"scale": np.zeros(2)})))
    assert scaled.all() and not scaled.dtype.metadata["scale"].any()


@pytest.mark.parametrize("shared", [[], {}, np.zeros(2), np.zeros(999), bytes(2000)], ids=type)
def test_one_object_in_two_places_is_still_one(shared):
    first, (second,) = carried((shared, [shared]))
    assert first is second


def test_cycles_depth_and_length():
    cycle, deep = [], ()
    cycle.append(cycle)
    for _ in range(100):
        deep = (deep,)
    got = carried(cycle)
    assert got[0] is got
    for value in deep, [[i] for i in range(200)], list(range(5000)), "\N{SNOWMAN}" * 2000:
        assert carried(value) == value


@pytest.mark.parametrize(
    "value", [None, [0] * 100, ("ab",) * 9, {1: -(2**39), 2: 2**39, 3: 0.5}, bytes(9000)], ids=type
)
def test_what_fits_as_a_pickle_fits(value):
    assert carried(value, capacity=len(pickle.dumps(value))) == value


def test_reducers_that_are_registered_late_are_used():
    class First: ...

    class Second: ...

    carried(Box(0))
    copyreg.pickle(First, lambda _: (int, (1,)))
    ForkingPickler.register(Second, lambda _: (int, (2,)))
    assert carried([First(), Second()]) == [1, 2]


@pytest.mark.parametrize("method", ["put", "put_many"])
def test_a_put_that_fails_holds_no_descriptor(method):
    end, _ = multiprocessing.Pipe()
    carried(end).close()  # starts multiprocessing's thread for descriptors
    with Ring(object, capacity=4096) as ring, ring.producer() as out:
        out.put(bytes(4040))
        before = descriptors()
        for _ in range(20):
            if method == "put":
                with pytest.raises(Full):
                    out.put(end, timeout=0)
            else:
                assert out.put_many([end, end], timeout=0) == 0
            with pytest.raises(TypeError):
                getattr(out, method)([end, (x for x in ())])
            with pytest.raises(Full):
                out.put([end, bytes(5000)], timeout=0)
        assert descriptors() <= before


def test_many_producers_fit_a_small_dev_shm():
    code = """
        import numpy as np, shm_ring
        for example, count in (object, 64), (bytes, 300), (np.zeros(100), 300):
            with shm_ring.Ring(example, producers=count) as ring:
                ends = [ring.producer() for _ in range(count)]
                for out in ends:
                    out.put(np.zeros(100))
                assert len(ring.consumer().get_many(999)) == count
                del ends, out
    """
    run([*with_dev_shm("64m"), *python(code)])


class TestTensors:
    @pytest.fixture(autouse=True)
    def torch(self):
        return pytest.importorskip("torch")

    @PATHS
    def test_a_tensor_is_taken_at_put_and_left_as_it_was(self, torch, wrap):
        reused = torch.zeros(2)
        with Ring(object) as ring, ring.producer() as out, ring.consumer() as inp:
            before = descriptors()
            for step in range(30):
                out.put(wrap(reused.fill_(step)))
            got = inp.get_many(30)
            assert descriptors() <= before
        assert [tensor[1] for (tensor,) in got] == list(range(30))
        assert not reused.is_shared() and not got[0][0].is_shared()

    @PATHS
    def test_a_shared_tensor_stays_shared(self, torch, wrap):
        shared = torch.zeros(4).share_memory_()
        carried(wrap(shared[1:3]))[0].fill_(5)
        assert shared.tolist() == [0, 5, 5, 0]

    @pytest.mark.filterwarnings("ignore")
    def test_every_kind_of_tensor(self, torch):
        grid = torch.arange(24.0).reshape(1, 2, 3, 4)
        noted = torch.ones(2)
        noted.note = "kept"
        dense = [
            grid,
            grid.mT,
            grid.contiguous(memory_format=torch.channels_last),
            grid[0, 0, 0, 1],
        ]
        dense += [grid.bfloat16(), grid > 3, grid.clone().requires_grad_(), noted]
        dense += [torch.nn.Parameter(grid), torch.nn.Parameter(grid, False)]
        others = [grid[..., ::2], grid[..., :1].expand(1, 2, 3, 9), grid[:0], grid[:0].bfloat16()]
        others += [(grid * 1j).conj(), grid.to_sparse(), grid[0, 0].to_sparse_csr()]
        others += [torch.quantize_per_tensor(grid, 0.5, 0, torch.quint8)]
        for index, sent in enumerate(dense + others):
            got = carried(sent)
            assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
            torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=index < len(dense))
        assert carried(noted).note == "kept" and not grid.is_shared()
        assert carried(grid.to("meta")).is_meta
        with pytest.raises(RuntimeError, match="non-leaf"):
            carried(torch.nn.Parameter(grid) * 2)

    def test_a_module_keeps_its_ties_and_a_view_sends_only_itself(self, torch):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        got = carried(model)
        assert got[1].weight is got[0].weight and not model[0].weight.is_shared()
        assert torch.equal(got(torch.ones(2)), model(torch.ones(2)))
        assert carried(torch.ones(999, 999)[:, 0]).untyped_storage().nbytes() == 999 * 4

    @pytest.mark.parametrize("sizes", [[9000], [10, 9000], [900] * 5, [30] * 80])
    def test_tensors_that_are_larger_than_the_lane_go_by_value_too(self, torch, sizes):
        sent = [torch.ones(size) for size in sizes]
        with Ring(object, capacity=14000) as ring:
            ring.producer().put(sent)
            for tensor in sent:
                assert not tensor.zero_().is_shared()
            assert [tensor.sum() for tensor in ring.consumer().get()] == sizes

    @PATHS
    @pytest.mark.parametrize(
        "views",
        [
            lambda x: (x, x.detach()),
            lambda x: (x[:2], x[2:]),
            lambda x: (x.T, x[1], x[:, 1::2]),
            lambda x: (x[1].view(dtype=x.bool().dtype)[3:], x[1:]),
            lambda x: (x[0].expand(999, -1), x[:0], x.unfold(1, 3, 1)),
        ],
    )
    def test_ties_and_strides_are_as_after_pickling(self, torch, wrap, views):
        sent = views(torch.arange(24.0).reshape(4, 6))
        (got,) = carried(wrap(sent))
        torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=True)
        assert len({tensor.untyped_storage().data_ptr() for tensor in got}) == 1

    def test_views_of_a_large_tensor_send_no_more_than_keeps_their_ties(self, torch):
        table = torch.arange(1e6).reshape(1000, 1000)
        sent = [table[3], table[900], table[900, 5:], table[:500, 0][4:], table[4:500, 7]]
        sent.append(table[10:800, 9:10].expand(-1, 50))
        got = carried(sent)
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert max(tensor.untyped_storage().nbytes() for tensor in got) == 4000
        got[1][5] = -1
        assert got[2][0] == -1
        row, column = carried([table[3], table[:, 7]])
        row[7] = -1
        assert column[3] == -1

    @PATHS
    @pytest.mark.parametrize("size", [0, 4, 9000, 200_000])
    @pytest.mark.parametrize("dtype", ["int64", "bfloat16"])
    def test_a_tensor_can_be_resized_on_both_sides(self, torch, wrap, size, dtype):
        sent = torch.ones(size, dtype=getattr(torch, dtype))
        carried(sent)  # from now on a tensor can be plain
        for tensor in sent, *carried(wrap(sent)):
            assert tensor.resize_(300_000)[:size].eq(1).all()

    def test_a_cuda_tensor_that_is_not_sent_is_withdrawn(self, torch):
        """torch's own reducer runs, on a storage that counts its receivers as a CUDA one does."""
        awaited = []

        class Storage:
            _untyped_storage = SimpleNamespace(device=torch.device("cuda"))
            _weak_ref = torch.UntypedStorage(1)._weak_ref

            def _share_cuda_(self):
                awaited.append((b"counters", len(awaited)))
                return 0, b"memory", 4, 0, *awaited[-1], b"event", False

            def _release_ipc_counter(*counter, device):
                awaited.remove(counter)

        tensor = torch.ones(1, device="meta")
        tensor._typed_storage = Storage
        with Ring(object) as ring, pytest.raises(Exception, match="local object"):
            ring.producer().put(tensor)  # whose reduction names the class above
        assert not awaited and torch.multiprocessing.reductions.shared_cache.pop(b"memory")

    def test_a_tensor_outlives_its_sender(self, torch):
        code = """
            import sys, shm_ring, torch
            shm_ring.Ring.attach(sys.argv[1]).producer().put_many([torch.arange(3)] * 2)
        """
        with Ring(object) as ring:
            run(python(code, ring.name))
            assert [got.tolist() for got in ring.consumer().get_many(2)] == [[0, 1, 2]] * 2


def test_the_handles_take_a_type():
    with Ring[int](object) as ring:
        out = pickle.loads(pickle.dumps(ring.producer()))
        out.put(1)
        assert ring.consumer().get() == 1
    assert Producer[int].__args__ == Consumer[int].__args__ == (int,)
