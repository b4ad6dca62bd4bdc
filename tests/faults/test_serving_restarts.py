"""`restart=True`: batchers die, and their callers only wait."""

import logging
import os
import signal

import numpy as np
import pytest
import torch
from serving.fragile import Fragile
from serving.models import ROW, assert_close, local, mlp

import shm_ring

from support import PATIENCE, wait_until


def serve(model=None, **options):
    return shm_ring.serve(model, **{"example": 0, "backend": "numpy", "restart": True, **options})


def kill(server, index=0):
    pid = server.pids[index]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: server.pids[index] != pid)


def test_a_successor_has_every_key_that_was_ever_updated_and_the_version(caplog):
    mine = Fragile()
    with serve(mine, device=["cpu", "cpu"]) as server, caplog.at_level(logging.WARNING, "shm_ring"):
        clients = server.client(), server.client()
        mine.weights["c"] += 5000
        for key, value in ("a", 1), ("b", 20), ("a", 3):
            server.update({key: np.array(value)}, strict=False)
        with pytest.raises(shm_ring.RemoteError, match="refused"):
            server.update({"a": np.array(4), "b": np.array(-1)}, strict=False)
        for index in 1, 0, 1:
            kill(server, index)
            assert [(client(100), client.version) for client in clients] == [(123, 3)] * 2
        assert server.stats()["restarts"] == 3
    assert caplog.text.count("died of SIGKILL") == 3


def test_only_a_request_that_kills_twice_fails_and_such_deaths_do_not_count():
    with serve(Fragile()) as server, server.client() as client:
        for _ in range(6):
            with pytest.raises(shm_ring.RemoteError):
                client(Fragile.POISON, timeout=PATIENCE)
        os.kill(server.pids[0], signal.SIGSTOP)
        flights = [client.submit(x) for x in (1, Fragile.POISON, 2, 3)]
        os.kill(server.pids[0], signal.SIGCONT)
        with pytest.raises(shm_ring.RemoteError):
            flights.pop(1).result(timeout=PATIENCE)
        assert [pending.result(timeout=PATIENCE) for pending in flights] == [1, 2, 3]


def test_five_deaths_with_no_good_batch_between_them_end_the_server():
    with serve(Fragile()) as server, server.client() as client:
        for restarts in range(1, 9):
            kill(server)
            wait_until(lambda n=restarts: server.stats()["restarts"] == n)
            if restarts == 4:
                assert client(1) == 1
        kill(server)
        with pytest.raises(shm_ring.PeerDied, match=r"5 times.*SIGKILL"):
            client(1, timeout=PATIENCE)


def test_failed_starts_count(tmp_path):
    def factory(device):
        (tmp_path / str(starts := len(list(tmp_path.iterdir())))).touch()
        assert not starts, "the disk is gone"
        return Fragile()

    with serve(factory=factory) as server:
        kill(server)
        with pytest.raises(shm_ring.PeerDied, match="the disk is gone"):
            server.client()(1, timeout=PATIENCE)
    assert len(list(tmp_path.iterdir())) == 5


def test_params_come_back_and_state_is_lost_until_reset():
    def model(x, state, params):
        return state + x * params, state + x * params

    with serve(model, state=0, params=1) as server, server.client() as client:
        client.set_params(10)
        assert (client(1), client(1)) == (10, 20)
        kill(server)
        for _ in range(2):
            with pytest.raises(shm_ring.Misuse, match=r"reset\(\)"):
                client(1, timeout=PATIENCE)
        client.reset()
        assert client(3) == 30


def test_an_update_waits_for_the_successor_and_one_that_kills_is_refused():
    with serve(Fragile()) as server, server.client() as client:
        kill(server)
        assert server.update({"a": np.array(1)}, strict=False, timeout=PATIENCE) == 1
        with pytest.raises(shm_ring.RemoteError, match="died twice"):
            server.update({"a": np.array(Fragile.POISON)}, strict=False, timeout=PATIENCE)
        assert (client(0), client.version) == (1, 1)


def test_an_unseeded_factory_builds_the_same_model_again():
    def factory(device):
        offset = np.random.rand()
        return lambda x: x + offset

    with serve(factory=factory) as server, server.client() as client:
        first = client(0)
        kill(server)
        assert client(0) == first


def test_closing_while_a_successor_starts_leaves_nothing():
    with serve(Fragile()) as server:
        kill(server)
        pid = server.pids[0]
    assert not os.path.exists(f"/proc/{pid}")


def test_a_torch_model_with_tied_weights():
    def build(seed):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), mlp(seed))
        model[1].weight = model[0].weight
        return model

    with serve(build(0), example=ROW, backend="torch", device="cpu") as server:
        server.update(learner := build(1))
        learner[0].weight.data += 1
        server.update({"0.weight": learner[0].weight}, strict=False)
        kill(server)
        assert_close(server.client()(ROW + 1), local(learner, ROW + 1))


class Moody(Fragile):
    """In the process that `folder` names, the loads after the first go wrong."""

    def __init__(self, folder, how):
        super().__init__()
        self.folder, self.how = folder, how

    def load_state_dict(self, weights):
        self.weights = weights
        if weights["a"] == 1 and not (self.folder / str(os.getpid())).exists():
            if (self.folder / "tried").exists():
                assert self.how == "dies", "not again"
                os._exit(3)
            (self.folder / "tried").touch()


@pytest.mark.parametrize(("how", "words"), [("dies", "died twice"), ("raises", "not again")])
def test_an_update_that_fails_in_one_batcher_after_its_trial_is_in_none(tmp_path, how, words):
    with serve(Moody(tmp_path, how), device=["cpu"] * 2, restart=how == "dies") as server:
        clients = server.client(), server.client()
        (tmp_path / str(server.pids[1])).touch()
        with pytest.raises(shm_ring.RemoteError, match=words):
            server.update({"a": np.array(1)}, strict=False, timeout=PATIENCE)
        assert [(client(10), client.version) for client in clients] == [(10, 0)] * 2
        assert server.update({"a": np.array(2)}, strict=False, timeout=PATIENCE) == 1
        assert [(client(10), client.version) for client in clients] == [(12, 1)] * 2


def test_the_good_batches_of_the_others_count_for_a_batcher_that_nobody_asks():
    with serve(Fragile(), device=["cpu"] * 2) as server, server.client() as client:
        for restarts in range(1, 7):
            kill(server, 1)
            wait_until(lambda n=restarts: server.stats()["restarts"] == n)
            assert client(restarts, timeout=PATIENCE) == restarts
