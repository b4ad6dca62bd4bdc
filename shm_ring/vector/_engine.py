"""The owner's side: tasks go out on a ring for each worker, and replies come back on one for all.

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
from .._errors import Closed, Empty, Full, Misuse, PeerDied
from .._transport import exit as _exit
from .._transport.ring import Ring
from . import _worker
from ._checkpoint import Checkpoint
from ._failures import name_envs
from ._memory import HEADER_BYTES, RING_BYTES, SharedFile, read_header
from ._process import WorkerProcess, uninterrupted
from ._rules import Rules
from ._task import Command, Task

_CHECK_PERIOD = 0.05
_MOST_DEATHS = 5
_BUSY_GRACE = 3.0  # for a call that is still running when its results are no longer wanted
_EXIT_GRACE = 1.0
_UNASKED_GRACE = 5.0  # for environments that nobody closed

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
        if workers is None:
            workers = len(os.sched_getaffinity(0))
        count = min(_checks.count("workers", workers, 2**31), len(makers), _core.MAX_LANES)
        edges = [-(-len(makers) * number // count) for number in range(count + 1)]
        self.runs = [list(range(*pair)) for pair in itertools.pairwise(edges)]
        self.workers: list[WorkerProcess] = []
        self.restart = restart
        self.checkpoint: Checkpoint | None = None  # while there is one, the dead are replaced
        self._start = partial(WorkerProcess, context, daemon)
        self._open: dict[int, Task] = {}  # by serial, until they are answered
        self._arrivals = itertools.count(1)
        self._wanted_from = 0  # earlier serials were given up on
        self._has_unsent = False
        self._inbox: list[bytes] = []
        self._deaths = [0] * count
        self._next_check = 0.0
        self._fatal: str | None = None
        with self.closing_on_error():
            uninterrupted(partial(self._connect, count))
            _engines.add(self)
            _exit.ensure(_close_all, _exit.BEFORE_CHILDREN + 1)
            self._replies.__enter__()
            for number, run in enumerate(self.runs):
                own = {index: makers[index] for index in run}
                limit = permits if permits and permits < count else None
                plan = _worker.Plan(number, own, rules, limit, self.file, self._ring.producer())
                self.workers += [self._start(plan)]

    def _connect(self, count: int) -> None:
        self.file = SharedFile(count)
        self._ring = Ring(bytes, capacity=RING_BYTES, producers=count)
        self._replies = self._ring.consumer()
        self._patiently = self._stream(_CHECK_PERIOD)
        self._owner, self.is_running = os.getpid(), True

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(Exception):
                self.close(_BUSY_GRACE if isinstance(error, Exception) else 0)
            raise

    @property
    def processes(self) -> list[Any]:
        return [worker.process for worker in self.workers]

    @property
    def is_closed(self) -> bool:
        return self._owner is None

    def hide(self) -> None:
        """Once all are attached, give up the rings' names, so that no kill can leave one behind."""
        for worker in self.workers:
            worker.ring.close()
        if not self.restart:
            self._ring.close()

    def refuse(self) -> NoReturn:
        """Say why it does not run."""
        if self._fatal:
            raise PeerDied(self._fatal)
        if self._owner not in (None, os.getpid()):
            raise Misuse("a vector environment works only in the process that made it")
        raise ClosedEnvironmentError("these environments are closed")

    def post(self, task: Task, supersede: bool = False) -> None:
        """Record a task, and perhaps give up on all before it. `flush` or any wait sends it."""
        if supersede:
            self._wanted_from = task.serial
        self._open[task.serial], self._has_unsent = task, True

    def flush(self) -> None:
        """Send what there is room for. This never waits."""
        blocked = []
        for serial, task in self._open.items():
            for number, body in task.unsent.copy().items():
                if number not in blocked:
                    worker = self.workers[number]
                    message = worker.pack(serial, task.code, body)
                    try:
                        worker.commands.put(message, timeout=0)
                        del task.unsent[number]
                    except (Full, Closed, PeerDied):
                        blocked.append(number)
                        if size := read_header(message)[3]:
                            self.file.free(message, size)
        self._has_unsent = bool(blocked)

    def wait(self, task: Task, timeout: float | None = None) -> bool:
        """Say whether it was answered in time."""
        if timeout is None and not (self._has_unsent or self._inbox):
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
        if self._has_unsent:
            self.flush()
        now = time.monotonic()
        if now >= self._next_check:
            self._check_workers()
            self._next_check = now + _CHECK_PERIOD
            return True
        timeout = max(min(deadline, self._next_check) - now, 0)
        return self._receive_one(timeout) or time.monotonic() < deadline

    def _stream(self, timeout: float) -> Iterator[bytes]:
        return iter(partial(self._replies.get, timeout=timeout), None)

    def _receive_one(self, timeout: float) -> bool:
        return self._receive(self._stream(timeout), 0 if self._inbox else 1)

    def _receive(self, stream: Iterator[bytes], count: int) -> bool:
        """Take up to `count` replies and file them. Say whether there were any."""
        inbox = self._inbox
        try:  # no handler can run between taking a reply and storing it
            inbox += itertools.islice(stream, count)
        except (Empty, PeerDied):
            pass
        except Closed:
            raise ClosedEnvironmentError("these environments were closed meanwhile") from None
        if not inbox:
            return False
        while inbox:
            message = inbox[0]
            serial, number, has_stepped, size = read_header(message)
            task = self._open.get(serial)
            if task and number in task.bodies:
                if body := self.file.read(message, size) if size else message[HEADER_BYTES:]:
                    task.read(number, body)
                if has_stepped:
                    self._deaths[number] = 0
                if self.checkpoint and serial >= self._wanted_from:
                    self.checkpoint.keep(task, number)
                task.arrivals[number] = next(self._arrivals)
                del task.bodies[number]
                if not task.bodies:
                    del self._open[serial]
            del inbox[0]
            if size:
                self.file.free(message, size)
        return True

    def _check_workers(self) -> None:
        for number, worker in enumerate(self.workers):
            if not worker.is_dead():
                continue
            while self._receive_one(0):  # what it said before it died still counts
                pass
            obituary, deaths = worker.obituary(), self._deaths[number] + 1
            if self.checkpoint is None or deaths == _MOST_DEATHS:
                if self.checkpoint:
                    obituary += f", which makes {deaths} deaths with no good step between them"
                self._fatal = obituary
                with contextlib.suppress(Exception):
                    self.close(0.4)
                raise PeerDied(obituary)
            uninterrupted(partial(_log.warning, "%s; starting another", obituary))
            worker.kill()
            for task in list(self._open.values()):
                if number in task.bodies and task.serial >= self._wanted_from:
                    task.unsent[number] = task.bodies[number]
                elif number in task.bodies:
                    task.unsent.pop(number, None)
                    del task.bodies[number]
                    if not task.bodies:
                        del self._open[task.serial]
            plan = worker.plan._replace(inheritance=self.checkpoint.bequeath(self.runs[number]))
            self.workers[number] = self._start(plan)
            self._deaths[number], self._has_unsent = deaths, True

    def lateness(self, tasks: Iterable[Task]) -> str:
        """Name the environments that have not answered, and those that hold them up."""
        late = [(number, task.shares[number]) for task in tasks for number in task.bodies]
        text = f"no answer from {name_envs({index for _, ids in late for index in ids})}"
        running = {self.workers[number].running() for number, _ in late}
        busy = [index for index in running if index is not None]
        return f"{text}; still running: {name_envs(busy)}" if busy else text

    def close(self, timeout: float | None) -> None:
        """Close the environments, kill what is left after `timeout`, and raise what they raised."""
        if self._owner != os.getpid():
            return
        self.is_running, task = False, None
        try:
            if timeout != 0:
                task = self._dismiss(deadline_after(timeout))
        finally:
            for worker in self.workers:
                worker.kill()
            self._ring.close()
            self._replies.close()
            for worker in self.workers:
                worker.reap()
            self.file.close()
            self._owner = None
        if task:
            task.raise_first()

    def _dismiss(self, deadline: float) -> Task:
        earlier = list(self._open.values())
        busy_until = time.monotonic() + _BUSY_GRACE
        task = Task(self.for_all(_worker.CLOSE))
        self.post(task, supersede=True)
        for number, worker in enumerate(self.workers):
            while number in task.bodies and time.monotonic() < deadline:
                self.flush()
                is_dead = worker.is_dead()
                if not self._receive_one(0 if is_dead else 0.01):
                    is_busy = any(number in other.bodies for other in earlier)
                    if is_dead or (is_busy and time.monotonic() > busy_until):
                        break
        deadline = min(deadline, time.monotonic() + _EXIT_GRACE)
        for number in task.arrivals:
            self.workers[number].process.join(max(deadline - time.monotonic(), 0))
        return task

    def for_all(self, code: int, argument: Any = None) -> Command:
        shares = dict(enumerate(self.runs[: len(self.workers)]))
        bodies = {n: pickle.dumps((run, [argument] * len(run))) for n, run in shares.items()}
        return code, shares, bodies

    def __del__(self) -> None:
        if self._owner is not None:
            with contextlib.suppress(Exception):
                self.close(_UNASKED_GRACE)


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _makers(env_fns: Sequence[Callable[[], Any]]) -> list[_worker.Maker]:
    for index, env_fn in enumerate(env_fns):
        if not callable(env_fn):
            raise TypeError(f"env_fns[{index}] must be a function, got {_checks.brief(env_fn)}")
    if not env_fns:
        raise ValueError("env_fns is empty")
    return [_worker.Maker(env_fn) for env_fn in env_fns]
