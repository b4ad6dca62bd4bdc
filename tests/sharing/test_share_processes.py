"""How a shared model travels, what it is in each place, and when it is freed."""

import copy
import io
import logging
import os
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from sharing_support import Net, assert_same, in_actor, mlp, noise
from torch import nn

import shm_ring

from support import FORK, PATIENCE, python, run, running, unique_name, wait_until

pytestmark = pytest.mark.usefixtures("cpu_batcher")
X = noise(1, 4)
KEPT = []


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)

    def act(self, x):
        return self.net(x) * (2 if self.training else 3)


def infer(call):
    with torch.no_grad():
        return call(X)


def infer_and_keep(model):
    KEPT.append(model)
    return infer(model)


def use_each_way(model, act, part, holder):
    assert type(model) is Agent and all(each.is_shared() for each in model.parameters())
    return [infer(each) for each in (model, act, part, holder["model"])]


def test_the_owners_module_is_what_it_was():
    model = Agent()
    attributes = set(vars(model))
    assert shm_ring.share(model, device="cpu") is model and set(vars(model)) == attributes
    infer(model)
    model(X).sum().backward()
    assert shm_ring.share(model) is model and shm_ring.stats(model)["requests"] == 0


def test_it_travels_whole_in_an_object_as_a_part_and_as_a_method(context):
    model = shm_ring.share(Agent(), device="cpu")
    arguments = model, model.act, model.net, {"model": model}
    assert_same(in_actor(use_each_way, *arguments, context=context), use_each_way(*arguments))
    stats = shm_ring.stats(model)
    assert stats["requests"] == 4 and stats["unserved"] == {}


def test_a_method_outlives_its_module():
    def take_method(queue):
        model = queue.get(timeout=PATIENCE)
        model.eval()
        act, reference = model.act, weakref.ref(model)
        del model
        assert reference() is None, "a stand-in is in no cycle"
        return infer(act)

    queue, model = shm_ring.Queue(), shm_ring.share(Agent(), device="cpu")
    queue.put(model)
    assert_same(in_actor(take_method, queue), infer(model.eval().act))
    assert shm_ring.stats(model)["batching"] == {"act": "any"}


def test_copies_and_pickles_are_ordinary_models():
    def copies(model):
        infer(model)
        torch.save(model, saved := io.BytesIO())
        twin = copy.deepcopy(model)
        assert vars(twin).keys() == vars(Agent()).keys() and not twin.net[0].bias.is_shared()
        with pytest.raises(ValueError, match="from share"):
            shm_ring.stats(twin)
        return saved.getvalue(), pickle.dumps(model)

    model = shm_ring.share(Agent(), device="cpu")
    for saved, pickled in copies(model), in_actor(copies, model):
        assert b"shm_ring" not in saved + pickled
        assert_same(infer(pickle.loads(pickled)), infer(model))


def test_a_pool_that_was_started_first_takes_one_seat_and_sees_the_owners_rebinding():
    with FORK.Pool(1) as pool:
        model = shm_ring.share(mlp(), device="cpu")
        assert_same(pool.map(infer_and_keep, [model] * 20, chunksize=1), [infer(model)] * 20)
        stats = shm_ring.stats(model)
        assert (stats["requests"], stats["clients_attached"]) == (20, 1)
        nn.utils.vector_to_parameters(noise(114), model.parameters())
        assert_same(pool.apply(infer, [model]), infer(model))


def test_a_model_is_freed_when_its_last_holder_lets_go():
    def hold(inbox, outbox):
        model = inbox.get(timeout=PATIENCE)
        for _ in range(2):
            outbox.put(infer(model))
            inbox.get(timeout=PATIENCE)
        del model
        inbox.get(timeout=PATIENCE)

    inbox, outbox = shm_ring.Queue(), shm_ring.Queue()
    with running(hold, inbox, outbox) as process:
        model = shm_ring.share(mlp(), device="cpu")
        (batcher,) = shm_ring.stats(model)["pids"]
        inode = os.fstat(model[0].weight.untyped_storage()._get_shared_fd()).st_ino

        def holders():
            pids = batcher, process.pid
            return [f" {inode} " in Path(f"/proc/{pid}/maps").read_text() for pid in pids]

        inbox.put(model)
        expected = outbox.get(timeout=PATIENCE)
        del model
        inbox.put("again")
        assert_same(outbox.get(timeout=PATIENCE), expected)
        assert holders() == [True, True]
        inbox.put("let go")
        wait_until(lambda: holders() == [False, False])


def test_snapshots_share_a_batcher_and_each_has_its_own_stats():
    model = shm_ring.share(mlp(), device="cpu")
    snapshot = shm_ring.share(copy.deepcopy(model), device="cpu")
    model[2].bias.data += 1
    models = [model, snapshot, snapshot]
    assert_same(in_actor(lambda: list(map(infer, models))), list(map(infer, models)))
    first, second = shm_ring.stats(model), shm_ring.stats(snapshot)
    assert first["pids"] == second["pids"] and (first["requests"], second["requests"]) == (1, 2)


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="with a GPU, every call goes there")
def test_with_no_gpu_actors_may_run_their_calls_themselves_and_get_the_same():
    def keep_calling(model):
        results = set()
        while "for now that is faster" not in shm_ring.stats(model)["unserved"].values():
            results.update(round(infer(model).sum().item(), 4) for _ in range(200))
        return results

    model = shm_ring.share(mlp())
    # A lone actor gains nothing from a batcher.
    assert in_actor(keep_calling, model) == {round(infer(model).sum().item(), 4)}
    assert shm_ring.stats(model)["requests"] > 0


def test_the_logger_gives_each_reason_once(caplog):
    model = shm_ring.share(Net(lambda m, x: m.net(x).sum().item(), net=mlp()), device="cpu")
    for _ in range(3):
        in_actor(infer, model)
    (record,) = wait_until(lambda: caplog.records)
    assert record.levelno == logging.WARNING and "forward" in record.message


def test_an_unrelated_process_attaches_by_name():
    name = unique_name()
    model = shm_ring.share(Net(lambda m, x: m.net(x) * m.gain, net=mlp()), device="cpu", name=name)
    model.gain = 2
    script = """
        import sys, torch, shm_ring
        model = shm_ring.attach_model(sys.argv[1])
        with torch.no_grad():
            model.net[2].weight.zero_(), model.net[2].bias.fill_(4)
            print(type(model).__name__, model(torch.ones(1, 4)).tolist())
    """
    paths = os.pathsep.join(map(str, [Path(__file__).parent, Path(__file__).parents[1]]))
    done = run(python(script, name), env=os.environ | {"PYTHONPATH": paths})
    assert done.stdout == "Net [[8.0, 8.0]]\n" and model.net[2].bias.tolist() == [4, 4]
    assert shm_ring.stats(model)["requests"] == 1
    del model
    with pytest.raises(shm_ring.SegmentError):
        shm_ring.attach_model(name)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"module": len}, TypeError, "torch.nn.Module"),
        ({"module": nn.LazyLinear(2)}, shm_ring.SpecError, "lazy"),
        ({"device": "tpu"}, ValueError, "device must be"),
        ({"device": ["cpu"]}, ValueError, "one device"),
        ({"threads": 0}, ValueError, "threads"),
        ({"name": "a/b"}, ValueError, "name"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        shm_ring.share(**{"module": mlp()} | arguments)
