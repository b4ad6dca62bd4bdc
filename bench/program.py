"""A contender as a program of its own. It starts once, and is stopped between its samples."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator

from .isolate import exit_on_sigterm, kill_group
from .results import Skipped

START_PATIENCE = 300


class Program:
    """Runs one of this package's modules, with `argument` as JSON, until `stack` is closed."""

    def __init__(self, module: str, argument: object, stack: contextlib.ExitStack) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.{module}", json.dumps(argument)],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            process_group=0,
        )
        stack.callback(self._end)
        self.pid = self._process.pid

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """Afterwards it is stopped with SIGSTOP, so that it takes no time from the others."""
        self._signal(signal.SIGCONT)
        try:
            yield
        finally:
            self._signal(signal.SIGSTOP)

    def output(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def check(self) -> None:
        """Raise `Skipped`, with the likely cause, if it has ended."""
        if self._process.poll() is not None:
            lines = self.output().strip().splitlines()
            causes = [line for line in lines if "Error" in line or "Wrong" in line]
            raise Skipped(f"failed: {(causes or lines or ['it crashed'])[-1][:200]}")

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            kill_group(self.pid, number)

    def _end(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        self._signal(signal.SIGCONT)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
        finally:
            kill_group(self.pid, signal.SIGTERM)  # a resource tracker outlives this
            self._signal(signal.SIGKILL)
            self._process.wait()


def end_with_input() -> None:
    """For the program's own first process: unwind it when its standard input closes."""

    def watch(descriptor: int) -> None:
        os.read(descriptor, 1)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    exit_on_sigterm()
    threading.Thread(target=watch, args=(os.dup(0),), daemon=True).start()
