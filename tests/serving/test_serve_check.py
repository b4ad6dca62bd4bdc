"""A reply is what the model gives on that request alone, whatever else is in its batch."""

import asyncio
import logging
import os
import secrets
import threading
import time

import numpy as np
import pytest
import torch
from models import CUDA, DEVICES, ROW, assert_close, local, mlp, threaded
from torch import nn
from torch.distributions import Categorical, Normal

import shm_ring
from shm_ring import Args, Ragged

from support import PATIENCE

SEQUENCE = Ragged(ROW, max=32)
TOKENS = Ragged(np.int64(0), max=32)
MASK = Ragged(np.int64(1), max=32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """A function of some layers and the request."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *args, **kwargs):
        return self.function(*self.layers, *args, **kwargs)


def batching(model, example=ROW, **options):
    with threaded(model, example=example, **options) as server:
        return server.stats()["batching"][""]


def together(server, requests):
    """Send the requests in one turn, so that the batcher finds them all waiting."""

    async def ask(client):
        return await asyncio.gather(*(client.acall(each, timeout=PATIENCE) for each in requests))

    with server.client() as client:
        return asyncio.run(ask(client))


def noise(*shape):
    return torch.randn(shape).numpy()


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)


def masked_mean(embedding, tokens, mask):
    return (embedding(tokens) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def in_bfloat16(net, x):
    with torch.autocast("cpu", torch.bfloat16):
        return net(x).float().softmax(1)


def wide():
    return nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, 6))


def route(first, second, x):
    """The experts' shapes depend on the neighbours, and so does their rounding."""
    output, chosen = torch.empty(len(x), 6), x[:, 0] > 0
    output[chosen], output[~chosen] = first(x[chosen]), second(x[~chosen])
    return output


SOUND = {
    "categorical": lambda: (Net(lambda n, x: Categorical(logits=n(x)).sample(), mlp()), ROW),
    "normal": lambda: (Net(lambda n, x: Normal(n(x), n(x).exp()).sample(), mlp()), ROW),
    "argmax": lambda: (Net(lambda n, x: n(x).argmax(1), wide()), ROW),
    "bfloat16": lambda: (Net(lambda n, x: n(x.bfloat16()), wide().bfloat16()), ROW),
    "bfloat16 argmax": lambda: (
        Net(lambda n, x: n(x.bfloat16()).argmax(1), wide().bfloat16()),
        ROW,
    ),
    "autocast inside": lambda: (Net(in_bfloat16, wide()), ROW),
    "three tokens": lambda: (nn.Embedding(3, 4), np.zeros(5, np.int64)),
    "counted from ten": lambda: (Net(lambda e, i: e(i - 10), nn.Embedding(2, 4)), 10),
    "logarithm": lambda: (torch.log, ROW + 1),
    "legal moves": lambda: (
        lambda x, legal: Categorical(logits=x.masked_fill(~legal, -torch.inf)).sample(),
        Args(ROW, np.ones(4, bool)),
    ),
    "masked mean": lambda: (Net(masked_mean, nn.Embedding(20, 4)), Args(TOKENS, MASK)),
    "causal": lambda: (Net(lambda n, x: n(x)[0], nn.GRU(4, 3, batch_first=True)), SEQUENCE),
    "experts": lambda: (Net(route, wide(), wide()), ROW),
    "the time": lambda: (lambda x: x + time.monotonic_ns() % 1000, ROW),
    "the system's dice": lambda: (lambda x: torch.tensor([secrets.randbelow(9) for _ in x]), ROW),
    "text": lambda: (lambda texts: torch.tensor(list(map(len, texts))), Ragged(str, max=99)),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_stays_batched(name, caplog):
    assert batching(*SOUND[name]()) == "any"
    assert not caplog.records


def test_a_numpy_sampler_with_its_own_generator_stays_batched():
    random = np.random.default_rng(0)

    def sample(x):
        return x + random.normal(size=x.shape), (x + random.gumbel(size=x.shape)).argmax(1)

    assert batching(sample, backend="numpy") == "any"


MIXING = {
    "softmax": lambda: Net(lambda n, x: n(x).softmax(0), mlp()),
    "softmax and argmax": lambda: Net(lambda n, x: n(x).softmax(0).argmax(1), mlp()),
    "looks back": lambda: Net(lambda n, x: n(x)[0], nn.GRU(4, 3)),
    "looks ahead": lambda: Net(lambda x: x.flip(0).cumsum(0).flip(0)),
    "scaled by the largest": lambda: Net(lambda x: x / x.abs().max()),
    "by the size": lambda: Net(lambda x: x / len(x)),
    "by the place": lambda: Net(lambda x: x + torch.arange(len(x), device=x.device)[:, None]),
    "one output of two": lambda: Net(lambda x: x + 1e-2 * x.mean()),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_answers_each_request_alone(name, device):
    model, requests = MIXING[name](), list(noise(6, 4))
    with threaded(model, device=device) as server:
        for request, reply in zip(requests, together(server, requests), strict=True):
            assert_close(reply, local(model, request))
        assert server.stats()["batching"] == {"": "alone"}


def test_a_sampler_that_mixes_rows_is_found():
    assert batching(Net(lambda n, x: Categorical(n(x).softmax(0)).sample(), mlp())) == "alone"
    assert batching(lambda x: torch.randn_like(x) + x - x.mean(0)) == "alone"


def test_mixing_through_state_params_integers_or_text_is_found():
    assert batching(lambda x, state: (x, state.roll(1, 0)), state=ROW) == "alone"
    assert batching(lambda x, params: x * params.mean(), params=1.0) == "alone"
    assert batching(lambda tokens: tokens - tokens.min(), np.zeros(3, np.int64)) == "alone"
    assert batching(lambda done: done & done.any().logical_not() | done.all(), False) == "alone"
    longest = Ragged(str, max=99)
    assert batching(lambda t: torch.tensor([max(map(len, t))] * len(t)), longest) == "alone"


def test_the_rows_of_one_request_stay_together():
    with threaded(lambda x: x.softmax(0), example=0.0, rows=4) as server:
        first, second = together(server, [[0.0, 0.0], [5.0, 5.0, 5.0, 5.0]])
    assert first.tolist() == [0.5] * 2 and second.tolist() == [0.25] * 4


PADDED = {
    "mean": lambda: Net(lambda n, x: n(x).mean(1), mlp()),
    "sum": lambda: Net(lambda n, x: n(x).sum(1), mlp()),
    "last item": lambda: Net(lambda x: x[:, -1]),
    "attention": encoder,
}


@pytest.mark.parametrize("name", PADDED)
def test_a_model_with_no_mask_is_batched_by_length(name):
    model, requests = PADDED[name]().eval(), [noise(length, 4) for length in (3, 9, 3, 7, 3)]
    with threaded(model, example=SEQUENCE) as server:
        for request, reply in zip(requests, together(server, requests), strict=True):
            assert_close(reply, local(model, request))
        stats = server.stats()
    assert stats["batching"] == {"": "equal lengths"} and stats["batch_sizes"] == {1: 2, 3: 1}


def test_padding_that_equals_the_example_is_found_and_an_empty_request_gets_none():
    model = Net(lambda embedding, tokens: embedding(tokens).sum(1), nn.Embedding(9, 2))
    with threaded(model, example=TOKENS) as server:
        assert server.stats()["batching"] == {"": "equal lengths"}
        assert server.client()([]).tolist() == [0, 0]


class Two(nn.Module):
    def forward(self, x):
        return x

    def centred(self, x):
        return {"same": x, "centred": x - x.mean(0)}


def test_each_method_has_its_rule_and_the_logger_names_the_output_once(caplog):
    with threaded(Two(), methods={"centred": ROW}, device=["cpu", "cpu"]) as server:
        assert server.stats()["batching"] == {"": "any", "centred": "alone"}
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert "output 'centred' of the method 'centred' depends on the other" in record.message


def test_the_logger_names_a_layer_that_is_known_to_mix(caplog):
    assert batching(nn.BatchNorm1d(2), np.zeros((2, 5), np.float32), eval=False) == "alone"
    assert "a BatchNorm1d takes its statistics from the batch" in caplog.text


def test_the_check_can_be_turned_off():
    seen = []

    def model(x):
        seen.append(bool(x.any()))
        return x.softmax(0)

    assert batching(model, check_batching=False) == "any"
    assert seen and not any(seen), "the model saw more than the example's zeros"


def silent_mixer():
    model = nn.Sequential(nn.Softmax(0), nn.Linear(4, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("harmless_updates", [0, 3])
def test_a_fault_that_a_head_of_zeros_hid_is_found_before_an_update_goes_live(
    device, harmless_updates
):
    model, requests = silent_mixer(), list(noise(4, 4))
    with threaded(model, device=device) as server:
        for _ in range(harmless_updates):
            server.update(model)
        assert server.stats()["batching"] == {"": "any"}
        nn.init.normal_(model[1].weight)
        server.update(model)
        for request, reply in zip(requests, together(server, requests), strict=True):
            assert_close(reply, local(model, request))


def test_a_successor_checks_the_weights_that_it_takes_over():
    model = silent_mixer()
    with shm_ring.serve(model, example=ROW, device="cpu", restart=True) as server:
        nn.init.normal_(model[1].weight)
        server.update(model)
        os.kill(server.pids[0], 9)
        requests = list(noise(3, 4))
        for request, reply in zip(requests, together(server, requests), strict=True):
            assert_close(reply, local(model, request))
        assert server.stats()["batching"] == {"": "alone"}


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_refuse_a_model_or_an_update_that_fails_the_check(device):
    with pytest.raises(shm_ring.RemoteError, match=r"cuda_graphs=True.*depends on padding"):
        threaded(lambda x: x.mean(1), example=SEQUENCE, cuda_graphs=True, device=device)
    model = silent_mixer()
    with threaded(model, cuda_graphs=True, device=device, max_batch=4) as server:
        nn.init.normal_(model[1].weight)
        with pytest.raises(shm_ring.RemoteError, match="depends on the other requests"):
            server.update(model)
        assert server.client()(ROW + 1).tolist() == [0, 0] and server.stats()["version"] == 0


@pytest.mark.parametrize("device", [CUDA])
def test_no_probe_makes_a_gpu_assert(device):
    def act(embedding, token, weights):
        return embedding(token), torch.multinomial(weights, 1), weights[:, token[:1] * 0]

    example = Args(0, np.ones(3, np.float32))
    with threaded(Net(act, nn.Embedding(2, 4)), example=example, device=device) as server:
        assert server.client()(1, [0, 0, 1])[1] == 2
        assert server.stats()["batching"] == {"": "any"}


def picky(function):
    def model(x):
        if (x % 1000).any():
            raise ValueError("only thousands")
        return function(x)

    return model


@pytest.mark.parametrize(
    ("function", "rule"), [(np.negative, "any"), (lambda x: x - x.mean(), "alone")]
)
def test_a_model_that_refuses_all_probes_is_checked_on_real_requests(function, rule):
    with threaded(picky(function), example=0, backend="numpy") as server:
        assert together(server, [0] * 20) == [0] * 20
        assert server.stats()["batching"] == {"": "alone"}, "equal rows prove nothing"
        requests = [1000 * number for number in range(20)]
        assert together(server, requests) == [function(np.array([x]))[0] for x in requests]
        assert server.stats()["batching"] == {"": rule}


def test_a_model_that_crashes_on_a_probe_is_served():
    def model(x):
        if (x % 1000).any():
            os._exit(3)
        return -x

    with shm_ring.serve(model, example=0, backend="numpy") as server:
        assert together(server, [1000, 2000, 3000, 4000]) == [-1000, -2000, -3000, -4000]
        assert server.stats()["batching"] == {"": "any"}


class Collecting:
    def __init__(self):
        self.steps, self.by_step, self.count, self.array = [], {}, 0, np.zeros(1)

    def collect(self):
        self.steps.append(self.count)
        self.by_step[self.count] = True
        self.array += 1
        self.count += 1

    def __call__(self, x):
        time.sleep(0.01)
        return x


def test_trial_runs_in_a_thread_undo_nothing_that_another_thread_did():
    model, stop, done = Collecting(), threading.Event(), []

    def collect():
        while not stop.wait(0.001):
            done.append(model.collect())

    thread = threading.Thread(target=collect)
    thread.start()
    try:
        with threaded(model, example=0, backend="numpy") as server:
            assert together(server, range(10)) == list(range(10))
    finally:
        stop.set()
        thread.join()
    assert model.steps == list(model.by_step) == list(range(len(done)))
    assert model.count == model.array[0] == len(done)
