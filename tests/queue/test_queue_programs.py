"""Programs written for multiprocessing, with only the import or the context changed."""

import concurrent.futures
import gc
import logging.handlers
import operator

import pytest
import queue_actors

import shm_ring

from support import PATIENCE, succeeds


@pytest.fixture
def ours(context):
    return shm_ring.get_context(context.get_start_method())


def test_workers_with_sentinels_and_join(ours):
    tasks, results = ours.JoinableQueue(4), ours.Queue()
    workers = [ours.Process(target=queue_actors.square, args=(tasks, results)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for task in [*range(300), None, None, None]:
        tasks.put(task)
    tasks.close()
    tasks.join()
    assert all(map(succeeds, workers))  # before the results are read
    assert sorted(queue_actors.drain(results)) == [n * n for n in range(300)]


def test_logging(ours):
    queue, kept = ours.Queue(-1), logging.handlers.BufferingHandler(999)
    listener = logging.handlers.QueueListener(queue, kept)
    workers = [ours.Process(target=queue_actors.log, args=(queue, name)) for name in "ab"]
    for worker in workers:
        worker.start()
    listener.start()
    assert all(map(succeeds, workers))
    listener.stop()
    for name in "ab":
        lines = [record.getMessage() for record in kept.buffer if record.name == name]
        assert lines == [f"line {number}" for number in range(50)]


def test_pools_keep_working_and_take_a_queue(ours):
    queue = ours.Queue()
    with ours.Pool(1) as pool:
        pool.starmap(queue_actors.send, [(queue, [1]), (queue, [2])])
    with concurrent.futures.ProcessPoolExecutor(1, ours) as executor:
        executor.submit(queue.put, 3).result(PATIENCE)
    assert queue_actors.drain(queue) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_data_loader(ours):
    """Persistent workers, an early break, and a worker that raises."""
    torch = pytest.importorskip("torch")
    data, order = torch.arange(40), list(range(40))
    before = queue_actors.files()
    loader = torch.utils.data.DataLoader(
        data, 4, sampler=order, num_workers=2, persistent_workers=True, multiprocessing_context=ours
    )
    for _ in loader:
        break
    assert torch.equal(torch.cat(list(loader)), data)
    order[9] = 99
    with pytest.raises(IndexError, match="DataLoader worker"):
        list(loader)
    order[9] = 9
    assert torch.equal(torch.cat(list(loader)), data)
    loader._iterator._shutdown_workers()  # a worker's exception holds the iterator in a cycle
    del loader
    gc.collect()
    assert queue_actors.files() <= before


def test_a_data_loaders_epochs_leave_no_queue_behind():
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader(
        torch.arange(8),
        num_workers=1,
        collate_fn=operator.itemgetter(0),
        multiprocessing_context=shm_ring.get_context("fork"),
    )
    before = queue_actors.files()
    for _ in range(3):
        assert next(iter(loader)) == 0 and sum(loader) == 28
    assert queue_actors.files() <= before


def test_large_tensors_arrive_whole_and_can_be_resized():
    torch = pytest.importorskip("torch")
    queue, first, second = shm_ring.Queue(), torch.rand(300, 400), torch.rand(70_000)
    items = [first, [second, first.numpy().copy(), first], (first.T, first[1])] * 2
    queue.put_many(items)
    got = [queue.get(), queue.get(), queue.get(), *queue.get_many(3)]
    torch.testing.assert_close(got, items, rtol=0, atol=0)
    for tensor in got[0], got[1][0], got[2][0], got[3]:
        assert tensor.resize_(1 << 20).shape == (1 << 20,)
