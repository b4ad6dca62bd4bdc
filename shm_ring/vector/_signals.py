"""A worker ends with its owner, and outlives a signal to the whole job if its owner does."""

import fcntl
import os
import signal
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

_JOB_SIGNALS = [
    signal.Signals[f"SIG{name}"] for name in ["HUP", "QUIT", "TERM", "USR1", "USR2", "XCPU"]
]


def tie_to_owner(owner: int, lifeline: Connection) -> None:
    """Have the kernel kill this process, and those it starts, when the owner's end closes.

    A watching thread could not run beside an environment that hangs with the GIL, and
    PR_SET_PDEATHSIG follows the launching thread, or the fork server.
    """
    os.setpgid(0, 0)  # which also keeps Ctrl-C for the owner
    signal.signal(signal.SIGINT, lambda *_: None)
    for number in _JOB_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, partial(_follow_owner, owner, os.getpid()))
    signal.set_wakeup_fd(-1)
    os.set_inheritable(lifeline.fileno(), False)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(1)


def _follow_owner(owner: int, worker: int, number: int, _: object) -> None:
    """The batcher's handler is for the owner's own children, which a fork server's are not."""
    if os.getpid() != worker or not survives(owner, number):
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def survives(pid: int, number: int) -> bool:
    """Say whether a process now handles, ignores or blocks a signal."""
    status = _status(pid)
    masks = [int(status.get(name, b"0"), 16) for name in (b"SigCgt", b"SigIgn", b"SigBlk")]
    return any(mask >> (number - 1) & 1 for mask in masks)


def is_alive(pid: int) -> bool:
    return _status(pid).get(b"State", b"X")[:1] not in b"ZX"


def _status(pid: int) -> dict[bytes, bytes]:
    try:
        lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
