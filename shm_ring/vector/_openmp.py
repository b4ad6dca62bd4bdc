"""Keeping the owner's idle OpenMP threads off the cores that the workers need.

After each parallel operation of a policy, torch's OpenMP threads spin for milliseconds in case
another follows. So they fill the cores all through a step. OpenMP has a call that lets such threads
go, and the next parallel operation starts as many again, so no setting and no result changes. But
starting them takes time too. The loop is therefore timed both ways, and the faster way is kept.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps every setting
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat
_USERS_CHOICES = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"

_TRIAL = (False, True) * 3  # whether the threads are let go, in each block of a trial
_BLOCK_STEPS = 8
_STEPS_BETWEEN_TRIALS = 2000
_LEAST_GAIN = 0.03


class IdleThreads:
    """Call `before_step` each time that the owner is about to wait for a step."""

    def __init__(self) -> None:
        self._pause: Callable[[int], int] | None = None
        self._lets_go = False
        self._steps_to_trial = _BLOCK_STEPS
        self._times: list[float] = []  # when each step of this trial began

    def before_step(self) -> None:
        if self._steps_to_trial:
            self._steps_to_trial -= 1
        else:
            self._continue_trial()
        if self._lets_go and self._pause:
            self._pause(_SOFT_PAUSE)

    def _continue_trial(self) -> None:
        self._pause = self._pause or _find_pause()
        self._times.append(time.perf_counter())
        block = (len(self._times) - 1) // _BLOCK_STEPS
        if self._pause and block < len(_TRIAL):
            self._lets_go = _TRIAL[block]
            return
        if self._pause:
            self._lets_go = self._cost(True) < (1 - _LEAST_GAIN) * self._cost(False)
        self._steps_to_trial, self._times = _STEPS_BETWEEN_TRIALS, []

    def _cost(self, lets_go: bool) -> float:
        """Return the time that those blocks took, less the two longest steps: an update, say."""
        periods = [
            self._times[step + 1] - self._times[step]
            for step in range(len(_TRIAL) * _BLOCK_STEPS)
            if _TRIAL[step // _BLOCK_STEPS] == lets_go
        ]
        return sum(sorted(periods)[:-2])


def _find_pause() -> Callable[[int], int] | None:
    """Return `omp_pause_resource_all` of the GNU runtime that torch has loaded, if it is safe."""
    if "torch" not in sys.modules or any(name in os.environ for name in _USERS_CHOICES):
        return None
    if _may_be_a_fork():  # its runtime may wait for ever for threads that only the parent has
        return None
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        path = line.split(maxsplit=5)[-1]
        if os.path.basename(path).startswith("libgomp") and os.path.exists(path):
            return getattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "omp_pause_resource_all", None)
    return None


def _may_be_a_fork() -> bool:
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b") ")[2].split()[6])
    return not flags or bool(flags & _FORKED_WITHOUT_EXEC)  # gVisor shows no flags
