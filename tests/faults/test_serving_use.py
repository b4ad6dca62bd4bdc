"""A server in awkward places and under awkward use."""

import multiprocessing
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest
import torch
from serving import actors
from serving.models import ROW, batchers, count, threaded

import shm_ring

from support import FORK, PATIENCE, python, run, succeeds, wait_until, with_dev_shm


def moody(x, state):
    if (x == -1).any():
        raise ValueError("minus one")
    return (x[:, None], state + x) if (x == -2).any() else count(x, state)


@pytest.fixture(scope="module")
def server():
    with shm_ring.serve(moody, example=0, state=0, clients=256, device="cpu") as server:
        yield server


@pytest.mark.parametrize(
    ("bad", "message"), [(-1, r"(?s)ValueError: minus one.*in moody"), (-2, "batch-first")]
)
def test_the_model_raises_or_returns_the_wrong_layout_for_one_batch(server, bad, message):
    with server.client() as policy:
        assert policy(5) == 5
        with pytest.raises(shm_ring.RemoteError, match=message):
            policy(bad)
        assert policy(1) == 6


def test_one_actor_sends_shape_1_for_a_scalar(server):
    with server.client() as wrong, server.client() as right:
        pending = right.submit(4)
        with pytest.raises(shm_ring.SpecError, match=r"\(\).*\(1,\)"):
            wrong([4])
        assert (pending.result(), wrong(1)) == (4, 1)


def test_an_unrelated_interpreter_attaches_and_exits(server):
    script = "import sys, shm_ring; print(shm_ring.Channel.attach(sys.argv[1]).client()(3))"
    for _ in range(2):
        done = run(python(script, server.name))
        assert (done.stdout, done.stderr) == ("3\n", "")


def test_a_handle_used_or_not_crosses_each_start_method(server, context):
    with server.client() as used, context.Pool(1) as pool:
        assert used(10) == 10
        assert pool.map(actors.count_to_three, [used, server.client()], 1) == [[1, 2, 3]] * 2
        assert used(10) == 20


def test_pool_map_with_maxtasksperchild_1_and_more_tasks_than_seats(context):
    with threaded(count, example=0, state=0, clients=2) as server:
        with context.Pool(2, maxtasksperchild=1) as pool:
            assert pool.map(actors.count_to_three, [server.client()] * 6, 1) == [[1, 2, 3]] * 6
            pool.close()  # leaving the block would kill a worker that still has its seat
            pool.join()
        assert server.stats()["clients_lost"] == 0


def cpu_share(processes, activity):
    def used():
        return np.array([sum(process.cpu_times()[:2]) for process in processes])

    before, began = used(), time.monotonic()
    activity()
    return (used() - before) / (time.monotonic() - began)


def test_nothing_happens_for_a_while_or_one_request_comes_every_5_ms(server):
    def trickle():
        for _ in range(200):
            policy(0)
            time.sleep(0.005)

    processes = [psutil.Process(), *batchers()]
    with server.client() as policy:
        policy(0)
        assert (cpu_share(processes, lambda: time.sleep(1)) < 0.05).all()
        assert (cpu_share(processes, trickle) < 0.35).all()  # a process that spins has 1


def test_256_actors_on_two_cores_and_nobody_starves(server):
    # Forked from an interpreter without torch, because 256 forks of this one are slow.
    script = """
        import multiprocessing, sys, time, shm_ring
        fork = multiprocessing.get_context("fork")
        counts, stop, start = fork.RawArray("q", 256), fork.RawValue("b"), fork.Barrier(257)

        def actor(policy, me):
            start.wait()
            while not stop.value:
                assert policy(1) == counts[me] + 1
                counts[me] += 1

        policy = shm_ring.Channel.attach(sys.argv[1]).client()
        crowd = [fork.Process(target=actor, args=(policy, me), daemon=True) for me in range(256)]
        for each in crowd:
            each.start()
        start.wait(60)
        deadline = time.monotonic() + 30
        while min(counts) < 1 and time.monotonic() < deadline:
            time.sleep(0.05)
        first = list(counts)
        while sum(counts) - sum(first) < 256 * 100 and time.monotonic() < deadline:
            time.sleep(0.05)
        print(*(now - then for now, then in zip(list(counts), first)))
        stop.value = True
        for each in crowd:
            each.join()
        sys.exit(any(each.exitcode for each in crowd))
    """
    before = server.stats()
    counts = np.array(run(python(script, server.name)).stdout.split(), int)
    assert len(counts) == 256 and counts.min() > counts.mean() / 5
    # Throughput holds because batches grow with the crowd; the benchmarks time it.
    after = server.stats()
    assert after["rows"] - before["rows"] > 4 * (after["batches"] - before["batches"])


def test_results_are_kept_while_the_buffers_are_reused():
    with threaded(lambda x: x) as server, server.client() as policy:
        replies = [policy(ROW + i) for i in range(100)]
    assert [reply[0] for reply in replies] == list(range(100))


def test_the_model_is_defined_in_a_notebook_cell_and_the_cell_is_run_again():
    cell = """
        import collections, shm_ring, torch
        Out = collections.namedtuple("Out", "y")
        def helper(x):
            return GAIN * x
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.bias = torch.nn.Parameter(torch.tensor(GAIN))
            def forward(self, x):
                return Out(helper(x) + self.bias)
        server = shm_ring.serve(Net(), example=0.0, device="cpu")
        reply = server.client()(10.0)
        print(type(reply) is Out, reply.y, server.update(Net()))
    """
    kernel = """
        import sys, psutil
        assert "__file__" not in globals()
        for GAIN in 1.0, 2.0:
            exec(compile(sys.argv[1], "<cell>", "exec"), globals())
        print(len(psutil.Process().children()))
    """
    done = run(python(kernel, textwrap.dedent(cell)))
    assert (done.stdout, done.stderr) == ("True 11.0 1\nTrue 22.0 1\n1\n", "")


def test_a_script_with_no_main_guard_that_never_closes(tmp_path):
    (tmp_path / "beside.py").write_text("def double(x):\n    return 2 * x\n")
    script = """
        import threading, beside, shm_ring
        print("once", flush=True)
        def start():
            global server
            server = shm_ring.serve(beside.double, example=0, device="cpu")
        thread = threading.Thread(target=start)  # the batcher must outlive this thread
        thread.start()
        thread.join()
        print(server.client()(21))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    done = run([sys.executable, tmp_path / "job.py"])
    assert (done.stdout, done.stderr) == ("once\n42\n", "")


def serve_and_return(pid):
    assert multiprocessing.current_process().daemon
    server = shm_ring.serve(torch.neg, example=0, device="cpu")
    assert server.client()(1) == -1
    (pid.value,) = (batcher.pid for batcher in batchers())


def test_a_daemonic_worker_serves():
    pid = FORK.RawValue("q")
    worker = FORK.Process(target=serve_and_return, args=(pid,), daemon=True)
    worker.start()
    assert succeeds(worker, 3 * PATIENCE)
    wait_until(lambda: not psutil.pid_exists(pid.value))


def test_weights_larger_than_dev_shm_go_through_and_take_no_room_there():
    script = """
        import os, shm_ring, torch
        model, row = torch.nn.Linear(1024, 1024, bias=False), torch.ones(1024)
        with shm_ring.serve(model, example=row, device="cpu", in_process=True) as server:
            free = os.statvfs("/dev/shm").f_bavail
            assert server.update({"weight": torch.ones(1024, 1024)}) == 1
            assert os.statvfs("/dev/shm").f_bavail == free
            assert (server.client()(row) == 1024).all()
        assert all(name.startswith("__KMP") for name in os.listdir("/dev/shm"))  # conda's OpenMP
    """
    run([*with_dev_shm("1m"), *python(script)])


def test_a_sender_that_cannot_reach_the_owner_goes_through_dev_shm():
    script = """
        import pickle, pytest, shm_ring, torch
        from shm_ring.serving.owner._update import Sender
        model, row = torch.nn.Linear(1024, 1024), torch.zeros(1024)
        with shm_ring.serve(model, example=row, device="cpu", in_process=True) as server:
            far = pickle.loads(pickle.dumps(server))
            far._sender = Sender(far._attached())
            far._sender._store.use_memfd(999)  # as the owner's /proc looks from another namespace
            with pytest.raises(shm_ring.SegmentError, match="--shm-size"):
                far.update(model)
            for version, sender in enumerate([far, server, far], 1):
                bias = torch.full((1024,), float(version))
                assert sender.update({"bias": bias}, strict=False) == version
                assert (server.client()(row) == version).all()
    """
    run([*with_dev_shm("1m"), *python(script)])
