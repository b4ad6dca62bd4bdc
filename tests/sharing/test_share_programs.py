"""Whole programs give the same results with `share` as with `share_memory()`, under each method."""

import functools
import multiprocessing

import psutil
import pytest
import torch
from sharing_programs import PROGRAMS
from sharing_support import assert_same, in_actor
from torch import nn

import shm_ring

from support import FORK, PATIENCE, START_METHODS

pytestmark = pytest.mark.usefixtures("cpu_batcher")


def run_in_forks(function, arguments, meanwhile=None):
    """Each process inherits the model."""
    results = shm_ring.Queue()

    def work(index, argument):
        torch.set_num_threads(1)
        results.put((index, function(argument)))

    processes = [FORK.Process(target=work, args=pair, daemon=True) for pair in enumerate(arguments)]
    for process in processes:
        process.start()
    if meanwhile:
        meanwhile()
    found = dict(results.get(timeout=PATIENCE) for _ in processes)
    for process in processes:
        process.join()
    return [found[index] for index in sorted(found)]


@pytest.fixture(scope="module", params=START_METHODS)
def run(request):
    if request.param == "fork":
        yield run_in_forks
        return
    # The pool is older than every model.
    with multiprocessing.get_context(request.param).Pool(2, torch.set_num_threads, [1]) as pool:

        def run_in_pool(function, arguments, meanwhile=None):
            results = pool.map_async(function, arguments, chunksize=1)
            if meanwhile:
                meanwhile()
            return results.get(2 * PATIENCE)

        yield run_in_pool


@functools.cache
def oracle(program):
    torch.manual_seed(0)
    return program(nn.Module.share_memory, run_in_forks)[0]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_with_one_line_changed(program, run):
    expected = oracle(program)
    torch.manual_seed(0)
    results, models = program(functools.partial(shm_ring.share, device="cpu"), run)
    assert_same(results, expected)
    for stats in map(shm_ring.stats, models):
        assert stats["requests"] >= 6
        if program.__name__ != "stable_baselines":
            assert set(stats["unserved"].values()) <= {
                "it is called with gradients",
                "it takes no tensor",
            }


def test_a_large_table_is_in_memory_once():
    def look_up(table):
        before = psutil.Process().memory_full_info().uss
        with torch.no_grad():
            rows = [table(torch.tensor([row])) for row in range(0, 2_000_000, 20_000)]
        return len(rows), psutil.Process().memory_full_info().uss - before

    table = shm_ring.share(nn.Embedding.from_pretrained(torch.zeros(2_000_000, 16)), device="cpu")
    batcher = psutil.Process(shm_ring.stats(table)["pids"][0])
    before = batcher.memory_full_info().uss
    count, growth = in_actor(look_up, table)
    assert count == shm_ring.stats(table)["requests"] == 100
    assert max(growth, batcher.memory_full_info().uss - before) < table.weight.nbytes / 3
