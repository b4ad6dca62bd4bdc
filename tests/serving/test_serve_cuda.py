"""The CUDA back end, on a GPU or the simulator. Most of these run on the CPU too.

The other serving tests have CUDA cases too: `pytest -m cuda` runs them all.
"""

import copy
import json

import numpy as np
import pytest
import torch
from serving import actors
from serving.models import DEVICES, DRIVER, ROW, assert_close, threaded, two_of

import shm_ring
from shm_ring.serving.backends import _cuda_stage

from support import FORK, PATIENCE, ROOT, python, run, succeeds

LSTM_STATE = (np.zeros((2, 8), np.float32),) * 2


class Recurrent(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.lstm = torch.nn.LSTM(4, 8, num_layers=2)

    def forward(self, x, state):
        y, state = self.lstm(x[None], tuple(part.transpose(0, 1).contiguous() for part in state))
        return y[0], tuple(part.transpose(0, 1) for part in state)


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=5e-3)  # cuDNN may use TF32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("in_process", [False, True])
def test_graphs_equal_eager_with_state_and_after_an_update(device, in_process):
    model, random = Recurrent(0), np.random.default_rng(0)
    options = {"example": ROW, "state": LSTM_STATE, "rows": 6, "clients": 2, "device": device}
    state = (torch.zeros(6, 2, 8), torch.zeros(6, 2, 8))
    with (
        shm_ring.serve(model, in_process=True, **options) as eager,
        shm_ring.serve(model, in_process=in_process, cuda_graphs=True, **options) as graphs,
    ):
        policies = eager.client(), graphs.client()
        for step, rows in enumerate([6, 1, 3, 5, 2, 4] * 3):
            if step == 9:
                model = Recurrent(1)
                assert eager.update(model) == graphs.update(copy.deepcopy(model).to(device)) == 1
            x = random.normal(size=(rows, 4)).astype(np.float32)
            with torch.no_grad():
                expected, new = model(torch.from_numpy(x), [part[:rows] for part in state])
            state[0][:rows], state[1][:rows] = new
            for policy in policies:
                assert_near(policy(x), expected.numpy())
        for policy in policies:
            assert_near(policy.get_state(), [part.numpy() for part in state])


@pytest.mark.parametrize("device", DEVICES)
def test_a_graph_replays_without_calling_the_model(device):
    sizes = []

    def model(x):
        sizes.append(len(x))
        return x + 1, torch.rand_like(x)

    with threaded(model, device=device, cuda_graphs=True, clients=4) as server:
        assert {1, 2, 4} <= set(sizes)
        sizes.clear()
        policy = server.client()
        (a, first), (b, second) = policy(ROW), policy(ROW + 1)
    assert (a == 1).all() and (b == 2).all() and (first != second).any()
    assert sizes == ([] if device == "cuda" else [1, 1])


@pytest.mark.parametrize("device", ["cpu", DRIVER])
def test_an_update_keeps_an_lstms_weights_flat_and_in_place(device):
    served = []

    def factory(device):
        served.append(Recurrent(0))
        return served[0]

    def addresses():
        return [(p.untyped_storage().data_ptr(), p.data_ptr()) for p in served[0].parameters()]

    with threaded(factory=factory, state=LSTM_STATE, device=device) as server:
        before = addresses()
        server.update(Recurrent(1))
        server.client()(ROW)
        assert addresses() == before
    assert len({storage for storage, _ in before}) == (1 if device == "cuda" else 8)
    for got, sent in zip(served[0].parameters(), Recurrent(1).parameters(), strict=True):
        assert got.device.type == device and torch.equal(got.cpu(), sent)


@pytest.mark.cuda
def test_buffers_are_pinned_and_doubled_and_the_stream_is_the_batchers_own(monkeypatch):
    made, streams = [], set()

    class Recorded(_cuda_stage.Buffers):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(self)

    def model(x):
        streams.add(torch.cuda.current_stream() != torch.cuda.default_stream())
        return x

    monkeypatch.setattr(_cuda_stage, "Buffers", Recorded)
    with threaded(model, device="cuda") as server:
        assert_close(server.client()(ROW + 1), ROW + 1)
    assert len(made) == 2 and streams == {True}
    assert all(each.host_inputs.is_pinned() and each.host_replies.is_pinned() for each in made)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_replies_match_while_the_device_lags_behind_the_host(device, cuda_graphs):
    def lagging(x):
        if x.is_cuda:
            torch.cuda._sleep(2_000_000)  # clock cycles, which the host does not wait for
        return {"echo": x.clone()}

    with threaded(lagging, device=device, max_batch=3, cuda_graphs=cuda_graphs) as server:
        target = actors.ask_own_questions
        crowd = [FORK.Process(target=target, args=(server.client(), me)) for me in range(8)]
        for actor in crowd:
            actor.start()
        assert [succeeds(actor) for actor in crowd] == [True] * 8


@pytest.mark.parametrize("device", DEVICES)
def test_an_in_process_learner_trains_on_the_device_that_serves(device):
    model = torch.nn.Linear(4, 1).to(device)
    optimiser, x = torch.optim.SGD(model.parameters(), 0.01), torch.ones(1, 4, device=device)
    with threaded(model, device=device, cuda_graphs=True) as server, server.client() as policy:
        for _ in range(5):
            old = model(x).item()
            optimiser.zero_grad()
            model(x).sum().backward()
            optimiser.step()
            assert_close(policy(ROW + 1), [old])
            server.update(model)
            assert_close(policy(ROW + 1), [model(x).item()])


CONTEXTS = """
    import ctypes, json, multiprocessing, sys
    import shm_ring, torch
    from serving import actors

    def contexts():
        '''Return a bit for each device on which this process has a CUDA context.'''
        if not torch.cuda.device_count():
            return 0
        driver, bits = ctypes.CDLL("libcuda.so.1"), 0
        assert driver.cuInit(0) == 0
        for index in range(torch.cuda.device_count()):
            device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
            assert driver.cuDeviceGet(ctypes.byref(device), index) == 0
            out = ctypes.byref(flags), ctypes.byref(active)
            assert driver.cuDevicePrimaryCtxGetState(device, *out) == 0
            bits |= active.value << index
        return bits

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"echo": x, "y": super().forward(x), "bits": torch.full((len(x),), contexts())}

    model = Model(4, 2)
    with shm_ring.serve(model, example=torch.zeros(4), device=sys.argv[1:]) as server:
        spawn = multiprocessing.get_context("spawn")
        crowd = [spawn.Process(target=actors.light_actor, args=(server.client(), 1)) for _ in "ab"]
        for actor in crowd:
            actor.start()
        for actor in crowd:
            actor.join()
        server.update(model)
        with server.client() as first, server.client() as second:
            print(json.dumps({
                "batchers": [int(policy([0] * 4)["bits"]) for policy in (first, second)],
                "actors": [actor.exitcode for actor in crowd],
                "owner": [torch.cuda.is_initialized(), contexts()],
            }))
"""


@pytest.mark.parametrize("device", ["cpu", DRIVER])
def test_one_context_per_batcher_and_none_in_the_owner_or_actors(device):
    devices = two_of(device) if device == "cuda" else ["cpu"]
    report = json.loads(run(python(CONTEXTS, *devices), cwd=ROOT / "tests").stdout)
    bits = [1 << torch.device(each).index for each in devices] if device == "cuda" else [0, 0]
    assert report == {"batchers": bits, "actors": [0, 0], "owner": [False, 0]}


@pytest.fixture
def two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.cuda
def test_two_devices_each_serve_their_own_clients(two_gpus):
    with threaded(lambda x: torch.full_like(x, x.device.index), example=0, device=[0, 1]) as server:
        clients = [server.client() for _ in range(4)]
        assert [client(0) for client in clients] == [0, 1, 0, 1]


@pytest.mark.cuda
def test_two_devices_in_one_process_have_a_seed_each(two_gpus):
    with threaded(torch.rand_like, example=0.0, device=[0, 1], seed=7) as server:
        clients = [server.client() for _ in range(2)]
        drawn = [client(0) for client in clients]
    for index, value in enumerate(drawn):
        torch.cuda.default_generators[index].manual_seed(7 + index)
        assert value == torch.rand(1, dtype=torch.float64, device=index).item()


@pytest.mark.cuda
def test_an_output_on_another_device_is_waited_for(two_gpus):
    def model(x):
        far = x.to("cuda:1")
        for _ in range(20):
            far = far + 1
        return far

    with threaded(model, device="cuda:0") as server:
        for value in range(20):
            assert_close(server.client()(ROW + value), ROW + value + 20)


@pytest.mark.cuda
def test_a_device_side_assert_is_named_and_ends_the_server():
    with shm_ring.serve(torch.nn.Embedding(4, 2), example=0, device="cuda") as server:
        policy = server.client()
        assert policy(3).shape == (2,)
        with pytest.raises(shm_ring.RemoteError, match=r"can do no more.*CUDA.*restart=True"):
            policy(1000, timeout=PATIENCE)
        with pytest.raises(shm_ring.PeerDied, match="can do no more"):
            policy(3, timeout=PATIENCE)


@pytest.mark.cuda
def test_a_device_side_assert_costs_one_request_where_the_server_restarts():
    table = torch.nn.Embedding(4, 2)
    with shm_ring.serve(table, example=0, device="cuda", restart=True) as server:
        policy = server.client()
        first, bad, last = map(policy.submit, (1, 1000, 2))
        with pytest.raises(shm_ring.RemoteError):
            bad.result()
        assert_close([first.result(), last.result()], table.weight.detach()[1:3])


@pytest.mark.cuda
def test_a_device_side_assert_in_a_thread_does_not_abort_the_process():
    script = """
        import pytest, shm_ring, torch
        model = torch.nn.Embedding(4, 2)
        with shm_ring.serve(model, example=0, device="cuda", in_process=True) as server:
            with pytest.raises(shm_ring.RemoteError, match="can do no more"):
                server.client()(1000)
            with pytest.raises(shm_ring.PeerDied, match="thread ended"):
                server.client()(1)
    """
    run(python(script))


@pytest.mark.cuda
def test_a_failed_capture_names_its_cause_and_cure_and_leaves_the_generator_usable():
    with pytest.raises(shm_ring.RemoteError, match=r"cannot be captured.*\.item\(\).*=False"):
        threaded(
            lambda x: torch.rand_like(x) * (0 * x).sum().item(), device="cuda", cuda_graphs=True
        )
    assert torch.rand(3, device="cuda").shape == (3,)


class Rebinding(torch.nn.Module):
    """Loads into new memory, and keeps a number that a graph would freeze."""

    def __init__(self, scale):
        super().__init__()
        self.register_buffer("scale", torch.full((4,), scale))
        self.shift = scale

    def _load_from_state_dict(self, state, prefix, *rest):
        self.scale = state[prefix + "scale"].clone()
        self.shift = self.scale[0].item()

    def forward(self, x):
        if self.shift < 0:
            x.sum().item()
        return x * self.scale + self.shift


@pytest.mark.cuda
def test_graphs_are_captured_again_after_a_load_that_rebinds_or_else_it_is_refused():
    with threaded(Rebinding(1.0), device="cuda", cuda_graphs=True, max_batch=2) as server:
        policy = server.client()
        assert server.update(Rebinding(5.0)) == 1
        assert_close(policy(ROW + 2), ROW + 15)
        with pytest.raises(shm_ring.RemoteError, match="cannot be captured"):
            server.update(Rebinding(-1.0))
        assert_close(policy(ROW + 3), ROW + 20)
        assert policy.version == 1


@pytest.mark.parametrize("device", DEVICES)
def test_start_up_with_a_default_device_a_generator_and_cudnn_named_in_main(device):
    script = """
        import sys, numpy, shm_ring, torch
        generator = torch.Generator().manual_seed(3)

        def factory(device):
            torch.backends.cudnn.benchmark = False
            torch.set_default_device(device)
            return lambda x: x + torch.rand(4, generator=generator, device="cpu").to(device)

        def model(x):
            return x + torch.ones(4) + torch.rand(4, generator=generator, device="cpu").to(x.device)

        first = torch.rand(4, generator=torch.Generator().manual_seed(3)).numpy()
        torch.set_default_device(sys.argv[1])
        options = {"example": numpy.zeros(4, "f4"), "device": sys.argv[1]}
        with shm_ring.serve(factory=factory, **options) as server:
            numpy.testing.assert_allclose(server.client()([0] * 4), first)
        with shm_ring.serve(model, **options) as server:
            numpy.testing.assert_allclose(server.client()([0] * 4), first + 1)
    """
    run(python(script, device))


@pytest.mark.cuda
def test_an_lstm_that_a_function_closes_over_is_flattened(monkeypatch):
    lstm, flattened = torch.nn.LSTM(4, 2, batch_first=True).to("cuda"), []
    monkeypatch.setattr(lstm, "flatten_parameters", lambda: flattened.append(True))
    threaded(lambda x: lstm(x[:, None])[0], device="cuda").close()
    assert flattened
