"""Signals to a whole job, exits at awkward moments, and what is said about a batcher's end."""

import os
import signal
import sys
import time

import numpy as np
import pytest
from serving.fragile import Fragile

import shm_ring

from support import PATIENCE, ROOT, is_running, python, run, wait_until


def serve(**options):
    return shm_ring.serve(Fragile(), example=0, backend="numpy", **options)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT"])
@pytest.mark.parametrize("action", [print, signal.SIG_IGN], ids=["handled", "ignored"])
def test_a_signal_that_the_owner_survives_does_not_end_the_batcher(name, action):
    number = signal.Signals[name]
    with serve() as server, server.client() as client:
        previous = signal.signal(number, action)  # as is usual, after the server has started
        try:
            os.kill(server.pids[0], number)
            time.sleep(0.1)
            assert client(1, timeout=PATIENCE) == 1
        finally:
            signal.signal(number, previous)


@pytest.mark.parametrize(
    ("number", "words"),
    [(None, "exited with status 42"), (signal.SIGTERM, "SIGTERM"), (signal.SIGKILL, "SIGKILL")],
)
def test_everybody_is_told_how_the_batcher_ended(number, words, caplog):
    with serve() as server:
        if number:
            os.kill(server.pids[0], number)
        else:
            server.client().submit(Fragile.POISON)
        wait_until(lambda: words in caplog.text and server._attached().core.status().finished)
        assert server.pids == []
        attached = shm_ring.Channel.attach(server.name)
        for call in server.client(), attached.client(), lambda _: server.update(Fragile()):
            with pytest.raises(shm_ring.PeerDied, match=words):
                call(1)
        listed = run([sys.executable, "-m", "shm_ring", "ls"]).stdout
        assert f"{server.name}  server, but its batcher is dead" in listed


def test_an_update_times_out_on_a_stopped_batcher_and_is_then_applied_whole():
    with serve() as server, server.client() as client:
        os.kill(server.pids[0], signal.SIGSTOP)
        for value, fate in (1, "on its way"), (2, "not sent"):
            with pytest.raises(shm_ring.Timeout, match=fate):
                server.update(dict.fromkeys("abc", np.array(value)), timeout=0.1)
        os.kill(server.pids[0], signal.SIGCONT)
        assert server.update({}, strict=False, timeout=PATIENCE) == 2
        assert client(0) == 3


def test_a_batcher_whose_model_keeps_the_gil_ends_with_its_owner():
    script = """
        import ctypes, os, signal, shm_ring

        def model(x):
            if x.any():
                ctypes.PyDLL(None).sleep(1000)
            return x

        server = shm_ring.serve(model, example=0, backend="numpy", check_batching=False)
        pending = server.client().submit(1)
        while not server.stats()["batches"]:
            pass
        print(server.pids[0], flush=True)
        os._exit(0)
    """
    batcher = int(run(python(script), patience=PATIENCE).stdout)
    wait_until(lambda: not is_running(batcher))  # its output closes just before it has gone


@pytest.mark.parametrize(
    "work", ["torch.ones(300, 300) @ torch.ones(300, 300)", "time.sleep(1000)"]
)
def test_a_script_ends_well_while_its_in_process_model_runs(work):
    script = f"""
        import time, shm_ring, torch

        def model(x):
            while x.any():
                {work}
            return x

        server = shm_ring.serve(
            model, example=0, device="cpu", in_process=True, check_batching=False
        )
        pending = server.client().submit(1)
        while not server.stats()["batches"]:
            time.sleep(0.01)
    """
    assert run(python(script), patience=PATIENCE).stderr == ""


def test_serve_and_close_may_be_interrupted_anywhere():
    script = """
        import gc, sys, threading, shm_ring, support
        from serving.fragile import Fragile

        def start_and_stop():
            shm_ring.serve(Fragile(), example=0, backend="numpy", in_process=True).close()

        def start(thread, start=threading.Thread.start):
            counting = sys.getprofile()  # Python's own start() does not survive an interrupt
            sys.setprofile(None)
            start(thread)
            sys.setprofile(counting)

        threading.Thread.start = start
        start_and_stop()
        for points, _ in enumerate(support.signal_at_each_point(start_and_stop)):
            pass
        del _
        gc.collect()
        support.wait_until(lambda: len(sys._current_frames()) == 1)
        assert points > 100 and not support.segments()
    """
    run(python(script), cwd=ROOT / "tests")
