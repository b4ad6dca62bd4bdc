"""The owner's side: tasks go out on a queue for each worker, and replies come back on one for all.

Ctrl-C may come at any point, so every change here is either one statement with no call in it, or
can be made twice. A task is recorded before it is sent, a worker ignores one that it has seen, and
a reply leaves the inbox only after it is filed. Replies are matched to tasks by serial, so one that
nobody waits for any more is never taken for a later one.
"""

import contextlib
import itertools
import logging
import math
import os
import pickle
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

from gymnasium.error import ClosedEnvironmentError

from .. import _checks, _core
from .._errors import Empty, Misuse, PeerDied
from .._objects.code import name_classes
from .._process import exit as _exit
from .._process import linux
from .._process.signals import uninterrupted
from .._process.start import StartMethod
from .._process.worker import wait_until
from .._queue.queues import Queue
from . import _worker
from ._checkpoint import Checkpoint
from ._failures import name_envs, revive
from ._handle import WorkerHandle, dismiss
from ._makers import Maker
from ._memory import SharedFile
from ._openmp import IdleThreads
from ._rules import Rules
from ._task import Command, Task

_CHECK_PERIOD = 0.05
_MOST_DEATHS = 5
_BUSY_GRACE = 6.0  # for a call that is still running when its results are no longer wanted
_FATAL_GRACE = 0.7  # for the others to end, before a death is raised
_UNASKED_GRACE = 30.0  # for environments that nobody closed
_FAMILY_GRACE = 5.0  # and then for the processes that they started

_log = logging.getLogger("shm_ring")
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _close_all() -> None:
    for engine in list(_engines):
        engine.__del__()


def _disown_all() -> None:
    for engine in _engines:
        engine.is_running = False


os.register_at_fork(after_in_child=_disown_all)


class Engine:
    """It returns once the environments are built, with what each says of itself in `described`."""

    _owner: int | None = None  # its process, until it is closed

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        rules: Rules,
        context: Any,
        *,
        workers: int | None,
        restart: bool,
        daemon: bool = True,
        permits: int | None = None,
    ) -> None:
        makers = _makers(env_fns)
        count = (
            linux.usable_cores() if workers is None else _checks.count("workers", workers, 2**31)
        )
        count = min(count, len(makers), _core.MAX_LANES)
        self.workers: list[WorkerHandle] = []  # in the order of their environments
        self.restart = restart
        self.idle_threads = IdleThreads()
        self.checkpoint: Checkpoint | None = None  # while there is one, the dead are replaced
        self._how = StartMethod(context, name="shm_ring vector worker", daemon=daemon)
        self._open: dict[int, Task] = {}  # by serial, until they are answered
        self._unsent: list[Task] = []
        self._wanted_from = 0  # earlier serials were given up on
        self._inbox: list[_worker.Message] = []
        self._deaths = [0] * len(makers)  # by worker
        self._next_check = 0.0
        self._fatal: str | None = None
        if context.get_start_method() == "fork":
            name_classes()
        with self.closing_on_error():
            uninterrupted(partial(self._connect, len(makers)))
            _engines.add(self)
            _exit.ensure(_close_all, _exit.Step.CLOSE_WORKERS)
            limit = permits if permits and permits < len(makers) else None
            plan = _worker.Plan(makers, workers is not None, rules, limit, self.file, self._replies)
            self.described = self._build(plan, count)

    def _connect(self, count: int) -> None:
        self.file = SharedFile(count)
        self._replies: Queue[_worker.Message] = Queue()
        self._patiently = self._stream(_CHECK_PERIOD)
        self._owner, self.is_running = os.getpid(), True

    def _build(self, plan: _worker.Plan, count: int) -> dict[int, Any]:
        """Offer each of `count` workers a run of the environments.

        Unless they may share, a worker stops at the first that is not known to keep to itself. The
        rest of its run then get a worker each. So none is built twice.
        """
        edges = [-(-len(plan.makers) * number // count) for number in range(count + 1)]
        described = self._start(plan, [range(*pair) for pair in itertools.pairwise(edges)])
        for worker in self.workers:
            built = {
                index: make for index, make in worker.plan.makers.items() if index in described
            }
            worker.plan = worker.plan._replace(makers=built, may_share=True)
        rest = [[index] for index in plan.makers if index not in described]
        if count + len(rest) > _core.MAX_LANES:
            raise ValueError(
                f"these environments need a process each, and {_core.MAX_LANES} is the most. "
                "If they can share one, pass workers="
            )
        described |= self._start(plan, rest)
        self.workers.sort(key=lambda worker: min(worker.plan.makers))
        return described

    def _start(self, plan: _worker.Plan, runs: Iterable[Iterable[int]]) -> dict[int, Any]:
        first = len(self.workers)
        for run in runs:
            own = plan._replace(makers={index: plan.makers[index] for index in run})
            self.workers += [WorkerHandle(self._how, own)]
        return self.run(self.for_all(_worker.DESCRIBE, first=first))

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Exception):
                self.close(_UNASKED_GRACE if isinstance(error, Exception) else 0, is_asked=False)
            raise

    @property
    def runs(self) -> dict[int, list[int]]:
        """Each worker's environments."""
        return {number: list(worker.plan.makers) for number, worker in enumerate(self.workers)}

    @property
    def processes(self) -> list[Any]:
        return [worker.process for worker in self.workers]

    @property
    def is_closed(self) -> bool:
        return self._owner is None

    def refuse(self) -> NoReturn:
        """Say why it does not run."""
        if self._fatal:
            raise PeerDied(self._fatal)
        if self._owner not in (None, os.getpid()):
            raise Misuse("a vector environment works only in the process that made it")
        raise ClosedEnvironmentError("these environments are closed")

    def for_all(self, code: int, argument: Any = None, first: int = 0) -> Command:
        """Return a command for all environments of the workers from `first` on."""
        shares = {number: run for number, run in self.runs.items() if number >= first}
        bodies = {n: pickle.dumps((run, [argument] * len(run))) for n, run in shares.items()}
        return code, shares, bodies

    def run(self, command: Command) -> dict[int, Any]:
        """Return what each environment returned, or raise the first failure."""
        task = Task(command)
        if task.bodies:
            self.post(task)
            self.wait(task)
        task.raise_first()
        return dict(task.values)

    def post(self, task: Task, supersede: bool = False) -> None:
        """Record a task, and perhaps give up on all before it. `flush` or any wait sends it."""
        if supersede:
            self._wanted_from = task.serial
        self._open[task.serial] = task
        self._unsent += (task,)

    def flush(self) -> None:
        """Send what was posted. This never waits."""
        workers = self.workers
        for task in self._unsent:
            serial, code = task.serial, task.code
            for number, body in task.bodies.items():
                workers[number].commands.put((serial, number, code, body))
        self._unsent = []

    def wait(self, task: Task, timeout: float | None = None) -> bool:
        """Say whether it was answered in time."""
        if timeout is None and not (self._unsent or self._inbox):
            self._receive(self._patiently, len(task.bodies))
            if not task.bodies:
                return True
        deadline = deadline_after(timeout)
        while task.bodies:
            if not self.advance(deadline):
                return False
        return True

    def advance(self, deadline: float) -> bool:
        """Wait a little for news. Return False if there was none, and the deadline has passed."""
        if self._unsent:
            self.flush()
        now = time.monotonic()
        if now >= self._next_check:
            self._check_workers()
            self._next_check = time.monotonic() + _CHECK_PERIOD
            return True
        timeout = max(min(deadline, self._next_check) - now, 0)
        return self._receive_one(timeout) or time.monotonic() < deadline

    def _stream(self, timeout: float) -> Iterator[_worker.Message]:
        return iter(partial(self._replies.get, True, timeout), None)

    def _receive_one(self, timeout: float) -> bool:
        return self._receive(self._stream(timeout), 0 if self._inbox else 1)

    def _receive(self, stream: Iterator[_worker.Message], count: int) -> bool:
        """Take up to `count` replies and file them. Say whether there were any."""
        inbox = self._inbox
        try:  # no handler can run between taking a reply and storing it
            inbox += itertools.islice(stream, count)
        except Empty:
            pass
        except ValueError:
            if self.is_running:
                raise
            raise ClosedEnvironmentError("these environments were closed meanwhile") from None
        if not inbox:
            return False
        for serial, number, has_stepped, body in inbox:
            task = self._open.get(serial)
            if task and number in task.bodies:
                if body:
                    task.read(number, body)
                if self.checkpoint:
                    if has_stepped:
                        self._deaths[number] = 0
                    if task.code == _worker.SET_ATTR:  # it holds, even if it was given up on
                        self.checkpoint.keep_settings(task, number)
                    elif serial >= self._wanted_from:
                        self.checkpoint.keep(task, number)
                if task.ready is not None:
                    task.ready |= dict.fromkeys(task.shares[number])
                del task.bodies[number]
                if not task.bodies:
                    del self._open[serial]
        self._inbox = []
        return True

    def _check_workers(self) -> None:
        for number in range(len(self.workers)):
            if not self.workers[number].has_ended():
                continue
            plan = self._clear_up_after(number)
            deaths, wanted = self._deaths[number] + 1, list(self._open.values())
            last_reference = [self.workers[number]]
            self.workers[number] = WorkerHandle(self._how, plan)
            self._deaths[number], self._unsent = deaths, wanted
            # Its finalizers would swallow a Ctrl-C, and leave their descriptors open.
            uninterrupted(last_reference.clear)

    def _clear_up_after(self, number: int) -> _worker.Plan:
        """Return the plan for the successor of a dead worker, or raise `PeerDied`."""
        worker = self.workers[number]
        while self._receive_one(0):  # what it said before it died still counts
            pass
        obituary, deaths = worker.obituary(), self._deaths[number] + 1
        worker.kill()
        if self.checkpoint is None or deaths == _MOST_DEATHS:
            if self.checkpoint:
                obituary += f", which makes {deaths} deaths with no good step between them"
            self._fatal, self.is_running = obituary, False
            dismiss(self.workers, _FATAL_GRACE, busy_grace=0)  # close() waits for slow ones
            raise PeerDied(obituary)
        uninterrupted(partial(_log.warning, "%s; starting another", obituary))
        for task in list(self._open.values()):
            if number in task.bodies and task.serial < self._wanted_from:
                del task.bodies[number]
                if not task.bodies:
                    del self._open[task.serial]
        uninterrupted(worker.hang_up)
        return worker.plan._replace(handover=self.checkpoint.hand_over(worker.plan.makers))

    def lateness(self, tasks: Iterable[Task]) -> str:
        """Name the environments that have not answered, and those that hold them up."""
        late = [(number, task.shares[number]) for task in tasks for number in task.bodies]
        text = f"no answer from {name_envs({index for _, ids in late for index in ids})}"
        running = {self.workers[number].running() for number, _ in late}
        busy = [index for index in running if index is not None]
        return f"{text}; still running: {name_envs(busy)}" if busy else text

    def close(self, timeout: float | None, is_asked: bool = True) -> None:
        """Close the environments, kill what is left after `timeout`, and raise what they raised.

        Processes that they started may go on only if this was asked for, and went well.
        """
        if self._owner != os.getpid():
            return
        self.is_running, spares_families = False, False
        timeout = math.inf if timeout is None else timeout
        try:
            if timeout:
                busy_grace = _BUSY_GRACE if is_asked else _BUSY_GRACE / 2
                dismiss(self.workers, timeout, min(busy_grace, timeout / 2))
                spares_families = is_asked
                if not is_asked:
                    wait_until(self._have_families_ended, _FAMILY_GRACE)
        finally:
            for worker in self.workers:
                if spares_families:
                    worker.stop(0)
                else:
                    worker.kill()
            uninterrupted(self._disconnect)
        failures = {i: each for worker in self.workers for i, each in worker.failures.items()}
        if failures:
            raise revive(failures[min(failures)], min(failures))

    def _have_families_ended(self) -> bool:
        return not any(worker.signal_family(0) for worker in self.workers)

    def _disconnect(self) -> None:
        for worker in self.workers:
            worker.hang_up()
            worker.commands.close()
        self._replies.close()
        self.file.close()
        self._owner = None

    def __del__(self) -> None:
        if self._owner is not None:
            with contextlib.suppress(Exception):
                self.close(_UNASKED_GRACE, is_asked=False)


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _makers(env_fns: Sequence[Callable[[], Any]]) -> dict[int, Maker]:
    by_function: dict[int, Maker] = {}  # so that a function which is given twice is copied once
    makers = {}
    for index, env_fn in enumerate(env_fns):
        if not callable(env_fn):
            raise TypeError(f"env_fns[{index}] must be a function, got {_checks.brief(env_fn)}")
        makers[index] = by_function.setdefault(id(env_fn), Maker(env_fn))
    if not makers:
        raise ValueError("env_fns is empty")
    return makers
