"""The owner's side of its batchers: starting them, hearing from them, and stopping them."""

import contextlib
import copy
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

import cloudpickle
import torch

from ..._errors import PeerDied, RemoteError
from .._config import ChannelAddress, WorkerConfig
from ..batcher._worker import work

# A fresh interpreter works from a notebook, a daemonic worker, a script with no main guard, and
# after CUDA has started. It gets the owner's sys.path before it imports anything.
_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from shm_ring.serving.batcher._main import main; main()"
)


class _ProcessWorker:
    def __init__(self, far_end: Connection, model_file: IO[bytes]) -> None:
        descriptors = far_end.fileno(), model_file.fileno()
        arguments = map(str, (os.getpid(), *descriptors, *sys.path))
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,  # so that Ctrl-C reaches only the owner
            )

    def fate(self) -> str | None:
        code = self._process.poll()
        if code is None:
            return None
        how = f"exited with status {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        return f"(process {self._process.pid}) {how}"

    def stop(self, grace: float) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            self._process.kill()
            self._process.wait()


class _ThreadWorker:
    def __init__(self, far_end: Connection, source: Any, config: WorkerConfig) -> None:
        self._thread = threading.Thread(
            target=work,
            args=(far_end, config, lambda _: source),
            name="shm_ring batcher",
            daemon=True,
        )
        self._thread.start()

    def fate(self) -> str | None:
        return None if self._thread.is_alive() else "thread ended"

    def stop(self, grace: float) -> None:
        if self._thread is not threading.current_thread():
            self._thread.join(grace)


class WorkerGroup:
    """All the batchers of one server."""

    def __init__(self) -> None:
        self._workers: list[_ProcessWorker | _ThreadWorker] = []
        self._connections: list[Connection] = []

    def start(self, source: Any, configs: list[WorkerConfig], in_process: bool) -> None:
        if in_process:
            own_threads = torch.get_num_threads()
            for config in configs:
                model = _private_copy(source)
                _finish_cuda_work(model)
                self._workers.append(_ThreadWorker(self._connect(), model, config))
                # Threads share the random generators, so they build their models in turn.
                self._await(len(self._workers) - 1)
            torch.set_num_threads(own_threads)  # or a batcher's setting would reach new threads
            return
        with open(os.memfd_create("shm_ring model"), "wb") as model_file:
            _save(source, model_file)
            for _ in configs:
                self._workers.append(_ProcessWorker(self._connect(), model_file))
        for index, config in enumerate(configs):
            self._send(index, (config, _matmul_precision()))

    def surveys(self) -> list[Any]:
        return [self._receive(index) for index in range(len(self._workers))]

    def invite(self, invitation: ChannelAddress) -> None:
        """Seat the batchers, the first one first."""
        for index in range(len(self._workers)):
            self._send(index, invitation)
            self._receive(index)
        self._hang_up()

    def stop(self, grace: float = 0.5) -> None:
        """Give the batchers a moment to see that their channel has ended, and then end them."""
        self._hang_up()
        deadline = time.monotonic() + grace
        with contextlib.ExitStack() as stack:  # so that a second Ctrl-C skips none of them
            for worker in self._workers:
                stack.callback(lambda w=worker: w.stop(max(deadline - time.monotonic(), 0)))  # type: ignore[misc]

    def _connect(self) -> Connection:
        near_end, far_end = Pipe()
        self._connections.append(near_end)
        return far_end

    def _hang_up(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def _send(self, index: int, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # _receive() says why it went
            self._connections[index].send(message)

    def _await(self, index: int) -> bool:
        # A process forked meanwhile would keep the pipe open, so the worker is watched too.
        connection = self._connections[index]
        while not connection.poll(0.05):
            if self._workers[index].fate():
                return connection.poll()
        return True

    def _receive(self, index: int) -> Any:
        if self._await(index):
            with contextlib.suppress(EOFError, ConnectionError):
                message = self._connections[index].recv()
                if isinstance(message, RemoteError):
                    raise message
                return message
        self._workers[index].stop(grace=1)
        raise PeerDied(f"while starting, the batcher {self._workers[index].fate()}")


def _save(source: Any, file: IO[bytes]) -> None:
    """Through torch.save, because bare cloudpickle triples the memory and unties shared weights."""
    try:
        torch.save(source, file, pickle_module=cloudpickle)
        file.flush()
    except Exception as error:
        raise TypeError(
            f"the model cannot be sent to the batcher process ({type(error).__name__}: {error}). "
            "Build it there with factory=, or serve it from a thread with in_process=True"
        ) from error


def _private_copy(source: Any) -> Any:
    """Copy a module, so that training it cannot tear a reply. What cannot be copied is shared."""
    if not isinstance(source, torch.nn.Module):
        return source
    with contextlib.suppress(Exception):
        return copy.deepcopy(source)
    shared: dict[int, Any] = {id(module): module for module in source.modules()}
    stubborn = {}
    for module in source.modules():
        for value in vars(module).values():
            try:
                copy.deepcopy(value, dict(shared))
            except Exception:
                stubborn[id(value)] = value
    return copy.deepcopy(source, stubborn)


def _finish_cuda_work(model: Any) -> None:
    """Wait for this thread's streams, because a batcher reads the model on a stream of its own."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        is_module = isinstance(model, torch.nn.Module)
        tensors = [*model.parameters(), *model.buffers()] if is_module else []
        for device in {tensor.device for tensor in tensors if tensor.is_cuda} or {None}:
            torch.cuda.synchronize(device)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set through torch.backends, which this call cannot express
        return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
