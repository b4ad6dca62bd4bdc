"""Environments that raise, exit, die or hang, owners that are killed, and small machines."""

import asyncio
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import threading
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from gymnasium.error import ClosedEnvironmentError
from vector_envs import (
    BAD_SHAPE,
    END,
    EXIT,
    HANG,
    HOLD_GIL,
    KILL,
    RAISE,
    SLOW,
    Picky,
    Scripted,
    scripted,
)

import shm_ring
from shm_ring.vector import VectorEnv

from support import (
    PATIENCE,
    START_METHODS,
    is_running,
    python,
    run,
    segments,
    wait_until,
    with_dev_shm,
)

HERE = Path(__file__).parent


@pytest.fixture
def envs(tmp_path):
    envs = VectorEnv(scripted(4, tmp_path), workers=2)
    envs.reset()
    yield envs
    envs.close(terminate=True)


def test_an_exception_has_its_type_index_and_traceback(envs):
    with pytest.raises(
        Picky, match=r"(?s)code 7 at the gate \(in environment 2\).*in obey"
    ) as info:
        envs.step([0, 0, RAISE, RAISE])
    assert info.value.code == 7
    envs.set_attr("on_reset", [0, RAISE, 0, 0])
    with pytest.raises(Picky, match="environment 1"):
        envs.reset()
    envs.set_attr("on_reset", 0)
    assert envs.reset()[0][:, 1].tolist() == [0] * 4
    with pytest.raises(ValueError, match=r"expected shape \(3,\), got \(1,\) \(in environment 3"):
        envs.step([0, 0, 0, BAD_SHAPE])


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("key"),
        lambda: FileNotFoundError(2, "gone", "file"),
        lambda: UnicodeDecodeError("ascii", b"\xff", 0, 1, "high"),
        lambda: ValueError(threading.Lock()),
        lambda: RuntimeError("long" * 100_000),
        lambda: ExceptionGroup("two", [ValueError(), Picky(1, 2)]),
        lambda: shm_ring.Closed("its own ring"),
        StopIteration,
        KeyboardInterrupt,
        asyncio.CancelledError,
    ],
)
def test_any_exception_arrives(envs, make):
    def fail(env):
        raise make()

    with pytest.raises(type(make()), match="environment 0"):
        envs.call("run", fail)
    envs.step([0] * 4)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Slotted(Exception):
    __slots__ = ("code",)

    def __new__(cls, *, code):
        return super().__new__(cls)

    def __init__(self, *, code):
        self.code = code

    def __str__(self):
        return f"code {self.code}"


class Missing(FileNotFoundError):
    def __init__(self, code):
        super().__init__(2, "gone", "level.map")
        self.code = code


class Holding(Exception):
    def __init__(self, code):
        self.code, self.lock = code, threading.Lock()

    def __str__(self):
        return f"locked: {self.lock.locked()}"


@pytest.mark.parametrize("kind", [Frozen, Slotted, Missing, Holding])
def test_an_exception_that_does_not_pickle_keeps_its_type_text_and_fields(envs, kind):
    def fail(env):
        raise kind(code=7)

    with pytest.raises(kind, match="environment 0") as caught:
        envs.call("run", fail)
    assert caught.value.code == 7 and str(caught.value).startswith(str(kind(code=7)))


def test_recv_raises_for_one_environment_and_keeps_the_others(envs):
    envs.send([1, RAISE, 3, 4])
    with pytest.raises(Picky, match="environment 1"):
        envs.recv()
    assert envs.recv()[0][:, 2].tolist() == [1, 3, 4]


def test_a_step_after_the_end_needs_a_reset_when_autoreset_is_disabled():
    with closing(VectorEnv(scripted(2), autoreset_mode="Disabled")) as envs:
        envs.reset()
        envs.step([0, END])
        with pytest.raises(AssertionError, match="environment 1"):
            envs.step([0, 0])


@pytest.mark.parametrize(
    ("value", "kind"), [(threading.Lock(), TypeError), (Picky(1, 2), TypeError), ("a", ValueError)]
)
def test_an_info_that_cannot_travel_or_batch_names_its_environment(value, kind):
    class Odd(Scripted):
        def step(self, action):
            return *super().step(action)[:4], {"key": value if action else 0}

    with closing(VectorEnv([Odd] * 2, workers=2, context="fork")) as envs:
        envs.reset()
        with pytest.raises(kind, match="environment 1"):
            envs.step([0, 1])
        envs.reset()


def test_a_second_environment_that_fails_to_build_names_workers(tmp_path):
    def make():
        if "EMULATOR" in os.environ:
            raise OSError("one emulator to a process")
        os.environ["EMULATOR"] = "running"
        return Scripted(0, tmp_path)

    with pytest.raises(OSError, match=r"(?s)environment 1.*workers=len\(env_fns\)"):
        VectorEnv([make] * 3, workers=1)
    assert (tmp_path / "closed 0").exists()
    VectorEnv([make] * 3).close()


def test_a_death_while_building_is_reported():
    with pytest.raises(shm_ring.PeerDied, match="status 5 in environment 1"):
        VectorEnv([Scripted, partial(os._exit, 5)], restart=True)


def test_an_error_in_close_is_raised_after_all_are_closed(tmp_path):
    class Stuck(Scripted):
        def close(self):
            raise OSError("cannot save")

    envs = VectorEnv([Stuck, partial(Scripted, 1, tmp_path)], workers=1)
    with pytest.raises(OSError, match="environment 0"):
        envs.close()
    assert envs.closed and (tmp_path / "closed 1").exists()


@pytest.mark.parametrize(("order", "how"), [(EXIT, "status 3"), (KILL, "SIGKILL")])
def test_a_death_ends_all_and_says_how(envs, order, how):
    with pytest.raises(shm_ring.PeerDied, match=f"environments 2, 3 .*{how}.* in environment 3"):
        envs.step([HANG, 0, 0, order])
    wait_until(lambda: not any(map(is_running, envs.pids)))
    with pytest.raises(shm_ring.PeerDied):
        envs.reset()
    envs.close()
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()


def test_a_death_is_seen_while_other_workers_keep_answering(envs):
    os.kill(envs.pids[1], signal.SIGKILL)
    with pytest.raises(shm_ring.PeerDied, match="SIGKILL"):
        wait_until(lambda: envs.send([0], [0]) or not envs.recv())


def test_a_timeout_names_the_environment_and_the_step_can_still_be_had(envs, tmp_path):
    envs.step_async([1, 2, 3, SLOW])
    wait_until(lambda: envs._engine.workers[1].running() == 3)
    with pytest.raises(multiprocessing.TimeoutError, match=r"2, 3; still running: .*3"):
        envs.step_wait(0.05)
    (tmp_path / "go").touch()
    assert envs.step_wait(PATIENCE)[0][:, 2].tolist() == [1, 2, 3, SLOW]


def test_a_step_that_timed_out_is_never_taken_for_the_next(envs, tmp_path):
    envs.step_async([SLOW] * 4)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0)
    envs.step_async([8] * 4)
    (tmp_path / "go").touch()
    assert envs.step_wait()[0][:, 1:].tolist() == [[2, 8]] * 4


@pytest.mark.parametrize("options", [{}, {"timeout": 0.1}, {"terminate": True}], ids=str)
def test_close_ends_a_hung_worker(envs, options):
    envs.step_async([0, 0, HOLD_GIL, 0])
    envs.close(**options)
    assert not any(map(is_running, envs.pids))


OWNER = """
    import subprocess, sys
    from vector_envs import *
    from shm_ring.vector import VectorEnv

    envs = VectorEnv([lambda: Scripted()] * 2, context=sys.argv[1], daemon=False, workers=2)
    envs.reset()
    helpers = envs.call("run", lambda env: subprocess.Popen(["sleep", "1000"]).pid)
    envs.step_async([0, int(sys.argv[2])])
    print(*envs.pids, *helpers, flush=True)
"""


def start_owner(rest, *args):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = python(OWNER + rest, *args)
    owner = subprocess.Popen(command, text=True, cwd=HERE, process_group=0, **pipes)
    pids = [int(pid) for pid in owner.stdout.readline().split()]
    assert len(pids) == 4, owner.communicate()
    return owner, pids


@pytest.mark.parametrize("method", START_METHODS)
def test_nothing_outlives_an_owner_that_is_killed(method):
    """The script has no file and no main guard, like a notebook's."""
    before = segments()
    owner, pids = start_owner("    envs.step_wait()", method, HOLD_GIL)
    owner.kill()
    owner.communicate(timeout=PATIENCE)
    wait_until(lambda: not any(map(is_running, pids)))
    assert segments() == before


def test_an_owner_that_never_closes_exits_quietly():
    owner, pids = start_owner("", "fork", 0)
    assert owner.communicate(timeout=PATIENCE) == ("", "") and owner.returncode == 0
    wait_until(lambda: not any(map(is_running, pids)))


def test_ctrl_c_reaches_only_the_owner():
    owner, pids = start_owner("    envs.step_wait()", "fork", HANG)
    os.killpg(owner.pid, signal.SIGINT)
    assert owner.communicate(timeout=PATIENCE)[1].count("KeyboardInterrupt") == 1
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("method", START_METHODS)
def test_a_signal_to_the_whole_job_spares_the_workers_of_an_owner_that_handles_it(method):
    code = """
        import os, signal, sys
        sys.path.append("..")
        from support import is_running
        from vector_envs import scripted
        import shm_ring

        envs = shm_ring.vector.VectorEnv(scripted(2), context=sys.argv[1], workers=2)
        envs.reset()
        job = {*envs.pids, *envs.call("run", lambda env: os.getppid())}  # with a fork server
        for number in signal.SIGTERM, signal.SIGUSR1:
            signal.signal(number, lambda *_: None)
            for pid in filter(is_running, job):
                os.kill(pid, number)
            envs.call("run", lambda env: __import__("time").sleep(0.1))
            print(envs.step([0, 0])[0][0, 1])
        if sys.argv[1] == "forkserver":  # whose death leaves multiprocessing no hold on them
            os.kill(envs.pids[0], signal.SIGKILL)
        else:
            envs.processes[0].terminate()
            envs.processes[0].join()
        try:
            envs.step([0, 0])
        except shm_ring.PeerDied:
            print(any(map(is_running, envs.pids)))
    """
    assert run(python(code, method), cwd=HERE).stdout.split() == ["1.0", "2.0", "False"]


def test_a_notebooks_classes_work_when_spawned():
    code = """
        import gymnasium as gym
        from shm_ring.vector import VectorEnv

        class Mine(Exception): pass

        class Failing(gym.Wrapper):
            def step(self, action): raise Mine("here")

        envs = VectorEnv([lambda: Failing(gym.make("CartPole-v1"))], context="spawn")
        envs.reset()
        try:
            envs.step([0])
        except Mine as error:
            print(error)
    """
    assert run(python(code)).stdout == "here (in environment 0)\n"


def test_batches_larger_than_dev_shm():
    code = """
        import gymnasium as gym, numpy as np
        from shm_ring.vector import VectorEnv

        class Camera(gym.Env):
            observation_space = gym.spaces.MultiBinary([2000, 2000])
            action_space = gym.spaces.Discrete(2)
            def reset(self, seed=None, options=None):
                return self.render(), {}
            def render(self):
                return np.ones((2000, 2000), np.int8)

        envs = VectorEnv([Camera] * 20, workers=4)
        assert envs.reset()[0].all() and all(frame.all() for frame in envs.render())
        envs.close()
    """
    run([*with_dev_shm("64m"), *python(code)])
