"""Whatever can be called in the owner is served as it was handed over."""

import contextlib
import copy
import dataclasses
import functools
import logging
import runpy
import sys
import types
from importlib import util

import numpy as np
import pytest
import torch
from serving.models import ROW, assert_close, column, local, mlp, threaded
from torch import nn
from torch.nn.utils import parametrizations, prune

import shm_ring

from support import python, run, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
X = np.array([0.5, 2, -1, 3], np.float32)


class Agent(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.net, self.noise = mlp(seed), nn.Dropout(0.9)

    @torch.jit.export
    def act(self, x, gain: float = 1.0):
        return gain * self.noise(self.net(x))

    def forward(self, x):
        return -self.net(x)


class NormedLstm(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.lstm = parametrizations.weight_norm(nn.LSTM(4, 2, batch_first=True), "weight_ih_l0")

    def forward(self, x):
        return self.lstm(x[:, None])[0]


def with_net(net, x):
    return net.act(x)


def export(module):
    shapes = ({0: torch.export.Dim("rows")},)
    return torch.export.export(module, (torch.ones(5, 4),), dynamic_shapes=shapes).module()


def altered(change):
    def build(seed):
        torch.manual_seed(seed)
        change((model := mlp(seed))[0])
        return model.eval()

    return build


@pytest.fixture(scope="module")
def formats(tmp_path_factory):
    """Each makes a model from a seed."""
    folder = tmp_path_factory.mktemp("formats")
    (folder / "layers.py").write_text(
        "import torch\nGAIN = 3\n"
        "class Loud(torch.nn.Sequential):\n"
        "    def forward(self, x): return GAIN * super().forward(x)\n"
    )
    spec = util.spec_from_file_location("layers_by_path", folder / "layers.py")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setitem(sys.modules, spec.name, by_path := util.module_from_spec(spec))
        spec.loader.exec_module(by_path)
        patch.setitem(sys.modules, "layers_by_hand", by_hand := types.ModuleType("layers_by_hand"))
        exec((folder / "layers.py").read_text(), vars(by_hand))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=0, world_size=1)
        stack.callback(torch.distributed.destroy_process_group)
        yield {
            "method": lambda seed: Agent(seed).eval().act,
            "partial": lambda seed: functools.partial(Agent(seed).eval().act, gain=2.0),
            "argument": lambda seed: functools.partial(with_net, Agent(seed).eval()),
            "weight norm": altered(parametrizations.weight_norm),
            "spectral norm": altered(parametrizations.spectral_norm),
            "old weight norm": altered(nn.utils.weight_norm),
            "pruned": altered(lambda layer: prune.l1_unstructured(layer, "weight", 0.5)),
            "scripted": lambda seed: torch.jit.script(Agent(seed)),
            "scripted method": lambda seed: torch.jit.script(Agent(seed).eval()).act,
            "traced": lambda seed: torch.jit.trace(mlp(seed), torch.ones(3, 4)),
            "scripted part": lambda seed: nn.Sequential(torch.jit.script(mlp(seed)), nn.Tanh()),
            "fx": lambda seed: torch.fx.symbolic_trace(mlp(seed)),
            "exported": lambda seed: export(mlp(seed)),
            "exported part": lambda seed: nn.Sequential(export(mlp(seed)), nn.Tanh()),
            "compiled": lambda seed: torch.compile(mlp(seed), backend="eager"),
            "compiled method": lambda seed: torch.compile(Agent(seed).eval().act, backend="eager"),
            "quantized": lambda seed: torch.ao.quantization.quantize_dynamic(
                mlp(seed), {nn.Linear}
            ),
            "ddp": lambda seed: nn.parallel.DistributedDataParallel(mlp(seed)),
            "ddp method": lambda seed: nn.parallel.DistributedDataParallel(mlp(seed)).forward,
            "normed lstm": NormedLstm,
            "by exec": lambda seed: by_hand.Loud(*mlp(seed)),
            "data parallel": lambda seed: nn.DataParallel(mlp(seed)),
            "by path": lambda seed: by_path.Loud(*mlp(seed)),
            "run by path": lambda seed: runpy.run_path(spec.origin)["Loud"](*mlp(seed)),
        }


def test_each_format_is_served_and_updated_in_a_thread(formats):
    for name, build in formats.items():
        model = build(0)
        with threaded(model) as server, server.client() as policy:
            np.testing.assert_allclose(policy(X), local(model, X), atol=1e-5, err_msg=name)
            assert server.update(build(1)) == 1
            np.testing.assert_allclose(policy(X), local(build(1), X), atol=1e-5, err_msg=name)
        np.testing.assert_allclose(local(model, X), local(build(0), X), err_msg=name)


def test_each_format_is_sent_to_a_process(formats):
    models = {name: build(0) for name, build in formats.items()}
    models["frozen"] = torch.jit.freeze(torch.jit.script(mlp(0).eval()))
    models["traced function"] = torch.jit.trace(lambda x: x.cumsum(1), torch.ones(3, 4))

    def all_of_them(x):  # one process for all, as each takes seconds to start
        return {name: model(x) for name, model in models.items()}

    with shm_ring.serve(all_of_them, example=ROW, device="cpu") as server:
        replies = server.client()(X)
    for name, model in models.items():
        np.testing.assert_allclose(replies[name], local(model, X), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["partial", "weight norm", "scripted method", "quantized", "ddp"])
def test_a_format_is_updated_in_a_process(formats, name):
    with shm_ring.serve(formats[name](0), example=ROW, device="cpu") as server:
        server.update(formats[name](1))
        assert_close(server.client()(X), local(formats[name](1), X))


@pytest.mark.parametrize("in_process", [False, True])
def test_a_method_gets_the_mode_that_was_asked_for_and_the_callers_module_does_not(in_process):
    agent = Agent(0)
    with shm_ring.serve(agent.act, example=ROW, device="cpu", in_process=in_process) as server:
        assert_close(server.client()(X), local(mlp(0), X))
    assert all(part.training for part in agent.modules())


def test_a_training_module_keeps_its_frozen_parts():
    model = nn.Sequential(nn.Dropout(1.0).eval(), nn.Identity())
    with threaded(model, eval=False) as server:
        assert_close(server.client()(X), X)
    with threaded(model.eval(), eval=False) as server:
        assert_close(server.client()(X), ROW)


def test_the_owners_settings_travel():
    script = """
        import shm_ring, torch

        def read():
            cudnn = torch.backends.cudnn
            return [
                torch.get_default_dtype() is torch.float64,
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
                torch.backends.cuda.matmul.allow_tf32,
                not cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic,
                not torch.backends.mkldnn.enabled,
                not torch.backends.cuda.flash_sdp_enabled(),
                not torch.distributions.Normal(0, 1)._validate_args,
            ]

        assert not any(read())
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = True, False
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        torch.backends.mkldnn.enabled = False
        torch.backends.cuda.enable_flash_sdp(False)
        torch.distributions.Distribution.set_default_validate_args(False)
        with shm_ring.serve(lambda x: torch.tensor([read()] * len(x)), example=0) as server:
            print(server.client()(0).tolist())
    """
    assert run(python(script)).stdout == f"{[True] * 10}\n"


class Running:
    def __init__(self):
        self.total, self.count, self.random = np.zeros(4), 0, np.random.default_rng(0)


class Watchful(nn.Module):
    """Remembers what it has seen, in every way that it can."""

    def __init__(self):
        super().__init__()
        self.register_buffer("in_place", torch.zeros(4))
        self.register_buffer("rebound", torch.zeros(4), persistent=False)
        self.weight = nn.Parameter(torch.zeros(4))
        self.running, self.history, self.generator = Running(), [], torch.Generator()

    def forward(self, x):
        self.in_place += x.sum(0)
        self.rebound = self.rebound + x.sum(0)
        self.running.total += x.sum(0).numpy()
        self.running.count += 1
        self.history.append(len(x))
        self.first = getattr(self, "first", x[0].clone())
        noise = torch.rand((), generator=self.generator) + self.running.random.random()
        seen = self.in_place + self.rebound + torch.from_numpy(self.running.total).float()
        return x + seen + self.first + noise + self.running.count + len(self.history)


@pytest.mark.parametrize("how", ["module", "closure", "factory", "process", "padded"])
def test_start_up_leaves_no_trace(how):
    mine, state = Watchful(), torch.get_rng_state()
    options = {
        "closure": {"model": lambda x: mine(x) + 0 * torch.rand(())},
        "factory": {"factory": lambda device: Watchful()},
        "padded": {"model": mine, "cuda_graphs": True, "check_batching": False},
    }.get(how, {"model": mine})
    with shm_ring.serve(example=ROW + 9, device="cpu", in_process=how != "process", **options) as s:
        assert not mine.history and not mine.in_place.any() and not hasattr(mine, "first")
        assert torch.equal(torch.get_rng_state(), state)
        assert_close(s.client()(X), local(Watchful(), X))


def test_a_factorys_lazy_module_is_made_by_the_dry_runs():
    with threaded(factory=lambda device: nn.LazyLinear(2)) as server:
        server.update(model := nn.Linear(4, 2))
        assert_close(server.client()(X), local(model, X))


@pytest.mark.parametrize("dynamic", [None, False])
def test_all_compiling_is_over_when_serve_returns(dynamic, tmp_path):
    def note(graph, inputs):
        (tmp_path / str(len(list(tmp_path.iterdir())))).touch()
        return graph

    model = torch.compile(mlp(), backend=note, dynamic=dynamic)
    with shm_ring.serve(model, example=ROW, rows=12, clients=1, device="cpu") as server:
        compiled = set(tmp_path.iterdir())
        for rows in range(1, 13):
            assert_close(server.client()([X] * rows), [local(mlp(), X)] * rows)
    assert compiled and set(tmp_path.iterdir()) == compiled


@dataclasses.dataclass(frozen=True)
class Decision:
    action: torch.Tensor
    extras: object = None


def test_outputs_come_back_as_models_give_them():
    def model(x):
        inner = types.MappingProxyType({"array": x.numpy() + 1, "absent": None})
        return Decision(x.argmax(1), [inner, Decision(-x), x.max(1)])

    with threaded(model) as server:
        reply = server.client()(X)
    extras = {"array": X + 1, "absent": None}, {"action": -X, "extras": None}, (3, 3)
    np.testing.assert_equal(reply, {"action": 3, "extras": extras})


def test_an_output_that_cannot_come_back_is_named_by_its_path():
    with pytest.raises(shm_ring.RemoteError, match=r"'extras\.1\.cache' is Running"):
        threaded(lambda x: Decision(x, (x, {"cache": Running()})))


def test_an_output_that_was_none_is_not_dropped_later():
    with threaded(lambda x: (x, x if x.any() else None)) as server:
        with pytest.raises(shm_ring.RemoteError, match="'1'"):
            server.client()(X)
        assert server.client()(ROW)[1] is None


def test_the_models_log_goes_to_the_owners_handlers(caplog):
    def model(x):
        log = logging.getLogger("policy.net")
        log.debug("too quiet")
        if x.any():
            log.info("%d%% of %s", 5, "[b]", extra={"odd": copy.copy})
        return column(0, x)

    with caplog.at_level(logging.INFO, "policy"):
        with shm_ring.serve(model, example=0, device="cpu") as server:
            server.client()(1)
            (record,) = wait_until(lambda: caplog.records)
            assert record.process == server.pids[0]
        assert (record.name, record.levelname, record.message) == (
            "policy.net",
            "INFO",
            "5% of [b]",
        )


def test_a_model_that_takes_only_one_row_is_served_with_max_batch_1():
    fixed = torch.export.export(mlp(), (torch.ones(1, 4),)).module()
    with threaded(fixed, max_batch=1) as server:
        assert_close(server.client()(X), local(mlp(), X))


def test_autocast_travels_and_keeps_no_old_weights():
    with torch.autocast("cpu"):
        server = threaded(mlp(0))
    with server:
        for seed in range(2):
            server.update(mlp(seed))
            with torch.autocast("cpu"), torch.no_grad():
                expected = mlp(seed)(torch.tensor(X)[None])[0].float()
            assert server.client()(X).tolist() == expected.tolist() != local(mlp(seed), X).tolist()
