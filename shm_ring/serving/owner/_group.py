"""All the batchers of one server: starting them, watching and replacing them, and stopping them."""

import contextlib
import enum
import logging
import threading
import time
from typing import IO, Any

from ... import _core
from ..._errors import Error, PeerDied, RemoteError
from ..._process import linux
from ..._process.start import Interpreter
from ..._process.worker import Worker
from ..._transport import segment as _segment
from ..._transport.segment import Segment
from ..._transport.stats import good_batches
from .._config import ChannelAddress, ModelSignature, WorkerConfig
from ..backends._protocol import Library
from ..batcher._main import main
from ._takeover import is_replaced
from ._threads import ThreadWorker

_MOST_DEATHS = 5
_POLL = 0.1
_logger = logging.getLogger("shm_ring")


class _Start(enum.Enum):
    """How it went when a dead batcher was to be replaced."""

    FAILED = enum.auto()
    SEATED = enum.auto()
    BLAMED_A_REQUEST = enum.auto()  # seated, and a request that killed twice has been refused


class _Deaths:
    """Counts the deaths of one batcher that had no good batch between them."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._batches: list[int] = []  # each batcher's good ones, at the last death
        self.count = 0
        self._last_start = _Start.FAILED

    def forget_if_server_worked(self, segment: Segment) -> None:
        """A batcher that nobody asks has no batches, so the others' speak for it."""
        readers, core = segment.info.readers, segment.core
        before = self._batches or [0] * readers
        self._batches = now = [good_batches(segment, index) for index in range(readers)]
        lanes = map(core.lane, range(self._index, core.status().lanes_used, readers))
        is_idle = all(lane.written == lane.read for lane in lanes)
        if now[self._index] != before[self._index] or (is_idle and now != before):
            self.count, self._last_start = 0, _Start.FAILED

    def note(self, start: _Start) -> None:
        """Correct the count by what came of the last death."""
        if start is _Start.FAILED:
            self.count += 1
        elif start is _Start.BLAMED_A_REQUEST:
            # If the death before this one was counted, that request caused it too.
            self.count -= 2 if self._last_start is _Start.SEATED else 1
        self._last_start = start


class WorkerGroup:
    """`start`, `signature`, `seat`, `serve`, and in the end `stop`."""

    _interpreter: Interpreter
    _descriptors: tuple[int, int]  # the pickled model's, and the weights'
    _signature: ModelSignature
    _address: ChannelAddress

    def __init__(self, configs: list[WorkerConfig]) -> None:
        self._configs = configs
        self._workers: list[Worker | ThreadWorker] = []
        self._watchers: list[threading.Thread] = []
        self._files = contextlib.ExitStack()
        self._segment: Segment | None = None  # not the creator's, which must be free to go
        self._is_stopping = False
        self.memfd = self._memfd("weights").fileno()

    def _memfd(self, name: str) -> IO[bytes]:
        return self._files.enter_context(open(linux.memory_file(name), "wb"))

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
        file = self._memfd("model")
        self._descriptors = file.fileno(), self.memfd
        environment = library.environment(self._configs[0].threads)
        self._interpreter = Interpreter(descriptors=self._descriptors, environment=environment)
        _save(library, source, file)
        for _ in self._configs:
            self._workers += [self._start_process()]
        for worker, config in zip(self._workers, self._configs, strict=True):
            worker.send(config)
        if not self._configs[0].restart:
            file.close()

    def _start_process(self) -> Worker:
        return Worker(self._interpreter, main, *self._descriptors)

    def signature(self) -> ModelSignature:
        signatures: list[ModelSignature] = [_receive(worker) for worker in self._workers]
        self._signature, *others = signatures
        if any(other != self._signature for other in others):
            raise RemoteError(
                "the model's reply or weights differ in layout from one device to another"
            )
        return self._signature

    def seat(self, address: ChannelAddress) -> None:
        """Seat the batchers, the first one first."""
        self._address, self._segment = address, _segment.attach(address.name)
        for worker in self._workers:
            worker.send(address)
            _receive(worker)

    def serve(self, name: str) -> None:
        """Let the batchers serve the channel, which has this name by now."""
        assert self._segment
        self._address = self._address._replace(name=name)
        self._segment.note_name(name)
        for index, worker in enumerate(self._workers):
            worker.send(name)
            if isinstance(worker, Worker):
                watcher = threading.Thread(
                    target=self._watch, args=(index,), name="shm_ring watcher", daemon=True
                )
                self._watchers.append(watcher)
                watcher.start()

    def stop(self, grace: float = 0.5) -> None:
        """Give the batchers a moment to see that their channel has ended, and then end them."""
        self._is_stopping, self._segment = True, None
        deadline = time.monotonic() + grace

        def end(worker: Worker | ThreadWorker) -> None:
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
        deaths = _Deaths(index)
        while True:
            worker = self._workers[index]
            fate = self._await_end(index)
            worker.hang_up()
            if not (segment := self._segment) or not self._goes_on():
                return
            if not self._configs[index].restart:
                return self._give_up(fate)
            _logger.warning("the batcher of %r %s, and is started again", segment.name, fate)
            deaths.forget_if_server_worked(segment)
            deaths.count += 1
            while True:
                if is_replaced(segment):  # clients from `connect` take their calls to the new one
                    return segment.core.finish()
                try:
                    start = self._replace(index)
                except (Error, OSError, ValueError) as error:
                    start = _Start.FAILED
                    fate = "could not start again: " + str(error).partition("\n")[0]
                    if self._goes_on():
                        _logger.warning("the batcher of %r did not start: %s", segment.name, error)
                deaths.note(start)
                is_over = deaths.count >= _MOST_DEATHS or not self._goes_on()
                if is_over or start is not _Start.FAILED:
                    break
            if is_over:
                self._give_up(
                    f"died {deaths.count} times with no good batch between; last it {fate}"
                )
                self._workers[index].stop(grace=0)
                return self._workers[index].hang_up()
            self._workers[index].send(self._address.name)

    def _await_end(self, index: int) -> str:
        """Return how a batcher ended. This ends one whose batch runs for too long."""
        worker, limit = self._workers[index], self._configs[index].batch_timeout
        assert isinstance(worker, Worker)
        while limit and not worker.has_ended() and not self._is_stopping:
            worker.receive(min(limit / 4, _POLL))
            if self._seconds_busy(index) > limit:
                worker.kill()
                return (
                    f"(process {worker.pid}) was ended, as a batch ran for longer than "
                    f"batch_timeout={limit:g} seconds"
                )
            _core.pause(0.001)  # `receive` returns at once while a batcher is on its way out
        worker.receive()
        worker.stop(grace=1)
        return worker.fate()

    def _seconds_busy(self, index: int) -> float:
        now, segment = time.monotonic_ns(), self._segment
        since = segment.core.counters(index).busy_since if segment else 0
        return (now - since) / 1e9 if since else 0

    def _replace(self, index: int) -> _Start:
        """Seat a successor."""
        worker = None
        try:
            self._workers[index] = worker = self._start_process()
            if self._is_stopping:  # stop() may have missed it
                raise RemoteError("the server is closed")
            worker.send(self._configs[index])
            if _receive(worker) != self._signature:
                raise RemoteError("its reply or weights differ in layout from its predecessor's")
            worker.send(self._address._replace(equalise=False, is_successor=True))
            return _Start.BLAMED_A_REQUEST if _receive(worker).explained else _Start.SEATED
        except BaseException:
            if worker:
                worker.stop(grace=0)
                worker.hang_up()
            raise


def _receive(worker: Worker | ThreadWorker) -> Any:
    """Return a batcher's next message of the start-up, or raise why there is none."""
    message = worker.receive()
    if isinstance(message, RemoteError):
        raise message
    if message is None:
        worker.stop(grace=1)
        raise PeerDied(f"while starting, the batcher {worker.fate()}")
    return message


def _save(library: Library, source: Any, file: IO[bytes]) -> None:
    try:
        library.save(source, file)
        file.flush()
    except Exception as error:
        raise TypeError(
            f"the model cannot be sent to the batcher process ({type(error).__name__}: {error}). "
            "Build it there with factory=, or serve it from a thread with in_process=True"
        ) from error
