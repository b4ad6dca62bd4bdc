"""The process layer by itself, under every way to start a worker."""

import logging
import multiprocessing
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from process import jobs

from shm_ring._process.signals import uninterrupted
from shm_ring._process.start import Interpreter, StartMethod
from shm_ring._process.worker import Worker

from support import PATIENCE, START_METHODS, is_running, python, run, wait_until


@pytest.fixture(params=[*START_METHODS, "interpreter"])
def how(request):
    if request.param == "interpreter":
        return Interpreter(descriptors=(), environment={})
    return StartMethod(multiprocessing.get_context(request.param), name="test")


@contextmanager
def started(how, function, *args):
    worker = Worker(how, function, *args)
    try:
        yield worker
    finally:
        worker.kill()
        worker.hang_up()


def test_an_exception_is_named_in_its_fate(how):
    with started(how, jobs.divide, 6) as worker:
        worker.send(3)
        assert worker.receive(PATIENCE) == 2
        worker.send(0)
        assert worker.receive(PATIENCE) is None
        worker.stop(PATIENCE)
        assert "exited with status 1 after ZeroDivisionError" in worker.fate()


@pytest.mark.parametrize("ending", ["hang up", "crash"])
def test_what_it_started_ends_with_it(how, ending):
    with started(how, jobs.start_helper) as worker:
        helper = worker.receive(PATIENCE)
        if ending == "hang up":
            worker.hang_up()
        else:
            os.kill(worker.pid, signal.SIGKILL)
            worker.stop(PATIENCE)
            assert "died of SIGKILL" in worker.fate()
        wait_until(lambda: worker.has_ended() and not is_running(helper))


def test_an_interpreter_gets_descriptors_and_passes_on_its_log(tmp_path, caplog):
    (tmp_path / "note").write_text("hello")
    with open(tmp_path / "note") as file, caplog.at_level(logging.INFO, "jobs"):
        how = Interpreter(descriptors=[file.fileno()], environment={"WHOM": "you"})
        with started(how, jobs.log_file, file.fileno()) as worker:
            assert worker.receive(PATIENCE) is None
    assert caplog.messages == ["hello you"]


def test_handlers_run_after_an_uninterrupted_call():
    events = []

    def call():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGUSR1)
        events.append("call")

    previous = signal.signal(signal.SIGUSR1, lambda *_: events.append("handler"))
    try:
        with pytest.raises(KeyboardInterrupt):
            uninterrupted(call)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert events == ["call", "handler", "handler"]


def test_a_handler_that_was_not_put_back_returns_with_its_next_signal():
    events = []

    def handler(*_):
        events.append("handler")

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        left_behind = uninterrupted(lambda: signal.getsignal(signal.SIGUSR1))
        signal.signal(signal.SIGUSR1, left_behind)
        signal.raise_signal(signal.SIGUSR1)
        assert events == ["handler"] and signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_worker_whose_exit_code_was_lost_is_let_go():
    how = StartMethod(multiprocessing.get_context("fork"), name="test")
    with started(how, jobs.divide, 6) as worker:
        os.kill(worker.pid, signal.SIGKILL)
        os.waitpid(worker.pid, 0)
        assert worker.has_ended() and worker.process not in multiprocessing.active_children()


def test_exit_hooks_run_in_their_order_and_past_an_error():
    code = """
        from functools import partial
        from shm_ring._process import exit

        exit.ensure(lambda: 1 / 0, exit.Step.LEAVE_SEATS)
        for step in reversed(exit.Step):
            exit.ensure(partial(print, step.value), step)
    """
    done = run(python(code))
    assert done.stdout.split() == list("123456") and "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize(("ending", "is_failing"), [("raise", True), (3, True), (0, False)])
def test_a_childs_exit_hooks_know_whether_it_failed(context, tmp_path, ending, is_failing):
    child = context.Process(target=jobs.note_at_exit, args=(tmp_path / "note", ending))
    child.start()
    child.join(PATIENCE)
    assert (tmp_path / "note").read_text() == str(is_failing)


def test_the_file_that_llvms_openmp_leaves_is_removed(how):
    with started(how, jobs.divide, 6) as worker:
        path = Path(f"/dev/shm/__KMP_REGISTERED_LIB_{worker.process.pid}_{os.getuid()}")
        path.touch()
        try:
            worker.hang_up()
            worker.stop(PATIENCE)
            assert not path.exists()
        finally:
            path.unlink(missing_ok=True)
