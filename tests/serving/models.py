"""Models for the serving tests, and the ways to serve them."""

import contextlib
import os
import threading

import numpy as np
import pytest
import torch

import shm_ring

from support import PATIENCE

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
DEVICES = ("cpu", CUDA)
DRIVER = pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.driver])
ROW = np.zeros(4, np.float32)


def threaded(model=None, *, example=ROW, device="cpu", **options):
    """Serve from a thread, which saves a new process's import of torch."""
    return shm_ring.serve(model, example=example, device=device, in_process=True, **options)


def two_of(device):
    """Return two batchers' devices. One GPU is shared if there is no second."""
    return ["cpu"] * 2 if device == "cpu" else ["cuda:0", f"cuda:{1 % torch.cuda.device_count()}"]


def batchers():
    """Return this process's batcher processes."""
    import psutil

    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if "shm_ring.serving" in " ".join(child.cmdline()):
                found.add(child)
    return found


def column(value, like):
    """Return `value` once for each row of `like`."""
    return torch.tensor([value] * len(like), device=like.device)


def count(x, state):
    """Reply with the sum of all requests since the last reset."""
    return state + x, state + x


def mlp(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))


def local(model, row):
    """Return what an unbatched run on the CPU gives."""
    with torch.no_grad():
        return model(torch.as_tensor(row)[None])[0].numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


class Stamped(torch.nn.Module):
    """Every weight holds one number. A reply has the least and greatest of them."""

    def __init__(self, stamp=0, size=20_000):
        super().__init__()
        self.first = torch.nn.Parameter(torch.full((size,), float(stamp)))
        self.last = torch.nn.Parameter(torch.full((size,), float(stamp)))
        self.register_buffer("between", torch.full((size,), float(stamp)))

    def forward(self, x):
        stamps = torch.stack(torch.cat([self.first, self.between, self.last]).aminmax())
        pid = torch.full((len(x),), os.getpid(), device=x.device)
        return {"echo": x, "stamps": stamps.expand(len(x), 2), "pid": pid}


class Gate:
    """Wraps an in-process model, so that a test can hold a batch inside it and see batch sizes."""

    def __init__(self, model):
        self.sizes = []
        self._model = model
        self._open, self._entered = threading.Event(), threading.Event()
        self._open.set()

    def __call__(self, x, **extras):
        self.sizes.append(len(x))
        self._entered.set()
        assert self._open.wait(PATIENCE)
        return self._model(x, **extras)

    @contextlib.contextmanager
    def holding(self, client, request):
        """Keep this request in the model. Those sent in the block share the next batch."""
        self._open.clear()
        self._entered.clear()
        try:
            pending = client.submit(request)
            assert self._entered.wait(PATIENCE)
            yield pending
        finally:
            self._open.set()
