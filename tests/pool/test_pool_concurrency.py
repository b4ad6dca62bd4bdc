"""`concurrency=`, and the parts of pools that need torch."""

import collections
import contextlib
import contextvars
import functools
import itertools
import os
import resource
import time
from importlib.util import find_spec

import numpy as np
import pytest
from pool_tasks import kill_own_worker

import shm_ring
from shm_ring import Pool, WorkerDied

from support import FORK, PATIENCE, alone, wait_until

OWNER = contextvars.ContextVar("owner", default="nobody")
RUNNING = []


def take_a_turn():
    with contextlib.suppress(shm_ring.Empty):
        shm_ring.Queue().get(timeout=0.01)


def search(client, number, depth=3):
    if not depth:
        return int(client(number, timeout=PATIENCE))
    return sum(map(search, [client] * 2, [number] * 2, [depth - 1] * 2))


def test_the_calls_of_a_workers_tasks_are_batched():
    with (
        shm_ring.serve(np.negative, example=0, backend="numpy") as server,
        Pool(1, context=FORK, concurrency=32) as pool,
    ):
        results = pool.map(functools.partial(search, server.client()), range(64), chunksize=64)
        assert results == [-8 * number for number in range(64)]
        assert server.stats()["batches"] < 64 * 8 / 2


def test_tasks_wait_for_each_other_on_queues():
    queues = [shm_ring.Queue() for _ in range(141)]  # more than can be slept on at once

    def relay(source, target):
        target.put(source.get(timeout=PATIENCE) + 1)

    with Pool(1, context=FORK, concurrency=140) as pool:
        result = pool.starmap_async(relay, reversed(list(itertools.pairwise(queues))))
        queues[0].put(0)
        result.get(PATIENCE)
    assert queues[-1].get_nowait() == 140


def count_company(own, number):
    own.append(number)
    inherited = OWNER.get()
    OWNER.set(number)
    RUNNING.append(number)
    take_a_turn()
    company = len(RUNNING)
    RUNNING.remove(number)
    return company, (own, inherited, OWNER.get())


def test_up_to_n_tasks_run_and_each_has_its_own_arguments_and_variables():
    with Pool(1, OWNER.set, ("initializer",), context=FORK, concurrency=3) as pool:
        results = pool.map(functools.partial(count_company, []), range(30))
    assert max(company for company, _ in results) == 3
    assert [own for _, own in results] == [([n], "initializer", n) for n in range(30)]


@pytest.mark.parametrize(
    ("culprit", "error"), [(kill_own_worker, WorkerDied), (lambda: time.sleep(99), shm_ring.Error)]
)
def test_a_death_or_a_timeout_takes_the_running_tasks_and_no_others(culprit, error):
    never = shm_ring.Queue()
    with shm_ring.ProcessPoolExecutor(1, FORK, concurrency=3, task_timeout=0.5) as executor:
        running = [executor.submit(call) for call in (never.get, never.get, culprit)]
        queued = executor.submit(abs, -1)
        assert all(isinstance(future.exception(PATIENCE), error) for future in running)
        assert queued.result(PATIENCE) == 1


def test_each_task_keeps_its_modes_of_torch():
    torch = pytest.importorskip("torch")

    def modes():
        product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
        return product.requires_grad, product.is_inference(), product.dtype

    def run(names, wait=take_a_turn):
        blocks = {
            "grad": torch.enable_grad,
            "inference": torch.inference_mode,
            "bfloat16": lambda: torch.autocast("cpu"),
            "float16": lambda: torch.autocast("cpu", torch.float16),
        }
        seen = [modes()]
        with contextlib.ExitStack() as stack:
            for name in names:
                stack.enter_context(blocks[name]())
                wait()
                seen.append(modes())
        wait()
        return [*seen, modes()]

    cases = [[], *itertools.permutations(["grad", "inference", "bfloat16", "float16"], 2)]
    with torch.no_grad():
        expected = [run(names, wait=list) for names in cases]
    with Pool(1, torch.set_grad_enabled, (False,), context=FORK, concurrency=8) as pool:
        assert pool.map(run, cases) == expected


Pair = collections.namedtuple("Pair", "first second")


def test_collate_gives_the_default_batches():
    torch = pytest.importorskip("torch")
    from torch.utils.data import DataLoader, default_collate

    samples = [
        {
            "image": np.full((3, 2), number, np.uint8).T,
            "mixed": np.zeros(2, np.float32 if number % 2 else np.float64),
            "pair": Pair(torch.full((2,), number), np.float32(number)),
            "plain": (number, number / 2, True),
        }
        for number in range(10)
    ]
    context = shm_ring.get_context("fork")
    loader = DataLoader(
        samples, 4, num_workers=1, multiprocessing_context=context, collate_fn=shm_ring.collate
    )
    batches = list(loader)
    torch.testing.assert_close(batches, list(DataLoader(samples, 4)), rtol=0, atol=0)
    assert type(batches[0]["pair"]) is Pair and not batches[0]["image"].is_shared()
    assert shm_ring.collate(["a", "b"]) == default_collate(["a", "b"])
    for bad, error in ([np.zeros(1), np.zeros(2)], RuntimeError), ([np.array(["a"])], TypeError):
        with pytest.raises(error):
            shm_ring.collate(bad)


@pytest.mark.skipif(not find_spec("torch"), reason="it needs torch")
@alone
def test_many_tasks_with_shared_tensors_need_few_descriptors():
    import torch

    counts = [torch.zeros(600).share_memory_() for _ in range(20)]

    def count(counts, own, number):
        own += 1  # a tensor that is not shared is each task's own
        counts[-1][number] += own.item()

    task = functools.partial(count, counts, torch.zeros(1))
    with Pool(2, context=FORK, concurrency=64) as pool:
        pool.apply(task, (0,))
        before = len(os.listdir("/proc/self/fd"))
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (before + 300, most))
        pool.map(task, range(1, 300))
        list(pool.imap(task, range(300, 560)))
        for result in [pool.apply_async(task, (number,)) for number in range(560, 600)]:
            result.get(PATIENCE)
        assert counts[-1].tolist() == [1] * 600
        wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before)
