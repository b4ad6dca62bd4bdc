"""When graphs, their pools and their workspaces are freed, on the simulator and on a GPU."""

import gc
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from serving.models import ROW, assert_close, local, threaded

import shm_ring
from shm_ring.serving.backends import _cuda, _cuda_capture

from support import wait_until


class OwnLoader(torch.nn.Linear):
    """It has loading code, so each update captures it again. Its bias says how that will go."""

    def __init__(self, bias):
        super().__init__(4, 2)
        torch.nn.init.constant_(self.bias, bias)
        self.case = bias

    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.case = self.bias[0].item()

    def forward(self, x):
        y = super().forward(x)
        if self.case == WAITS and len(x) == 1:  # by then, a larger graph has been captured
            y.sum().item()
        if self.case == RAISES and len(x) == 1 and x.is_cuda:
            assert not torch.cuda.is_current_stream_capturing()
        return y


WAITS, RAISES = -1, -2
failures = pytest.mark.parametrize("failure", [WAITS, RAISES], ids=["waits", "raises"])


def with_graphs(model):
    return threaded(model, device="cuda", cuda_graphs=True, max_batch=2)


@pytest.mark.cuda
def test_graphs_that_are_captured_again_keep_their_workspace_when_the_old_ones_go():
    with with_graphs(OwnLoader(0)) as server, server.client() as policy:
        for bias in range(1, 5):
            server.update(model := OwnLoader(bias))
            gc.collect()
            torch.cuda.empty_cache()
            assert_close(policy(ROW + 1), local(model, ROW + 1))


@pytest.mark.cuda
@failures
def test_the_old_graphs_keep_their_workspace_when_a_new_capture_fails(failure):
    with with_graphs(model := OwnLoader(0)) as server, server.client() as policy:
        for bias in 1, 2:
            with pytest.raises(shm_ring.RemoteError, match="cannot be captured"):
                server.update(OwnLoader(failure))
            gc.collect()
            torch.cuda.empty_cache()
            assert_close(policy(ROW + 1), local(model, ROW + 1))
            server.update(model := OwnLoader(bias))


@pytest.mark.simulator
def test_each_new_capture_gives_the_old_pool_back(machine):
    with with_graphs(OwnLoader(0)) as server:
        for bias in range(1, 4):
            server.update(OwnLoader(bias))
            assert len(machine.allocator.pools) == 1


@pytest.mark.cuda
@pytest.mark.driver
def test_memory_does_not_grow_with_each_new_capture():
    reserved = []
    with with_graphs(OwnLoader(0)) as server:
        for bias in range(1, 13):
            server.update(OwnLoader(bias))
            reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[8:]) <= max(reserved[:4]), reserved


@pytest.mark.simulator
@failures
def test_a_failed_capture_leaves_the_allocator_as_it_was(machine, failure):
    with pytest.raises(shm_ring.RemoteError, match="cannot be captured"):
        with_graphs(OwnLoader(failure))
    assert not machine.allocator.recording
    wait_until(lambda: not machine.allocator.pools)
    gc.collect()
    with_graphs(OwnLoader(0)).close()


@pytest.mark.simulator
def test_close_frees_the_graphs_without_the_garbage_collector(machine):
    gc.disable()
    try:
        with_graphs(OwnLoader(0)).close()
        wait_until(lambda: not machine.allocator.pools, patience=5)
    finally:
        gc.enable()


@pytest.mark.cuda
def test_the_programs_own_garbage_graph_is_not_collected_during_a_capture():
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        torch.zeros(1, device="cuda")
        graph.capture_end()
    graphs = queue.SimpleQueue()
    graphs.put(graph)
    del graph

    def model(x):
        if graphs.qsize() and torch.cuda.is_current_stream_capturing():
            cycle = [graphs.get()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(100_000)]  # enough to start the collector, if it is on
        return x + 1

    with with_graphs(model) as server:
        assert_close(server.client()(ROW), ROW + 1)
        gc.collect()
    assert graphs.empty() and gc.isenabled()


@pytest.mark.simulator
def test_two_threads_take_turns_to_capture():
    x, inside = torch.zeros(1, device="cuda"), threading.Barrier(2)

    def meet():
        x.add_(1)
        with pytest.raises(threading.BrokenBarrierError):
            inside.wait(0.2)

    def capture(_):
        graphs = _cuda_capture.GraphSet(_cuda_capture.capture_stream(x.device))
        graphs.capture(meet)
        graphs.free()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(capture, range(2)))


@pytest.mark.cuda
def test_one_more_call_gets_graphs_and_those_of_the_others_stay(monkeypatch):
    class TwoWays(torch.nn.Linear):
        def wide(self, x):
            return self(x[:, :4])

    stages, warm, kept = _cuda.CudaBackend.stages, _cuda.CudaBackend.warm, []

    def stages_then_add(backend, calls, max_batch):
        made = stages(backend, calls[:1], max_batch)
        warm(backend, made, calls[:1], max_batch)
        before = dict(made[0].graphs)
        for stage in made:
            stage.add(calls[1:], max_batch)
        warm(backend, made, calls[1:], max_batch)
        kept.extend(made[0].graphs[key] is graph for key, graph in before.items())
        return made

    monkeypatch.setattr(_cuda.CudaBackend, "stages", stages_then_add)
    monkeypatch.setattr(_cuda.CudaBackend, "warm", lambda *_: None)
    model, wide = TwoWays(4, 2), torch.ones(4000).numpy()
    options = {"device": "cuda", "cuda_graphs": True, "max_batch": 2, "methods": {"wide": wide}}
    with threaded(model, **options) as server, server.client() as policy:
        assert_close([policy(ROW + 1), policy.methods.wide(wide)], [local(model, ROW + 1)] * 2)
    assert kept == [True, True]


@pytest.mark.cuda
def test_a_set_takes_more_graphs_after_a_failed_capture_and_keeps_those_it_has():
    x = torch.ones(2, 2, device="cuda")
    x @ x  # cuBLAS cannot start during a capture
    torch.cuda.synchronize()
    graphs = _cuda_capture.GraphSet(_cuda_capture.capture_stream(x.device))
    first, square = graphs.capture(lambda: x @ x)
    with pytest.raises(RuntimeError):
        graphs.capture(lambda: (x @ x).sum().item())
    second, cube = graphs.capture(lambda: x @ x @ x)
    x.fill_(2)
    first.replay()
    second.replay()
    assert (square[0, 0].item(), cube[0, 0].item()) == (8, 32)
    graphs.free()
