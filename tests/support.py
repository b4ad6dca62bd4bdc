"""Helpers for tests with real processes. This imports no torch, so actors can import it."""

import _thread
import contextlib
import functools
import gc
import itertools
import multiprocessing
import operator
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
START_METHODS = ("fork", "spawn", "forkserver")
FORK = multiprocessing.get_context("fork")

# How long a test waits for what should happen at once. It bounds hangs, and measures nothing.
PATIENCE = 30


def segments():
    return {name for name in os.listdir("/dev/shm") if name.startswith("shm_ring.")}


def files_in_dev_shm():
    """All but those of LLVM's OpenMP, which every child of multiprocessing leaves under conda."""
    return {name for name in os.listdir("/dev/shm") if not name.startswith("__KMP")}


def unique_name():
    return f"test-{os.getpid()}-{os.urandom(4).hex()}"


def wait_until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


@contextlib.contextmanager
def running(target, *args, context=FORK):
    """Start a process, and kill it if it outlives the block."""
    process = context.Process(target=target, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def succeeds(process, patience=PATIENCE):
    process.join(patience)
    return process.exitcode == 0


def alone(test):
    """Run a test in a fork, where no other test's threads or garbage reach what it measures."""

    @functools.wraps(test)
    def forked(**arguments):
        def body():
            gc.freeze()
            test(**arguments)

        with running(body) as process:
            assert succeeds(process, None), "its traceback is in the captured stderr"

    return forked


def python(code, *args):
    """Return the command that runs `code` in an unrelated interpreter."""
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def with_dev_shm(size):
    """Return the start of a command that has a /dev/shm of its own, or skip the test."""
    script = f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"'
    for flags in ("-m", "-rm") if shutil.which("unshare") else ():
        command = ["unshare", flags, "sh", "-c", script, "sh"]
        if subprocess.run([*command, "true"], capture_output=True).returncode == 0:
            return command
    import pytest

    pytest.skip("unshare may not mount a small /dev/shm here")


def environment_with_timm():
    """The Makefile keeps timm and torchvision apart from the other packages."""
    folders = ROOT / "tests" / "timm_boot", ROOT / "build" / "timm"
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def run(command, patience=100, **options):
    """Run a command that must succeed, and return it with its output."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=patience, **options
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def signal_inside(call):
    """Make a call of a C function with a SIGINT that is due, as if it came just after the start."""
    with contextlib.suppress(KeyboardInterrupt):
        list(map(operator.call, [_thread.interrupt_main, call]))
        raise AssertionError("the signal was swallowed")


def signal_at_each_point(call):
    """Repeat `call` with SIGINT one step later each time, until it ends undisturbed.

    A step is a place where Python may run a handler: a function's entry, or a C function's return.
    Yields the KeyboardInterrupt of each run, or None where the handler raised nothing.
    """
    for steps in itertools.count():
        countdown = iter(range(steps, -1, -1))

        def step(frame, event, argument, countdown=countdown):
            del argument  # or the traceback would keep the object whose method was called
            if event in ("call", "c_return") and next(countdown, None) == 0:
                signal.raise_signal(signal.SIGINT)

        outcome = []  # holds the result, so that its finalizer adds no steps
        try:
            sys.setprofile(step)
            outcome += [call()]
            sys.setprofile(None)  # as this returns, Python raises what a finalizer has put off
        except KeyboardInterrupt as error:
            interrupt = error
        else:
            interrupt = None
        finally:
            sys.setprofile(None)
        outcome.clear()
        if next(countdown, None) is not None:
            return
        yield interrupt
