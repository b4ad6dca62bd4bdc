"""All the batchers of one server: starting them, watching and replacing them, and stopping them."""

import contextlib
import logging
import os
import sys
import threading
import time
from typing import IO, Any

from ..._errors import Error, RemoteError
from ..._transport import segment as _segment
from ..._transport.segment import Segment
from ..._transport.stats import good_batches
from .._config import ChannelAddress, ModelSignature, WorkerConfig
from ..backends._protocol import Library
from ._workers import Launch, ProcessWorker, ThreadWorker, Worker

_MOST_DEATHS = 5
_logger = logging.getLogger("shm_ring")


class WorkerGroup:
    """`start`, `signature`, `seat`, and in the end `stop`."""

    _launch: Launch
    _signature: ModelSignature
    _address: ChannelAddress

    def __init__(self, configs: list[WorkerConfig]) -> None:
        self._configs = configs
        self._workers: list[Worker] = []
        self._watchers: list[threading.Thread] = []
        self._files = contextlib.ExitStack()
        self._segment: Segment | None = None  # not the creator's, which must be free to go
        self._is_stopping = False
        self.memfd = self._memfd("weights").fileno()

    def _memfd(self, name: str) -> IO[bytes]:
        return self._files.enter_context(open(os.memfd_create(f"shm_ring {name}"), "wb"))

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def start(self, source: Any, library: Library) -> None:
        if self._configs[0].in_process:
            with library.threads_kept():
                for config in self._configs:
                    model = source if config.source == "factory" else library.private_copy(source)
                    thread = ThreadWorker(model, config, self.memfd, self._give_up)
                    self._workers.append(thread)
                    thread.begin()
                    thread.wait_for_news()  # threads share the random generators, so build in turn
            return
        environment = {**os.environ, **library.environment(self._configs[0].threads)}
        folder = os.readlink("/proc/self/cwd")
        self._launch = Launch(
            self._memfd("model"), self.memfd, list(map(str, sys.path)), folder, environment
        )
        _save(library, source, self._launch.model)
        processes = []
        for config in self._configs:
            processes.append(process := ProcessWorker(self._launch, config))
            self._workers.append(process)
        for process in processes:
            process.begin()
        if not self._configs[0].restart:
            self._launch.model.close()

    def signature(self) -> ModelSignature:
        signatures: list[ModelSignature] = [worker.receive() for worker in self._workers]
        self._signature, *others = signatures
        if any(other != self._signature for other in others):
            raise RemoteError(
                "the model's reply or weights differ in layout from one device to another"
            )
        return self._signature

    def seat(self, address: ChannelAddress) -> None:
        """Seat the batchers, the first one first, and let them serve."""
        self._address, self._segment = address, _segment.attach(address.name)
        for worker in self._workers:
            worker.send(address)
            worker.receive()
        for index, worker in enumerate(self._workers):
            worker.send(None)
            if isinstance(worker, ProcessWorker):
                watcher = threading.Thread(
                    target=self._watch, args=(index,), name="shm_ring watcher", daemon=True
                )
                self._watchers.append(watcher)
                watcher.start()

    def stop(self, grace: float = 0.5) -> None:
        """Give the batchers a moment to see that their channel has ended, and then end them."""
        self._is_stopping, self._segment = True, None
        deadline = time.monotonic() + grace

        def end(worker: Worker) -> None:
            worker.stop(max(deadline - time.monotonic(), 0))

        with contextlib.ExitStack() as stack:  # so that a second Ctrl-C skips none of these
            stack.push(self._files)
            for watcher in self._watchers:
                if watcher.is_alive() and watcher is not threading.current_thread():
                    stack.callback(watcher.join, 1)
            for index, worker in enumerate(self._workers):
                stack.callback(end, worker)
                if index >= len(self._watchers):
                    stack.callback(worker.hang_up)

    def _give_up(self, fate: str) -> None:
        """End the server, with the reason for all who wait."""
        if (segment := self._segment) and self._goes_on():
            _logger.error("the batcher of %r %s", segment.name, fate)
            segment.core.abort(f"the batcher {fate}")

    def _goes_on(self) -> bool:
        segment = self._segment
        return bool(segment and not self._is_stopping and not segment.core.status().finished)

    def _watch(self, index: int) -> None:
        """Pass a batcher's log on, and when it dies, replace it or say how it ended."""
        deaths = batches = 0
        was_counted = False  # the death before this one
        while True:
            worker = self._workers[index]
            worker.listen()
            worker.stop(grace=1)
            worker.hang_up()
            fate = str(worker.fate())
            if not (segment := self._segment) or not self._goes_on():
                return
            if not self._configs[index].restart:
                return self._give_up(fate)
            _logger.warning("the batcher of %r %s, and is started again", segment.name, fate)
            if batches != (batches := good_batches(segment, index)):
                deaths, was_counted = 0, False
            deaths += 1
            while (explained := self._replace(index)) not in (True, False):
                fate, deaths, was_counted = f"could not start again: {explained}", deaths + 1, False
                if deaths >= _MOST_DEATHS or not self._goes_on():
                    break
            if explained is True:  # and so is the death of which that request was a suspect
                deaths -= 1 + was_counted
            was_counted = explained is False
            if deaths >= _MOST_DEATHS or not self._goes_on():
                self._give_up(f"died {deaths} times with no good batch between; last it {fate}")
                self._workers[index].stop(grace=0)
                return self._workers[index].hang_up()
            self._workers[index].send(None)

    def _replace(self, index: int) -> bool | str:
        """Seat a successor, and say whether it can explain the death, or else why it failed."""
        worker = None
        try:
            self._workers[index] = worker = ProcessWorker(self._launch, self._configs[index])
            if self._is_stopping:  # stop() may have missed it
                raise RemoteError("the server is closed")
            worker.begin()
            if worker.receive() != self._signature:
                raise RemoteError("its reply or weights differ in layout from its predecessor's")
            worker.send(self._address._replace(equalise=False, is_successor=True))
            return bool(worker.receive().explained)
        except (Error, OSError, ValueError) as error:
            if worker:
                worker.stop(grace=0)
                worker.hang_up()
            if self._goes_on():
                _logger.warning("the batcher of %r did not start: %s", self._address.name, error)
            return str(error).partition("\n")[0]


def _save(library: Library, source: Any, file: IO[bytes]) -> None:
    try:
        library.save(source, file)
        file.flush()
    except Exception as error:
        raise TypeError(
            f"the model cannot be sent to the batcher process ({type(error).__name__}: {error}). "
            "Build it there with factory=, or serve it from a thread with in_process=True"
        ) from error
