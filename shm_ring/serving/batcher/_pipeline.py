"""The batcher's loop, for every back end. It does no Python work per request."""

import functools
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ..._objects.errors import describe
from ..._records.convert import Array
from ..backends._protocol import Backend, Call, Stage
from ._source import BatchSource
from ._state import ClientState
from ._thread_tuner import ThreadTuner


class Served(Call, Protocol):
    @property
    def memory(self) -> ClientState | None: ...


class Reviewer(Protocol):
    """What must be done between gathering a batch and running it; see `Review`."""

    def is_needed(self) -> bool: ...

    def is_behind(self) -> bool: ...

    def catch_up(self) -> bool: ...

    def wants_rows(self, call: Any) -> bool: ...

    def note(self, call: Any, gathered: Any, texts: Any, positions: Array, length: int) -> None: ...


def _time_a_short_sleep() -> float:
    """Return the seconds that a sleep of 0.1 ms takes. Under gVisor it takes ten times as long."""
    durations = []
    for _ in range(7):
        began = time.monotonic()
        time.sleep(100e-6)
        durations.append(time.monotonic() - began)
    return statistics.median(durations)


def _on_gathered_objects(
    call: Call, batcher: BatchSource
) -> Callable[[int], Callable[[], list[Any]]]:
    """As `Stage.in_place`, for requests that are gathered into a list and not into the stage."""
    run, gathered = call.__call__, batcher._gathered
    return lambda rows: functools.partial(run, gathered(0)[2], rows, 0)


class Station:
    """A stage, with what the loop knows of the batch in it."""

    call: Served
    rows = length = 0
    started_at = 0.0  # or 0 while it waits for the other stage

    def __init__(self, index: int, stage: Stage, max_batch: int) -> None:
        self.index, self.stage = index, stage
        self.positions = np.empty(max_batch, np.int64)
        self.flags = np.zeros(max_batch, np.uint8)
        self.added: list[Array] = []

    def bind(self, call: Served, batcher: BatchSource) -> None:
        """Have the call's requests gathered into the stage's buffers."""
        columns: list[Any] = self.stage.columns(call)
        requested = len(columns) - (len(call.memory.fields) if call.memory else 0)
        batcher._bind(self.index, columns[:requested], self.positions, self.flags, call.number)
        self.added += [column.view(np.int64) for column in columns[requested:]]


class Pipeline:
    """With two stages, batch k + 1 is gathered and uploaded while batch k runs."""

    def __init__(
        self,
        batcher: BatchSource,
        backend: Backend,
        calls: Sequence[Served],
        stages: list[Stage],
        update: Callable[[], None],
        review: Reviewer,
        tuner: ThreadTuner | None = None,
    ) -> None:
        self._tuner = tuner
        self._batcher, self._backend, self._update, self._review = batcher, backend, update, review
        self._calls = {call.number: call for call in calls}
        self._memory = calls[0].memory if calls else None
        varies = len(calls) != 1 or any(field.ragged for field in calls[0].inputs)
        self._same = None if varies else (calls[0].number, 0, ())
        self._free = [Station(i, stage, batcher._max_batch) for i, stage in enumerate(stages)]
        for station in self._free:
            for call in calls:
                station.bind(call, batcher)
        self._in_place = None if varies or self._memory else stages[0].in_place(calls[0])
        takes_objects = [field.ragged for call in calls for field in call.inputs] == ["object"]
        if takes_objects and len(calls) == 1 and stages[0].in_place(calls[0]):
            self._in_place = _on_gathered_objects(calls[0], batcher)
        self._busy: deque[Station] = deque()
        self._durations: dict[Any, float] = {}  # on the device, by call and rough size
        # With one stage, the model has finished when it returns, and there is nothing to wait for.
        self._short_sleep = _time_a_short_sleep() if len(stages) > 1 else 0.0

    def add(self, call: Served, max_batch: int) -> None:
        """For a pipeline that began with no calls. Like `remove`, it runs between batches."""
        self._calls[call.number] = call
        for station in self._free:
            station.stage.add([call], max_batch)
            station.bind(call, self._batcher)

    def remove(self, call: Served) -> None:
        del self._calls[call.number]
        self._durations.clear()
        for station in self._free:
            station.stage.remove(call)
            vars(station).pop("call", None)

    def run(self) -> None:
        """Serve until the channel ends, which raises `Closed` or `PeerDied`."""
        free, busy, gather = self._free, self._busy, self._batcher._gather
        in_place, scatter = self._in_place, self._batcher._scatter_fields
        is_reviewed = self._review.is_needed()
        untimed = 0 if self._tuner else math.inf  # how many batches pass before the tuner's next
        while True:
            rows, needed = gather(free[-1].index, self._patience() if busy else None)
            if rows and is_reviewed:
                rows = self._reviewed(rows)
                is_reviewed = self._review.is_needed()
            if rows and (untimed := untimed - 1) < 0:
                untimed = self._launch_timed(rows)
            elif rows and in_place:
                try:
                    replies = in_place(rows)()
                except Exception as error:
                    self._fail(free.pop(), error)
                else:
                    scatter(0, replies)
            elif rows:
                self._launch(rows)
            while busy and (self._finish() or needed or not free):
                if busy and (needed or not free) and (pause := self._patience()):
                    time.sleep(pause)
            if needed:
                self._attend()

    def _reviewed(self, rows: int) -> int:
        """Return the rows that were just gathered, or 0 if they may no longer share a batch."""
        station, review = self._free.pop(), self._review
        number, length, texts = self._same or self._batcher._gathered(station.index)
        call = self._calls[number]
        if review.is_behind():
            self._finish_all()
            if review.catch_up() and self._batcher._split(station.index):
                rows = 0
        if rows and review.wants_rows(call):
            self._finish_all()
            columns = station.stage.columns(call)
            review.note(call, columns, texts, station.positions[:rows], length)
        self._free.append(station)
        self._batcher._restart_clock()
        return rows

    def _finish_all(self) -> None:
        while self._busy:
            if not self._finish() and (pause := self._patience()):
                time.sleep(pause)

    def _patience(self) -> float:
        """Return how long the oldest batch may be left alone.

        Any sleep may last longer than was asked for, by as much as a short sleep takes. So a batch
        that is nearly due is watched without a pause. One that is long overdue is asked about less
        and less often.
        """
        station = self._busy[0]
        age = time.monotonic() - station.started_at
        early = self._durations.get(self._kind(station), 0.0) - age
        if early > 2 * self._short_sleep:
            return early / 2
        if early > -self._short_sleep or age < 8 * self._short_sleep:
            return 0.0
        return age / 16

    @staticmethod
    def _kind(station: Station) -> Any:
        return station.call.number, (station.rows * max(station.length, 1)).bit_length()

    def _launch(self, rows: int) -> None:
        station = self._free.pop()
        number, length, texts = self._same or self._batcher._gathered(station.index)
        station.call = call = self._calls[number]
        station.rows, station.length, station.started_at = rows, length, 0.0
        try:
            if call.memory:
                call.memory.locate(station.positions[:rows], station.flags[:rows], station.added)
            station.stage.upload(call, rows, length, texts)
            replies = None if self._busy and station.stage.is_serial else self._start(station)
        except Exception as error:
            self._fail(station, error)
        else:
            self._busy.append(station) if replies is None else self._answer(station, replies)

    def _launch_timed(self, rows: int) -> int:
        """There is a tuner only on the CPU, where a batch is done when its launch returns."""
        assert self._tuner
        station, began, cpu_began = self._free[-1], time.perf_counter(), time.thread_time()
        self._launch(rows)
        seconds, cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
        items = rows * max(station.length, 1)
        return self._tuner.observe(station.call.number, items, seconds, cpu_seconds)

    @staticmethod
    def _start(station: Station) -> list[Array] | None:
        if (replies := station.stage.start()) is None:
            station.started_at = time.monotonic()
        return replies

    def _finish(self) -> bool:
        """Answer the oldest batch if it is done, once the next has been set going."""
        busy = self._busy
        station = busy[0]
        try:
            if not station.stage.done():
                return False
            now = time.monotonic()
            if len(busy) > 1:
                if not busy[1].started_at:
                    self._start(busy[1])
                busy[1].started_at = now
        except Exception as error:
            self._end_if_ruined(error)
            raise
        busy.popleft()
        self._answer(station, station.stage.replies())
        # Falling at once and rising slowly errs on the side of looking early.
        took, usual = now - station.started_at, self._durations.get(self._kind(station), 0.0)
        self._durations[self._kind(station)] = min(took, 1.25 * usual + self._short_sleep)
        return True

    def _answer(self, station: Station, replies: list[Array]) -> None:
        if memory := station.call.memory:
            memory.commit(station.positions[: station.rows])
        self._batcher._scatter_fields(station.index, replies, station.stage.copy_ns)
        self._free.append(station)

    def _fail(self, station: Station, error: Exception) -> None:
        """Run the batch's halves again, until the requests that the model fails on stand alone."""
        self._busy.append(station)
        self._end_if_ruined(error)
        self._busy.pop()
        if not self._batcher._split(station.index):
            self._batcher._fail(station.index, describe(error))
        self._free.append(station)

    def _end_if_ruined(self, error: Exception) -> None:
        """After an assert on the device, say, this process can do no more."""
        try:
            self._backend.synchronize()
        except Exception:
            summary = str(error).partition("\n")[0]
            ruin = DeviceError(
                f"{self._backend.device} can do no more in this process ({summary}); "
                "serve(restart=True) would start another"
            )
            ruin.__cause__ = error
            # A successor runs the open requests again.
            for station in () if self._backend.config.restart else self._busy:
                self._batcher._fail(station.index, describe(ruin))
            raise ruin from error

    def _attend(self) -> None:
        """Run control requests and an update between batches, so that none spans two versions."""
        memory = self._memory
        while memory and (control := self._batcher._next_control()):
            self._batcher._answer_control(memory.run_control(*control))
            self._backend.synchronize()
        self._update()


class DeviceError(RuntimeError):
    """The device is unusable."""
