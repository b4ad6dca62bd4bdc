"""Tasks that a worker can import. This imports no torch."""

import os
import time

from support import wait_until


def square(number):
    return number * number


def identity(value):
    return value


def fail_on(bad, number):
    if number == bad:
        raise KeyError(number)
    return number


def kill_own_worker(number=9):
    os.kill(os.getpid(), number)


def pid_after(seconds=0):
    time.sleep(seconds)
    return os.getpid()


def await_file(path):
    wait_until(path.exists)
    return os.getpid()


def note_run(path, number):
    with open(path, "a") as file:
        file.write(f"{number}\n")
    return number


class FailsToPickle:
    def __reduce__(self):
        raise RuntimeError("not pickled")


class LoadsAs:
    """Unpickling this makes a call."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call
