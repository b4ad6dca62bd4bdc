"""A JAX model whose weights are a pytree, as `docs/services.md` describes it.

JAX is imported inside functions, so that `make test` can collect this file without it.
"""

from typing import Any, NamedTuple

import numpy as np
import pytest

from shm_ring import SpecError, serve

from support import PATIENCE

pytestmark = [pytest.mark.models, pytest.mark.timeout(300)]
SIZES = [1, 4, 16]


class Layer(NamedTuple):
    weight: Any
    bias: Any


def new_weights(seed):
    import jax

    first, second, third = jax.random.split(jax.random.key(seed), 3)
    layers = [
        Layer(jax.random.normal(first, (8, 32)), jax.device_put(np.ones(32), jax.devices()[0])),
        Layer(jax.random.normal(second, (32, 3)), None),
    ]
    return {
        "layers": layers,
        "scale": jax.random.uniform(third, (3,), "bfloat16"),
        "shift": seed / 2,
        "weakly typed": jax.numpy.full(3, seed / 4),
    }


def forward(weights, x):
    import jax

    hidden, last = weights["layers"]
    logits = jax.nn.tanh(x @ hidden.weight + hidden.bias) @ last.weight
    logits = logits * weights["scale"] + weights["shift"] + weights["weakly typed"]
    return {"logits": logits, "best": logits.argmax(1)}


class Model:
    def __init__(self, log):
        import jax

        def note_compilation(event, seconds, **details):
            if event.endswith("backend_compile_duration"):
                with open(log, "a") as file:
                    print(details["fun_name"], file=file)

        self.weights, self.forward = new_weights(0), jax.jit(forward)
        jax.monitoring.register_event_duration_secs_listener(note_compilation)

    def __call__(self, x):
        return self.forward(self.weights, x)

    def state_dict(self):
        return self.weights

    def load_state_dict(self, weights):
        import jax

        assert jax.tree.map(type, weights) == jax.tree.map(type, self.weights)
        self.weights = weights


def assert_answers_as(weights, client):
    for count in 1, 3, 7, 40:
        requests = np.random.default_rng(count).normal(size=(count, 8)).astype(np.float32)
        replies = [each.result(timeout=PATIENCE) for each in list(map(client.submit, requests))]
        for request, reply in zip(requests, replies, strict=True):
            alone = forward(weights, request[None])
            np.testing.assert_allclose(reply["logits"], alone["logits"][0], atol=1e-4)
            assert reply["best"] == alone["best"][0]


def test_it_compiles_once_for_each_batch_size_however_often_it_is_updated(tmp_path):
    log = tmp_path / "compiled"
    options = {"example": np.zeros(8, np.float32), "backend": "numpy", "batch_sizes": SIZES}
    with serve(factory=lambda _: Model(log), **options) as server:
        client = server.client()
        assert log.read_text().count("forward") == len(SIZES)
        assert_answers_as(new_weights(0), client)
        for version in 1, 2, 3:
            assert server.update(new_weights(version)) == version
            assert_answers_as(new_weights(version), client)
            assert client.version == version
        with pytest.raises(SpecError, match=r"layers\.0\.bias"):
            server.update({"layers": [{"bias": np.ones(3, np.float32)}]}, strict=False)
        with pytest.raises(SpecError, match=r"'scale': expected bfloat16 \(3,\)"):
            server.update({"scale": new_weights(0)["scale"][:2]}, strict=False)
        server.update({"scale": np.full(3, 2.0)}, strict=False, cast=True)
        assert_answers_as(new_weights(3) | {"scale": 2}, client)
        stats = server.stats()
    assert stats["batching"] == {"": "any"} and set(stats["batch_sizes"]) - set(SIZES)
    assert log.read_text().count("forward") == len(SIZES)


def test_a_jitted_function_is_served_as_it_is_and_takes_jax_arrays():
    import jax

    weights, request = new_weights(0), jax.numpy.arange(8.0)
    model = jax.jit(lambda x: forward(weights, x))
    with serve(model, example=request, backend="numpy", batch_sizes=SIZES) as server:
        assert server.client()(request)["best"] == model(request[None])["best"][0]
        assert_answers_as(weights, server.client())
