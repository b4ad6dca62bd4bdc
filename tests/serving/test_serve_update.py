"""`Server.update`: versions, whole replies, bad updates and several batchers."""

import collections
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from serving.models import DEVICES, ROW, Stamped, assert_close, local, mlp, threaded, two_of

import shm_ring

from support import FORK, PATIENCE, running, succeeds, wait_until

X = np.array([1, -2, 3, 0.5], np.float32)


@pytest.fixture(scope="module", params=DEVICES)
def pair(request):
    """Two batcher processes, whose weights hold their version."""
    with shm_ring.serve(Stamped(), example=ROW, device=two_of(request.param)) as server:
        yield server


def stamp_next(server):
    version = server.stats()["version"] + 1
    assert server.update(Stamped(version)) == version
    return version


def watch(policy, last, pids, me):
    version = 0
    while version < last:
        reply = policy(X + me, timeout=PATIENCE)
        assert policy.version >= version and (reply["echo"] == X + me).all()
        version = policy.version
        assert reply["stamps"].tolist() == [version, version]
        pids[me] = reply["pid"]


def test_under_continuous_updates_each_reply_is_wholly_from_its_version(pair):
    last, pids = stamp_next(pair) + 100, FORK.RawArray("q", 4)
    crowd = [FORK.Process(target=watch, args=(pair.client(), last, pids, me)) for me in range(4)]
    for actor in crowd:
        actor.start()
    wait_until(lambda: all(pids))
    while stamp_next(pair) < last:
        pass
    assert [succeeds(actor) for actor in crowd] == [True] * 4
    assert len(set(pids)) == 2


def test_an_update_is_live_on_every_batcher_when_it_returns(pair):
    with pair.client() as first, pair.client() as second:
        for _ in range(20):
            version = stamp_next(pair)
            assert first(X)["stamps"][0] == second(X)["stamps"][0] == version
            assert first.version == second.version == version


def test_clients_are_spread_evenly(pair):
    clients = [pair.client() for _ in range(10)]
    assert list(collections.Counter(client(X)["pid"] for client in clients).values()) == [5, 5]
    assert pair.stats()["clients_attached"] == 2


def send_many(server, me, stamps):
    for i in range(10):
        stamp = 100 * (me + 1) + i
        stamps[server.update(Stamped(stamp, size=2000))] = stamp


@pytest.mark.parametrize("sender", [FORK.Process, threading.Thread])
def test_concurrent_senders_each_get_a_version_of_their_own(sender):
    stamps, seen = FORK.RawArray("q", 31), set()
    with threaded(Stamped(size=2000)) as server, server.client() as policy:
        senders = [sender(target=send_many, args=(server, me, stamps)) for me in range(3)]
        for each in senders:
            each.start()
        while any(each.is_alive() for each in senders):
            seen.add((*policy(X)["stamps"].tolist(), policy.version))
        seen.add((*policy(X)["stamps"].tolist(), policy.version))
    assert sorted(stamps[1:]) == [100 * me + i for me in (1, 2, 3) for i in range(10)]
    assert all(least == most == stamps[version] for least, most, version in seen)


def test_a_sender_that_got_the_handle_by_pickle():
    with threaded(Stamped(size=3)) as server, multiprocessing.get_context("spawn").Pool(1) as pool:
        weights = {"last": np.full(3, 7, np.float32)}
        assert pool.apply(server.update, (weights,), {"strict": False}) == 1
        assert server.client()(X)["stamps"].tolist() == [0, 7]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", DEVICES)
def test_versions_count_from_zero_and_weights_come_from_any_device(device, source):
    with threaded(mlp(0), device=device) as server, server.client() as policy:
        assert policy.version is None
        assert_close(policy(X), local(mlp(0), X))
        assert policy.version == server.stats()["version"] == 0
        for version, weights in enumerate([mlp(1).to(source), mlp(2).to(source).state_dict()], 1):
            assert server.update(weights) == version
            assert policy.version == version - 1
            assert_close(policy(X), local(mlp(version), X))
            assert policy.version == version


def without(state, key):
    return {k: v for k, v in state.items() if k != key}


GOOD = mlp(1).state_dict()
BAD = {
    "extra key": ({**GOOD, "9.bias": torch.zeros(2)}, "'9.bias' is not in the model"),
    "missing key": (without(GOOD, "2.bias"), "'2.bias' are missing"),
    "shape": ({**GOOD, "2.bias": torch.zeros(1)}, r"'2.bias'.*\(2,\), got .*\(1,\)"),
    "dtype": ({**GOOD, "2.bias": torch.zeros(2).double()}, "'2.bias'.*float32.*got .*float64"),
    "list": ({**GOOD, "2.bias": [0.0, 0.0]}, "'2.bias'.*got list"),
    "strings": ({**GOOD, "2.bias": np.array(["a", "b"])}, "'2.bias'"),
    "meta": ({**GOOD, "2.bias": torch.zeros(2, device="meta")}, "'2.bias'.*meta"),
    "sparse": ({**GOOD, "2.bias": torch.zeros(2).to_sparse()}, "'2.bias'.*sparse"),
    "checkpoint": ({"model": GOOD}, "'model' is not in the model"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_update_changes_nothing(case):
    weights, message = BAD[case]
    with threaded(mlp(0)) as server, server.client() as policy:
        for strict in [True] if case == "missing key" else [True, False]:
            with pytest.raises(shm_ring.SpecError, match=message):
                server.update(weights, strict=strict)
        assert server.update({}, strict=False) == 1
        assert_close(policy(X), local(mlp(0), X))


def test_what_cannot_be_an_update():
    with threaded(mlp()) as server, pytest.raises(TypeError, match="module or a state dict"):
        server.update(mlp().parameters())
    with threaded(torch.neg) as server, pytest.raises(shm_ring.SpecError, match="no weights"):
        server.update(mlp())


def test_strict_false_updates_only_the_keys_given():
    expected = mlp(1)
    with threaded(mlp(0)) as server, server.client() as policy:
        server.update(expected)
        for key in "0.bias", "2.weight":
            part = {key: mlp(2).state_dict()[key]}
            server.update(part, strict=False)
            expected.load_state_dict(part, strict=False)
            assert_close(policy(X), local(expected, X))


class Assorted(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.encode, self.decode = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.decode.weight = self.encode.weight
        self.norm = torch.nn.BatchNorm1d(4).eval()
        self.norm.running_mean.normal_()
        self.norm.num_batches_tracked.fill_(seed)
        self.narrow = torch.nn.Parameter(torch.randn(4).bfloat16())
        self.register_buffer("strided", torch.randn(4, 4).bfloat16().T)
        self.register_buffer("mask", torch.rand(4) < 0.5)
        self.register_buffer("turn", torch.randn(4, dtype=torch.complex128).conj())
        self.register_buffer("empty", torch.zeros(0, 3))

    def forward(self, x):
        y = self.norm(self.decode(self.encode(x))) + self.narrow + self.strided[1]
        return y + self.mask + self.turn.imag.float() + self.norm.num_batches_tracked


@pytest.mark.parametrize("device", DEVICES)
def test_tied_weights_bfloat16_and_buffers(device):
    with shm_ring.serve(Assorted(1), example=ROW, device=device) as server:
        policy, expected = server.client(), Assorted(2)
        assert_close(policy(X), local(Assorted(1), X))
        server.update(expected)
        assert_close(policy(X), local(expected, X))
        expected.encode.weight.data.normal_()
        server.update({"encode.weight": expected.encode.weight}, strict=False)
        assert_close(policy(X), local(expected, X))


def send_strided(server):
    server.update({"weight": torch.from_numpy(np.ones((512, 512), np.float32)).T}, strict=False)


def test_a_forked_sender_needs_no_thread_pool():
    torch.ones(512, 512).T.contiguous()  # the pool that this starts does not survive a fork
    model = torch.nn.Linear(512, 512, bias=False)
    with threaded(model, example=np.zeros(512, np.float32)) as server:
        with running(send_strided, server) as sender:
            assert succeeds(sender)
        assert (server.client()(np.ones(512)) == 512).all()


def test_extra_state_is_the_models_own_copy():
    class Scaled(torch.nn.Module):
        scale = torch.ones(4)

        def get_extra_state(self):
            return self.scale

        def set_extra_state(self, state):
            self.scale = state

        def forward(self, x):
            return x * self.scale

    with threaded(Scaled()) as server:
        server.update({"_extra_state": torch.full((4,), 2.0)})
        server._sender._store.memory("_extra_state", 0, 0)[:] = 0  # as the next sender does
        assert_close(server.client()(X), 2 * X)


def test_state_survives_an_update():
    class Adder(torch.nn.Linear):
        def forward(self, x, state):
            return state + self.bias, state + self.bias

    model = Adder(1, 1)
    torch.nn.init.constant_(model.bias, 1)
    with threaded(model, state=np.zeros(1, np.float32)) as server, server.client() as policy:
        assert policy(X) == 1
        server.update({"bias": torch.tensor([10.0])}, strict=False)
        assert policy(X) == 11


def test_training_the_callers_model_cannot_tear_an_in_process_reply():
    model = Stamped()
    model.lock = threading.Lock()  # so that it can be neither pickled nor copied whole

    def train():
        for version in range(1, 31):
            for tensor in model.state_dict().values():
                tensor += 1
            assert server.update(model) == version

    with threaded(model) as server, server.client() as policy, ThreadPoolExecutor() as pool:
        model.first.data += 5
        assert policy(X)["stamps"].tolist() == [0, 0]
        model.first.data -= 5
        learner = pool.submit(train)
        while not learner.done():
            assert policy(X)["stamps"].tolist() == [policy.version] * 2
        learner.result()


def random_module(device):
    model = torch.nn.Linear(4, 2)
    model.bias.data += np.random.default_rng().normal()  # no seed reaches this
    return model


def random_function(device):
    weight = torch.randn(4, 2, device=device) + np.random.normal()
    return lambda x: x @ weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("factory", [random_module, random_function])
def test_a_random_factory_gives_equal_weights_on_two_devices(device, factory):
    with threaded(factory=factory, device=two_of(device)) as server:
        first, second = server.client(), server.client()
        assert_close(first(X), second(X))
        assert first.version == second.version == 0
