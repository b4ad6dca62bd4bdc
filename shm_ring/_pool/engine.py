"""The engine under both pools: one thread in the owner, which sends tasks and delivers outcomes.

All workers take from one queue, so no task waits while a worker is idle. A worker claims a task as
it takes it (csrc/python/queue/claims.h), so the owner knows exactly which tasks a dead one held.
No signal handler runs in the engine's thread, and other threads only hand it tasks, so Ctrl-C
cannot leave its books half written.
"""

import collections
import contextlib
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures.process import _RemoteTraceback
from multiprocessing.pool import RemoteTraceback  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from .. import _checks, _core
from .._errors import Timeout
from .._objects.errors import Failure, force_attribute
from .._process import exit as _exit
from .._process.signals import uninterrupted
from .._queue import Queue
from . import messages
from .errors import WorkerDied, unpickling_failure
from .ledger import MOST_WORKERS, Job, Ledger, Task
from .pickling import Codec, definitions_in_workers
from .worker import Setup
from .workers import Workers

# Beyond those that can run, this many tasks are sent ahead, or fewer if they are large.
_MOST_AHEAD = 1024
_MOST_BYTES_AHEAD = 16 << 20
_MOST_REFERENCES_AHEAD = 128  # most of which keep a descriptor open until a worker has them
_MOST_ANSWERS_AT_ONCE = 256
_MOST_CONCURRENCY = 16_384
# Cancelled tasks stay in the queue too, and tickets must not come round to their claims' words.
_MOST_QUEUED = _core.CLAIM_WORDS // 4

_LOOK_PERIOD = 0.05  # between the looks for deaths and timeouts
_SPLIT_DELAY = 0.005  # for which a worker is idle before it gets a part of another's chunk
_END_PATIENCE = 10  # with a callback that holds up `terminate`

_logger = logging.getLogger("shm_ring")


class Options(NamedTuple):
    context: Any
    workers: int
    initializer: Callable[..., object] | None
    initargs: Iterable[Any]
    most_tasks: int | None
    concurrency: int
    task_timeout: float | None
    is_executor: bool

    def checked(self) -> "Options":
        """Check what the standard pools do not."""
        timeout = _checks.seconds("task_timeout", self.task_timeout)
        if timeout == 0:
            raise ValueError("task_timeout must be None or more than 0 seconds, got 0")
        if self.initializer is not None and not callable(self.initializer):
            raise TypeError("initializer must be a callable")
        name = "max_workers" if self.is_executor else "processes"
        workers = 1 if self.workers is True else self.workers
        return self._replace(
            workers=_checks.count(name, workers, MOST_WORKERS),
            concurrency=_checks.count("concurrency", self.concurrency, _MOST_CONCURRENCY),
            task_timeout=timeout,
        )


class Engine:
    """`add` tasks, and in the end either `close` and `join`, or `terminate`.

    It also closes when `front`, the user's object, has gone. That covers a Ctrl-C that comes before
    the front has stored it.
    """

    def __init__(self, front: object, options: Options) -> None:
        self._front = weakref.ref(front)
        self.options = options
        self.capacity = options.workers * options.concurrency
        self.codec = Codec(definitions_in_workers(options.context.get_start_method()))
        self.feeders: set[Job] = set()  # the jobs that are yet to add more tasks
        self.is_joined = False
        self.is_terminated = False
        self._is_closed = False
        self._has_ended = False
        self._is_asleep = False
        self._pid = os.getpid()

        self._waiting: collections.deque[Task] = collections.deque()
        self._sending = threading.RLock()  # held to move a task on from `_waiting`, or cancel one
        self._last_ticket = 0
        self._recent_bytes = _MOST_BYTES_AHEAD  # of a task or an answer; it is high until known
        self._most_queued = _MOST_QUEUED

        self._tasks: Queue[Any] = Queue()
        self._answers: Queue[Any] = Queue()
        self._shared = messages.SharedClaims.create(options.workers)
        self._ledger = Ledger(self._shared.claims)
        setup = Setup(
            self._tasks,
            self._answers,
            self._shared,
            self.codec.for_start((options.initializer, options.initargs)),
            options.most_tasks,
            options.concurrency,
            options.task_timeout is not None,
            options.is_executor,
        )
        self.workers = Workers(options.context, options.workers, setup)
        self._thread = threading.Thread(target=self._run, name="shm_ring pool", daemon=True)
        self._start()

    def _start(self) -> None:
        try:
            _exit.ensure(_end_all, _exit.Step.CLOSE_WORKERS)
            _running.add(self)
            self.workers.start()
            uninterrupted(self._thread.start)
        except BaseException:
            if self._thread.ident is None:
                self._clear_up()
            else:
                self.terminate()
            raise

    # What any thread may call.

    @property
    def is_ours(self) -> bool:
        """False in a fork of the owner."""
        return self._pid == os.getpid()

    def add(self, task: Task) -> None:
        self._waiting.append(task)
        if self._is_asleep:
            self.wake()
        elif self._has_ended:
            self._abandon_all()

    def wake(self) -> None:
        self._is_asleep = False
        with contextlib.suppress(ValueError):  # the engine has ended
            self._answers.put(None)

    def most_ahead(self) -> int:
        """Return how many tasks, at their recent size, are worth having ready."""
        by_size = _MOST_BYTES_AHEAD // self._recent_bytes
        return self.capacity + max(min(by_size, _MOST_AHEAD), self.options.workers)

    def cancel(self, job: Job) -> bool:
        """Keep a job of one task from running. Only the one call that does so returns True."""
        with self._sending:
            if job._is_cancelled or not (job._ticket is None or self._ledger.cancel(job._ticket)):
                return False
            job._is_cancelled = True
            return True

    def is_running(self, job: Job) -> bool:
        ticket = job._ticket
        return bool(ticket and not job._is_cancelled and self._ledger.holder(ticket) is not None)

    def unfinished_jobs(self) -> list[Job]:
        """Return them in the order in which they came."""
        with self._sending:
            tasks = list(self._ledger.tasks.values()) + list(self._waiting)
        return [job for job, _, _ in tasks if not job._is_cancelled]

    def close(self) -> None:
        """End once all tasks have ended."""
        self._is_closed = True
        if self.is_ours:
            self.wake()

    def join(self) -> None:
        self.is_joined = True
        if self.is_ours and self._thread is not threading.current_thread():
            self._thread.join()

    def terminate(self, wait: bool = True) -> None:
        if not self.is_ours or self._has_ended:
            return
        self.is_terminated = True
        self.workers.send_kills()
        self.wake()
        if wait and self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_END_PATIENCE)

    # The engine's thread.

    def _run(self) -> None:
        try:
            self._serve()
            if not self.is_terminated:
                patience = self.options.task_timeout or math.inf
                self.workers.dismiss(lambda: self.is_terminated, max(patience, _END_PATIENCE))
        finally:
            self._clear_up()

    def _clear_up(self) -> None:
        self._is_asleep, self._has_ended = False, True
        with contextlib.ExitStack() as stack:
            stack.callback(_running.discard, self)
            for resource in self._tasks, self._answers, self._shared:
                stack.callback(resource.close)
            stack.callback(self._abandon_all)
            self.workers.end()

    def _serve(self) -> None:
        period = min(_LOOK_PERIOD, max((self.options.task_timeout or 1) / 10, 0.002))
        next_look = time.monotonic() + period
        open_tasks = self._ledger.tasks
        while not self.is_terminated:
            self._send_waiting()
            is_closed = self._is_closed or self._front() is None
            if is_closed and not (self.feeders or self._waiting or open_tasks):
                return
            timeout = next_look - time.monotonic()
            if is_one_ending := self.workers.is_one_about_to_end():
                timeout = min(timeout, 0.001)
            elif 0 < len(open_tasks) < self.options.workers and self._has_chunk_to_split():
                timeout = min(timeout, _SPLIT_DELAY)

            # A thread that adds a task looks at this flag afterwards, so one of the two sees it.
            self._is_asleep = self._has_room()
            if self._is_asleep and self._waiting:
                timeout = 0
            elif not self._is_asleep and len(open_tasks) < self.capacity:
                timeout = min(timeout, 0.001)  # no answer tells when the queue has grown shorter
            was_quiet = not self._receive(timeout, _MOST_ANSWERS_AT_ONCE, _MOST_BYTES_AHEAD / 4)

            is_due = time.monotonic() >= next_look
            if is_due or is_one_ending:
                self._look_after_workers()
                next_look = time.monotonic() + period
            if is_due or (was_quiet and timeout > 0):
                self._feed_idle_workers()

    def _has_room(self) -> bool:
        most_queued = self._most_queued if self._ledger.references else _MOST_QUEUED
        return self._tasks.qsize() < most_queued and len(self._ledger.tasks) < self.most_ahead()

    def _send_waiting(self) -> None:
        failed: list[tuple[Task, BaseException]] = []
        if self.workers.are_given_up:
            failed = [(task, self.workers.why_given_up()) for task in self._take_all_tasks()]
        elif self._waiting and self._has_room():
            with self._sending:
                self._send_some(failed)
        for task, error in failed:
            self._deliver(task, False, error)

    def _send_some(self, failed: list[tuple[Task, BaseException]]) -> None:
        ledger, waiting, put = self._ledger, self._waiting, self._tasks._put_wrapped
        open_tasks, wrap = ledger.tasks, self.codec.wrap
        for _ in range(min(len(waiting), self.most_ahead() - len(open_tasks), _MOST_AHEAD)):
            job, _, message = task = waiting.popleft()
            if job._is_cancelled:
                continue
            ticket = self._last_ticket + 1  # no other thread puts, so this is the queue's count
            if ticket - _core.CLAIM_WORDS in open_tasks:
                ledger.keep_claim(ticket - _core.CLAIM_WORDS)
            job._ticket = 0
            try:
                size, references = put(message, wrap)
            except BaseException as error:
                failed.append((task, error))
                continue
            job._ticket = self._last_ticket = ticket
            open_tasks[ticket] = task
            if references:
                ledger.references[ticket] = references
                self._most_queued = max(_MOST_REFERENCES_AHEAD // len(references), 1)
            if references or size > self._recent_bytes:  # which may have used up the room
                self._recent_bytes = max(size, self._recent_bytes)
                return

    def _receive(self, timeout: float, most: int, most_bytes: float) -> bool:
        """Wait for an answer, deliver it and those after it, and say whether there was any."""
        take, unpack = self._answers._take_packed, self._answers._unpack
        open_tasks, references = self._ledger.tasks, self._ledger.references
        taken = take(timeout)
        self._is_asleep = False
        if taken is None:
            return False
        largest = total = 0
        value: Any
        while taken and not self.is_terminated:
            _, size, pieces = taken
            try:
                ticket, value = unpack(pieces) or (0, None)
                succeeded = ticket >= 0
                if not succeeded:
                    ticket, value = -ticket, self._revive(value)
            except BaseException as error:
                ticket, succeeded = messages.ticket_in(pieces), False
                value = unpickling_failure(error, "result", self.options.is_executor)
            if task := open_tasks.pop(ticket, None):
                if references:
                    references.pop(ticket, None)
                if size > largest:
                    largest = size
                self._deliver(task, succeeded, value)
            elif value and not ticket:
                self.workers.hear(*value)
            most, total = most - 1, total + size
            taken = take(0) if most > 0 and total < most_bytes else None
        if largest:
            self._recent_bytes = max(largest, self._recent_bytes // 2, 1024)
        return True

    def _receive_all(self) -> None:
        """Deliver all that has been answered by now."""
        if count := self._answers.qsize():
            self._receive(0, count, math.inf)

    def _revive(self, failure: Failure) -> BaseException:
        error = failure.rebuild()
        kind: Any = _RemoteTraceback if self.options.is_executor else RemoteTraceback
        force_attribute(error, "__cause__", kind(f'\n"""\n{failure.trace}\n"""'))
        return error

    def _deliver(self, task: Task, succeeded: bool, value: Any) -> None:
        try:
            task[0]._finish(task[1], succeeded, value)
        except BaseException:
            _logger.exception("a callback of a pool's task raised")

    def _look_after_workers(self) -> None:
        for worker in self.workers.ended():
            self._settle(worker, overdue=[])
        if self.options.task_timeout:
            self._end_overdue_tasks(self.options.task_timeout)
        if not self.is_terminated:
            self.workers.fill_places()

    def _end_overdue_tasks(self, seconds: float) -> None:
        overdue = self._ledger.overdue(seconds, by_item=self.options.concurrency == 1)
        for ticket in overdue:
            self._receive_all()
            if ticket in self._ledger.tasks and (worker := self._ledger.holder(ticket)) is not None:
                self.workers.kill(worker)
                self._settle(worker, overdue)

    def _settle(self, worker: int, overdue: list[int]) -> None:
        """Fail the tasks that a dead worker held and had not answered."""
        self._receive_all()
        if self.is_terminated:
            return
        fate = self.workers.remove(worker)
        tickets = self._ledger.held_by(worker)
        if fate and not tickets:
            _logger.warning("a pool's worker %s", fate)
        if overdue:
            fate = "was killed, as another of its tasks ran for longer than task_timeout"
        for ticket in tickets:
            self._send_next(self._ledger.split(ticket, self.options.workers))
            error: Exception = WorkerDied(f"this task's worker {fate}")
            if ticket in overdue:
                limit = f"task_timeout={self.options.task_timeout:g} seconds"
                error = Timeout(f"this task ran for longer than {limit}, so its worker was killed")
            if task := self._ledger.drop(ticket):
                self._deliver(task, False, error)

    def _has_chunk_to_split(self) -> bool:
        tasks = list(self._ledger.tasks.values())
        return any(job._may_be_split and len(message[3]) > 1 for job, _, message in tasks)

    def _feed_idle_workers(self) -> None:
        if not self._waiting and len(self._ledger.tasks) < self.options.workers:
            for ticket in list(self._ledger.tasks):
                self._send_next(self._ledger.split(ticket, 2 * self.options.workers))

    def _send_next(self, tasks: list[Task]) -> None:
        self._waiting.extendleft(reversed(tasks))

    def _take_all_tasks(self) -> list[Task]:
        """Remove the tasks, sent or not, for when no worker is left to run them."""
        with self._sending:
            tasks = [task for each in list(self._ledger.tasks) if (task := self._ledger.drop(each))]
            while self._waiting:
                tasks.append(self._waiting.popleft())
            for job, _, _ in tasks:
                job._ticket = 0
        return [task for task in tasks if not task[0]._is_cancelled]

    def _abandon_all(self) -> None:
        jobs = [job for job, _, _ in self._take_all_tasks()] + list(self.feeders)
        for job in dict.fromkeys(jobs):
            job._abandon()


_running: set[Engine] = set()
os.register_at_fork(after_in_child=_running.clear)


def finish_executors() -> None:
    """As the process ends, an executor's tasks are waited for, unless Ctrl-C is what ends it."""
    executors = [engine for engine in list(_running) if engine.options.is_executor]
    try:
        endings = getattr(sys, "last_value", None), sys.exception()
        if not any(isinstance(error, KeyboardInterrupt) for error in endings):
            for engine in executors:
                engine.close()
            for engine in executors:
                engine.join()
    finally:
        for engine in executors:
            engine.terminate()


def _end_all() -> None:
    try:
        finish_executors()
    finally:
        for engine in list(_running):
            engine.terminate()
