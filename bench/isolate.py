"""Running one trial in a process group of its own, so that a peer that hangs can be ended."""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from .results import Skipped

_T = TypeVar("_T")

FORK = multiprocessing.get_context("fork")


def isolated(trial: Callable[[], _T], patience: float) -> _T:
    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=_run, args=(trial, sender))
    with receiver, sender:
        process.start()
        sender.close()
        try:
            if not receiver.poll(patience):
                raise Skipped(f"hung: no result in {patience:.0f} s")
            outcome: _T | Skipped = receiver.recv()
        except EOFError:
            raise Skipped("crashed") from None
        finally:
            process.terminate()  # which lets it clean up
            process.join(1)
            kill_group(process.pid or 0)
            process.kill()
            process.join()
    if isinstance(outcome, Skipped):
        raise outcome
    return outcome


def kill_group(leader: int, number: int = signal.SIGKILL) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, number)


def exit_on_sigterm() -> None:
    """Make SIGTERM unwind this process once, and simply kill any that it forks."""
    owner = os.getpid()

    def unwind(*_: object) -> NoReturn:
        if os.getpid() != owner:
            os._exit(1)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit(0)

    def try_again(unraisable: Any) -> None:
        """Python swallows what is raised in a fork hook or a finalizer."""
        if unraisable.exc_type is SystemExit:
            signal.signal(signal.SIGALRM, unwind)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
        else:
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = try_again
    signal.signal(signal.SIGTERM, unwind)
    # A handler in Python misses a signal that comes just before a wait. A peer that ends its
    # workers by SIGTERM would then seem to hang.
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))


def _run(trial: Callable[[], object], sender: Connection) -> None:
    os.setpgid(0, 0)
    exit_on_sigterm()
    try:
        outcome = trial()
    except Exception as error:
        outcome = Skipped(f"failed: {type(error).__name__}: {error}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sender.send(outcome)
