"""The NumPy back end. The scripts here fail if any of their processes imports torch."""

import os
import textwrap

import numpy as np
import pytest

import shm_ring

from support import PATIENCE, python, run

ROW = np.zeros(4, np.float32)


def threaded(model=None, *, example=ROW, **options):
    return shm_ring.serve(model, example=example, backend="numpy", in_process=True, **options)


@pytest.fixture
def without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('no torch here', name='torch')")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    prologue = "import numpy as np, shm_ring\nrandom = np.random.default_rng(0)\n"

    def run_script(script):
        done = run(
            python(prologue + textwrap.dedent(script)), env=os.environ | {"PYTHONPATH": path}
        )
        assert "Traceback" not in done.stderr

    return run_script


def test_an_onnx_runtime_session(without_torch):
    pytest.importorskip("onnxruntime")
    without_torch("""
        import onnx, onnxruntime
        from onnx import numpy_helper, parser

        graph = parser.parse_model('''
            <ir_version: 9, opset_import: ["" : 17]>
            policy (float[rows, 4] obs) => (float[rows, 3] odds, int64[rows] best) {
                scores = MatMul(obs, weight)
                odds = Softmax(scores)
                best = ArgMax <axis = 1, keepdims = 0> (scores)
            }''')
        weight = random.normal(size=(4, 3)).astype("f4")
        graph.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
        data = graph.SerializeToString()

        def factory(device):
            assert device == "cpu"
            session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
            return lambda obs: session.run(None, {"obs": obs})

        rows, alone = random.normal(size=(40, 4)).astype("f4"), factory("cpu")
        with shm_ring.serve(factory=factory, example=rows[0], backend="numpy") as server:
            client = server.client()
            odds, best = zip(*(pending.result() for pending in list(map(client.submit, rows))))
        np.testing.assert_allclose(odds, alone(rows)[0], rtol=1e-5)
        np.testing.assert_array_equal(best, (rows @ weight).argmax(1))
    """)


def test_a_scikit_learn_pipeline_and_its_methods(without_torch):
    pytest.importorskip("sklearn")
    without_torch("""
        from sklearn import datasets, linear_model, pipeline, preprocessing

        x, y = datasets.load_iris(return_X_y=True)
        steps = preprocessing.StandardScaler(), linear_model.LogisticRegression()
        model = pipeline.make_pipeline(*steps)
        methods = dict.fromkeys(["predict", "predict_proba"], x[0])
        with shm_ring.serve(model.fit(x, y), methods=methods, backend="numpy", rows=150) as server:
            served = server.client().methods
            np.testing.assert_array_equal(served.predict(x), model.predict(x))
            np.testing.assert_allclose(served.predict_proba(x.tolist()), model.predict_proba(x))
    """)


class Affine:
    def __init__(self, gain=1.0):
        self.weights = {"gain": np.full(4, gain, np.float32), "shift": np.zeros(4, np.float32)}

    def state_dict(self):
        return self.weights

    def load_state_dict(self, weights):
        self.weights = weights
        if (weights["gain"] < 0).any():
            raise ValueError("a negative gain")

    def __call__(self, x):
        return x * self.weights["gain"] + self.weights["shift"]


@pytest.mark.parametrize("in_process", [False, True])
def test_updates(in_process):
    mine, options = Affine(), {"backend": "numpy", "in_process": in_process, "device": ["cpu"] * 2}
    with shm_ring.serve(mine, example=ROW, **options) as server:
        clients = server.client(), server.client()
        assert server.update(Affine(3)) == 1
        assert server.update({"shift": [1.0] * 4}, strict=False, cast=True) == 2
        with pytest.raises(shm_ring.RemoteError, match="a negative gain"):
            server.update(Affine(-1))
        for bad in {"gain": ROW}, {"gain": ROW, "shift": ROW[:2]}, {**mine.weights, "more": ROW}:
            with pytest.raises(shm_ring.SpecError):
                server.update(bad)
        assert [(client(ROW + 2)[0], client.version) for client in clients] == [(7, 2)] * 2
    assert mine(ROW + 2)[0] == 2


def test_state_params_rows_and_seed():
    def model(x, state, params):
        assert {type(each) for each in (x, state, params)} == {np.ndarray}
        return (state + x * params, np.random.rand(len(x))), state + x * params

    with threaded(model, example=0.0, state=0.0, params=1.0, rows=2, seed=3) as server:
        client = server.client()
        client.set_params([10, 100])
        assert client([1, 2])[1].tolist() == np.random.RandomState(3).rand(2).tolist()
        client.reset([True, False])
        assert (
            client([1, 1], timeout=PATIENCE)[0].tolist() == client.get_state().tolist() == [10, 300]
        )


def test_what_converts_to_an_array_comes_back_as_one():
    class Frame:
        def __init__(self, values):
            self.values = values

        def __array__(self, dtype=None, copy=None):
            return self.values

    with threaded(lambda x: [Frame(x[:, ::-1]), {"swapped": x.astype(">f8")}]) as server:
        np.testing.assert_equal(
            server.client()([1, 2, 3, 4]), ([4, 3, 2, 1], {"swapped": [1, 2, 3, 4]})
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.astype(object), "its output is an array of object"),
        (lambda x: {"label": np.array(["a"] * len(x))}, "'label' is an array of <U1"),
        (lambda x: list(x), "for 1 rows.*a tuple of 2, got list of 1"),
        (lambda x: np.ma.masked_equal(x, 0), "masked"),
    ],
)
def test_other_outputs_are_refused_at_start_up(model, message):
    with pytest.raises(shm_ring.RemoteError, match=message):
        threaded(model)


def test_threads_limits_the_pools_of_a_batcher_process():
    def model(x):
        return np.full(len(x), int(os.environ["OPENBLAS_NUM_THREADS"]))

    with shm_ring.serve(model, example=0, backend="numpy", threads=3) as server:
        assert server.client()(0) == 3
