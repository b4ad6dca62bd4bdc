"""`batch_sizes=`, `batch_timeout=`, `threads=None`, and weights that nest."""

import collections
import dataclasses
import time

import numpy as np
import pytest

from shm_ring import PeerDied, Ragged, RemoteError, SpecError, serve
from shm_ring.serving.batcher._thread_tuner import ThreadTuner


def results(client, requests):
    return [pending.result() for pending in [client.submit(each) for each in requests]]


@pytest.mark.parametrize("sizes", [(1, 4, 16), [8], np.array([32, 5])])
def test_the_model_sees_only_the_batch_sizes_and_each_of_them_at_the_start(sizes, tmp_path):
    def model(x):
        with open(tmp_path / "seen", "a") as seen:
            print(len(x), file=seen)
        return 2 * x

    def seen():
        return set(map(int, (tmp_path / "seen").read_text().split()))

    options = {"backend": "numpy", "in_process": True, "rows": 3}
    with serve(model, example=0.0, batch_sizes=sizes, **options) as server:
        assert seen() == set(sizes)
        requests = [np.arange(i % 4) + i for i in range(60)]
        for request, reply in zip(requests, results(server.client(), requests), strict=True):
            assert reply.tolist() == (2 * request).tolist()
        assert server.stats()["batching"] == {"": "any"}
    assert seen() == set(sizes)


def test_padding_leaves_state_and_text_as_they_are():
    def model(text, state):
        assert len(text) == len(state) == 4
        total = state + np.array([len(each) for each in text])
        return total, total

    options = {"backend": "numpy", "in_process": True, "batch_sizes": [4]}
    with serve(model, example=Ragged(str, max=64), state=0, **options) as server:
        one, other = server.client(), server.client()
        assert [one("ab"), other("c"), one("def"), other("")] == [2, 1, 5, 1]


def test_a_model_that_mixes_its_rows_is_never_answered_from_a_padded_batch(caplog):
    options = {"backend": "numpy", "in_process": True, "batch_sizes": [4, 8]}
    with serve(lambda x: x + x.sum(0), example=0.0, **options) as server:
        assert results(server.client(), [1, 2, 3]) == [2, 4, 6]
    assert "not padded" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sizes": 4}, "list of integers"),
        ({"batch_sizes": []}, "at least one"),
        ({"batch_sizes": [0]}, "from 1"),
        ({"batch_sizes": [2], "rows": 3}, "never split"),
        ({"batch_sizes": [2], "max_batch": 3}, "largest of batch_sizes"),
        ({"batch_timeout": 0}, "more than 0"),
        ({"batch_timeout": 1, "in_process": True}, "in_process"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        serve(np.negative, example=0, backend="numpy", **options)


def hangs_on_minus_one(x):
    time.sleep(1000 if (x == -1).any() else 0.01)
    return x + 1


HANGING = {"example": 0, "backend": "numpy", "check_batching": False, "batch_timeout": 0.5}


def test_a_hung_batch_ends_the_server_but_an_idle_one_lives():
    with serve(lambda x: time.sleep(x.max()) or x, **HANGING) as server:
        assert server.client()(0) == 0
        time.sleep(0.7)
        assert server.client()(0) == 0
        with pytest.raises(PeerDied, match=r"batch_timeout=0\.5"):
            server.client()(1000)


def test_with_restarts_a_hung_batch_fails_only_the_request_at_fault():
    with serve(hangs_on_minus_one, restart=True, **HANGING) as server:
        client = server.client()
        pendings = {number: client.submit(number) for number in range(-4, 4)}
        with pytest.raises(RemoteError, match="died on this request"):
            pendings.pop(-1).result()
        assert all(pending.result() == number + 1 for number, pending in pendings.items())


def tuned(most, seconds_for, batches, without_a_core=0.0):
    """Return the threads of each batch, for a model whose rows take so long."""
    threads, used, untimed = [1], [], 0
    tuner = ThreadTuner(most, threads.append)
    for batch in range(batches):
        used.append(threads[-1])
        rows = 1 + batch * 7 % 12
        untimed -= 1
        if untimed < 0:
            seconds = rows * seconds_for(threads[-1], batch)
            untimed = tuner.observe(0, rows, seconds + without_a_core, seconds)
    return used


@pytest.mark.parametrize("best", [1, 3, 6, 12])
def test_the_fastest_number_of_threads_gets_nearly_all_batches(best):
    used = tuned(12, lambda threads, _: 0.01 * max(threads / best, best / threads), 5000)
    assert used.count(best) > 0.95 * len(used)


def test_a_small_model_never_gets_more_threads_and_a_change_of_load_is_followed():
    assert set(tuned(8, lambda threads, _: 1e-5 / threads, 500)) == {1}
    used = tuned(2, lambda threads, batch: 0.01 * threads ** (1 if batch < 300 else -1), 3000)
    assert used[:300].count(1) > 250 and used[-1000:].count(2) > 950


def test_a_small_model_gets_no_trial_for_a_slow_batch_or_for_the_loss_of_its_core():
    assert set(tuned(2, lambda _, batch: 1e-5 if batch % 3 else 0.01, 500)) == {1}
    assert set(tuned(2, lambda *_: 1e-5, 500, without_a_core=0.004)) == {1}


def test_the_batches_that_a_change_of_threads_slows_are_not_counted():
    threads, built, used, untimed = [1], set(), [], 0

    def set_threads(count):
        threads.append(count)
        built.clear()

    tuner = ThreadTuner(2, set_threads)
    for rows in [1, 3] * 100:
        seconds = rows * 0.1 / threads[-1] ** 0.5 + (0 if rows in built else 1)
        built.add(rows)
        used.append(threads[-1])
        if (untimed := untimed - 1) < 0:
            untimed = tuner.observe(0, rows, seconds, seconds)
    assert used[30:50] == [2] * 20 and used.count(2) > 150


Layer = collections.namedtuple("Layer", "w b")


@dataclasses.dataclass(frozen=True)
class Head:
    scale: np.ndarray


class Nested:
    def __init__(self, factor=1.0):
        layers = [Layer(np.full(2, factor), np.zeros(2)), Layer(np.ones(2), np.ones(2))]
        self.tree = {"layers": layers, "head": Head(np.array(factor)), "labels": ["a", "b"]}

    def state_dict(self):
        return self.tree

    def load_state_dict(self, tree):
        self.tree = tree

    def __call__(self, x):
        for layer in self.tree["layers"]:
            x = x * layer.w + layer.b
        return x * self.tree["head"].scale + len(self.tree["labels"])


def test_weights_may_nest_and_the_model_gets_them_in_its_own_types():
    x = np.array([1.0, 2.0])
    with serve(Nested(), example=x, backend="numpy", in_process=True) as server:
        client = server.client()
        assert server.update(Nested(3.0).tree) == 1
        assert client(x).tolist() == Nested(3.0)(x).tolist()
        server.update({"head": {"scale": 1.0}, "layers.0.w": [1.0, 1.0]}, strict=False)
        assert client(x).tolist() == Nested()(x).tolist()
        with pytest.raises(SpecError, match=r"'layers\.0\.w': expected float64 \(2,\)"):
            server.update({"layers": [{"w": np.ones(3)}]}, strict=False)
        with pytest.raises(SpecError, match="missing"):
            server.update({"head": Head(np.array(2.0))})


def test_each_weight_arrives_as_the_kind_of_value_that_it_replaces():
    class Kinds(Nested):
        def __init__(self):
            self.tree = {"a": 0.5, "b": 1, "c": np.float32(1), "d": [1.0], "e": np.array(1.0)}

        def __call__(self, keys):
            return [self.tree[key] for key in keys]

    new = {"a": 1.5, "b": 2, "c": np.float32(3), "d": [4.0], "e": np.array(5.0)}
    with serve(Kinds(), example=object, backend="numpy", in_process=True) as server:
        server.update(new)
        assert repr({key: server.client()(key) for key in new}) == repr(new)
