"""Ctrl-C at every point of every call: no stale step, no lost step, and nothing left behind."""

import contextlib
import functools
import itertools
import os
import signal
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError
from vector_envs import Scripted, scripted

from shm_ring.vector import VectorEnv, _engine

from support import PATIENCE, is_running, python, run, signal_at_each_point, wait_until

# Python reports and drops an interrupt that lands in a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

# For the tests that start a worker at each point. Python 3.14's default way is far slower.
forked = functools.partial(VectorEnv, context="fork")


class Verbose(Scripted):
    """Its replies are large."""

    def step(self, action):
        return *super().step(action)[:4], {"echo": bytes([action]) * 20_000}


@pytest.fixture(params=[(Scripted, False), (Verbose, True)], ids=["small", "large"])
def envs(request):
    kind, restart = request.param
    with closing(VectorEnv([kind] * 3, workers=2, restart=restart)) as envs:
        envs.reset()
        yield envs


def interrupted(call, stride=1):
    """With a stride, only every so many points are tried, as `call` is slow to prepare."""
    runs = 0

    def attempt():
        while runs % stride:
            os.getpid()
        return call()

    for interrupt in signal_at_each_point(attempt if stride > 1 else call):
        if runs % stride == 0:
            yield interrupt
        runs += 1
    assert runs > 10


@pytest.mark.parametrize("name", ["step", "reset", "call", "set_attr"])
def test_the_next_step_is_its_own(envs, name):
    arguments = {"step": [np.ones(3, int)], "call": ["number"], "set_attr": ["x", 1]}.get(name, [])
    actions = itertools.cycle(range(2, 99))
    for _ in interrupted(lambda: getattr(envs, name)(*arguments)):
        obs, *_, info = envs.step([action := next(actions)] * 3)
        assert obs[:, 2].tolist() == [action] * 3
        assert all(echo[0] == action for echo in info.get("echo", ()))
        assert len(set(obs[:, 1])) == 1, "a call reaches all environments, or none"


def test_step_wait_can_be_called_again(envs):
    envs.step_async([1] * 3)
    for steps, _ in enumerate(interrupted(envs.step_wait), 1):
        assert envs.step_wait(PATIENCE)[0][:, 1].tolist() == [steps] * 3
        envs.step_async([1] * 3)


def test_recv_takes_nothing(envs):
    envs.send([1] * 3)
    for steps, _ in enumerate(interrupted(lambda: envs.recv(2)), 1):
        assert envs.recv(3, timeout=PATIENCE)[0][:, 1].tolist() == [steps] * 3
        envs.send([1] * 3)


def test_send_steps_once_or_not_at_all(envs):
    for steps, _ in enumerate(interrupted(lambda: envs.send([1, 1], [2, 0])), 1):
        with contextlib.suppress(AlreadyPendingCallError):
            envs.send([1, 1], [2, 0])
        assert envs.recv(2, timeout=PATIENCE)[0][:, 1].tolist() == [steps] * 2


@pytest.mark.slow
def test_a_restart_can_be_interrupted():
    with closing(forked(scripted(1), restart=True)) as envs:

        def kill():
            envs.reset()
            envs.step([1])
            os.kill(pid := envs.pids[0], signal.SIGKILL)
            wait_until(lambda: not is_running(pid))
            envs.step_async([2])
            envs._engine._next_check = 0

        kill()
        for interrupt in interrupted(lambda: envs.step_wait(PATIENCE), stride=13):
            if interrupt:
                obs, _, _, truncated, _ = envs.step_wait(PATIENCE)
                assert obs.tolist() == [[0, 1, 1]] and truncated[0]
            kill()


@pytest.mark.slow
def test_an_interrupted_start_leaves_nothing(monkeypatch):
    monkeypatch.setattr(_engine, "name_classes", lambda: None)  # a long loop that opens nothing
    made = []
    for _ in interrupted(lambda: made.append(forked(scripted(2), workers=2)), stride=37):
        while made:
            made.pop().close()
    made.pop().close()


@pytest.mark.slow
def test_close_can_be_called_again():
    current = [forked(scripted(1))]
    for _ in interrupted(lambda: current[0].close(terminate=True), stride=3):
        current[0].close(terminate=True)
        assert current[0].closed
        wait_until(lambda: not is_running(current[0].pids[0]))
        current[0] = forked(scripted(1))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupts_together_with_kills_leak_no_descriptor(number):
    code = """
        import contextlib, gc, os, random, signal, sys
        from vector_envs import scripted
        from shm_ring.vector import VectorEnv

        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt

        def descriptors():
            gc.collect()
            return len(os.listdir("/proc/self/fd"))

        armed, number = False, int(sys.argv[1])
        signal.signal(number, interrupt)
        signal.signal(signal.SIGPROF, lambda *_: signal.raise_signal(number))
        os.register_at_fork(before=lambda: random.random() < 0.3 and signal.raise_signal(number))
        random.seed(0)
        at_start = descriptors()
        envs = VectorEnv(scripted(2), restart=True, context="fork")
        envs.reset()
        running = descriptors()
        for _ in range(15):
            os.kill(envs.pids[0], signal.SIGKILL)
            envs._engine._next_check = 0
            with contextlib.suppress(KeyboardInterrupt):
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_PROF, 1e-4, 1e-4)
                    envs.step([0, 0])
                finally:
                    armed = False
            signal.setitimer(signal.ITIMER_PROF, 0)
            for _ in range(3):
                envs.step([0, 0])
        print(descriptors() - running)
        envs.close()
        del envs
        print(descriptors() - at_start)
    """
    assert run(python(code, int(number)), cwd=Path(__file__).parent).stdout.split() == ["0", "0"]
