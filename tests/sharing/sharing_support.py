"""Running a function on a stand-in, and on the same model under `share_memory()`."""

import copy
import os
import signal
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import shm_ring
from shm_ring.sharing._marks import link_of

from support import FORK, PATIENCE, running, wait_until


def _report(function, arguments, results):
    try:
        torch.set_num_threads(1)
        results.put((function(*arguments), None))
    except BaseException:
        results.put((None, traceback.format_exc()))


def in_actor(function, *arguments, context=FORK):
    """Return what the function returns in another process."""
    results = shm_ring.Queue()
    with running(_report, function, arguments, results, context=context):
        result, failure = results.get(timeout=3 * PATIENCE)
    if failure:
        pytest.fail(f"in the actor:\n{failure}", pytrace=False)
    return result


def call_together(model, calls):
    """In an actor: make the calls from threads while the batcher is stopped, as one batch."""

    def call(arguments):
        with torch.no_grad():
            return model(*arguments)

    call(calls[0])
    assert shm_ring.stats(model)["unserved"] == {}
    (batcher,) = shm_ring.stats(model)["pids"]
    segment = link_of(model).facts.server._attached().core
    lanes = range(segment.status().lanes_used)
    with ThreadPoolExecutor(len(calls)) as pool:
        os.kill(batcher, signal.SIGSTOP)
        try:
            wait_until(lambda: ") T " in Path(f"/proc/{batcher}/stat").read_text())
            results = pool.map(call, calls)
            wait_until(
                lambda: sum(n.written - n.read for n in map(segment.lane, lanes)) == len(calls)
            )
        finally:
            os.kill(batcher, signal.SIGCONT)
        return list(results)


def compare(model, program, *, device="cpu", **options):
    """Run the program in an actor with each way of sharing. Return the stats of ours."""
    expected = in_actor(program, copy.deepcopy(model).share_memory())
    shared = shm_ring.share(copy.deepcopy(model), device=device, **options)
    assert_same(in_actor(program, shared), expected)
    return shm_ring.stats(shared)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert actual.requires_grad == expected.requires_grad
        torch.testing.assert_close(actual, expected, equal_nan=True)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif hasattr(expected, "__dataclass_fields__"):
        assert_same(vars(actual), vars(expected))
    else:
        assert actual == (
            pytest.approx(expected, 1e-4, 1e-5) if type(expected) is float else expected
        )


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))


class Net(torch.nn.Module):
    """A function of the module itself and the arguments, with layers and attributes by keyword."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)
