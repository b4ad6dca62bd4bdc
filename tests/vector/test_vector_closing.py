"""Closing costs no recording, and environments may use the terminal."""

import gc
import os
import pty
import signal
import sqlite3
import subprocess
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from vector_envs import HANG, KILL, Scripted, scripted

import shm_ring
from shm_ring.vector import VectorEnv

from support import PATIENCE, is_running, python, wait_until


def closed(folder):
    return len(list(folder.glob("closed *")))


def test_an_environment_in_the_middle_of_a_step_is_closed(tmp_path):
    envs = VectorEnv(scripted(3, tmp_path), workers=2)
    envs.step_async([HANG, 0, HANG])
    envs.close(timeout=3)
    assert closed(tmp_path) == 3


def test_the_others_are_closed_after_a_death_however_long_they_take(tmp_path):
    class Slow(Scripted):
        def close(self):
            wait_until((tmp_path / "go").exists)
            super().close()

    with closing(VectorEnv([partial(Slow, n, tmp_path) for n in range(3)])) as envs:
        with pytest.raises(shm_ring.PeerDied):
            envs.step([0, KILL, HANG])
        (tmp_path / "go").touch()
    assert closed(tmp_path) == 2


def test_slow_neighbours_close_side_by_side(tmp_path):
    class Waiting(Scripted):
        def close(self):
            super().close()
            wait_until(lambda: closed(tmp_path) >= 3)

    class Bound(Scripted):
        def __init__(self):
            super().__init__(3, tmp_path)
            self.database = sqlite3.connect(":memory:")

        def close(self):
            self.database.commit()  # which raises on any other thread
            super().close()

    VectorEnv([*(partial(Waiting, n, tmp_path) for n in range(3)), Bound], workers=1).close()
    assert closed(tmp_path) == 4


def test_close_waits_for_an_environments_thread(tmp_path):
    class Flushing(Scripted):
        def close(self):
            threading.Timer(1.5, super().close).start()

    VectorEnv([partial(Flushing, 0, tmp_path)]).close()
    assert closed(tmp_path) == 1


def test_the_cycle_collector_closes_them_too(tmp_path):
    envs = VectorEnv(scripted(2, tmp_path))
    envs.cycle = envs._engine.workers, envs._engine.file, envs
    del envs
    gc.collect()
    assert closed(tmp_path) == 2


def start_helper(env):
    return subprocess.Popen(["sleep", "1000"], env={}).pid


@pytest.mark.parametrize("terminate", [False, True])
def test_only_an_orderly_close_spares_what_an_environment_started(terminate):
    envs = VectorEnv(scripted(1))
    (helper,) = envs.call("run", start_helper)
    envs.close(terminate=terminate)
    if not terminate:
        time.sleep(0.2)
        assert is_running(helper)
        os.kill(helper, signal.SIGKILL)
    wait_until(lambda: not is_running(helper))


def test_on_a_terminal():
    """Environments and their children read it, and the children still end with their worker."""
    code = """
        import fcntl, os, signal, subprocess, sys, termios, time
        sys.path.append("..")
        from support import is_running, wait_until
        from vector_envs import scripted
        from shm_ring.vector import VectorEnv

        def ask(env):
            with open("/dev/tty", "rb+", buffering=0) as tty:
                termios.tcsetattr(tty, termios.TCSANOW, termios.tcgetattr(tty))
                return tty.read(2) + subprocess.check_output(["head", "-n1", "/dev/tty"])

        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        envs = VectorEnv(scripted(2), restart=True)
        assert envs.call("run", ask) == (b"y\\ny\\n",) * 2
        try:
            os.killpg(0, signal.SIGINT)
            time.sleep(30)
        except KeyboardInterrupt:
            assert envs.reset()[1] == {}
        helpers = envs.call("run", lambda env: subprocess.Popen(["sleep", "1000"]).pid)
        os.kill(envs.pids[0], signal.SIGKILL)
        envs.step([0, 0])
        wait_until(lambda: not is_running(helpers[0]))
        assert is_running(helpers[1])
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        (last, _) = envs.call("run", lambda env: subprocess.Popen(["nohup", "sleep", "1000"]).pid)
        print(last, *envs.pids, flush=True)
        os._exit(0)
    """
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(b"y\n" * 4)
        done = subprocess.run(
            python(code),
            stdin=stdin,
            capture_output=True,
            cwd=Path(__file__).parent,
            start_new_session=True,
            timeout=PATIENCE,
        )
    assert done.returncode == 0, done.stderr.decode()
    wait_until(lambda: not any(is_running(int(pid)) for pid in done.stdout.split()))
