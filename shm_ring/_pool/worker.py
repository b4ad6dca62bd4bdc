"""What a pool's worker runs."""

import functools
import logging
import multiprocessing
import pickle
import sys
from multiprocessing.pool import MaybeEncodingError  # type: ignore[attr-defined]
from typing import Any, NamedTuple

from .._checks import brief
from .._objects import data, lasting
from .._objects.errors import Failure
from .._process.child import Link
from .._queue import Queue
from . import messages
from .errors import unpickling_failure
from .messages import CALL, CHUNK, ITEM, NAMED, PICKLED, Message, SharedClaims
from .pickling import AtStart, wrap_result

_KEEPING_TIME = 0.1  # for which an idle worker keeps its last function's descriptors

_load_named = functools.lru_cache(256)(pickle.loads)


class Setup(NamedTuple):
    """What all the workers of one pool are given."""

    tasks: Queue[Any]
    answers: Queue[Any]
    shared: SharedClaims
    initializer: AtStart  # of the function and its arguments
    most_tasks: int | None
    concurrency: int
    is_timed: bool
    is_executor: bool  # the two standard pools report a few errors differently


def work(link: Link, index: int, setup: Setup) -> None:
    setup.shared.close()
    if not setup.is_executor:  # programs tell their workers apart by these names
        process = multiprocessing.current_process()
        process.name = process.name.replace("Process", "PoolWorker")
    initializer, arguments = setup.initializer.value
    try:
        if initializer is not None:
            initializer(*arguments)
    except BaseException as error:
        if setup.is_executor:
            logging.getLogger("concurrent.futures").critical(
                "Exception in initializer:", exc_info=True
            )
        setup.answers.put((0, (index, Failure.of(error))))
        return
    setup.answers.put((0, (index, messages.READY)))

    runner = _Runner(index, setup)
    if setup.concurrency > 1:
        runner.run_at_once()
    else:
        runner.run_one_by_one()
    if not runner.was_dismissed:
        # The owner may have to fetch parts of a result from here, so wait until it has them all.
        setup.answers.put((0, (index, messages.LEAVING)))
        link.recv()


class _Runner:
    def __init__(self, index: int, setup: Setup) -> None:
        self._index, self._setup = index, setup
        self._tasks, self._answers = setup.tasks, setup.answers
        self._claims = setup.shared.claims
        self._tasks_left = setup.most_tasks or sys.maxsize
        self._last_loaded = b""
        self.was_dismissed = False

    def run_one_by_one(self) -> None:
        while task := self._take():
            self._run(*task)
            del task  # its arguments may be large

    def run_at_once(self) -> None:
        """A task is taken only once those before it wait, so busy workers leave it to idle ones."""
        from .._turns.scheduler import Scheduler

        scheduler = Scheduler()

        def take_tasks() -> None:
            while task := self._take():
                scheduler.start(functools.partial(self._run, *task))
                del task
                while scheduler.count - 1 >= self._setup.concurrency:
                    scheduler.await_an_end()

        scheduler.run(take_tasks)

    def _take(self) -> tuple[int, Message] | None:
        """Wait for the next task, and return it with its ticket; or None if there is no more."""
        while self._tasks_left:
            timeout = _KEEPING_TIME if lasting.fetched else None
            taken = self._tasks._take_packed(timeout, self._claims, self._index)
            if taken is None:
                lasting.fetched.clear()
                continue
            self._tasks_left -= 1
            ticket, _, pieces = taken
            if self._setup.is_timed:
                self._claims.begin(self._index, ticket)
            try:
                message = self._tasks._unpack(pieces)
            except BaseException as error:
                self._fail(ticket, unpickling_failure(error, "call", self._setup.is_executor))
                continue
            if message is None:
                self.was_dismissed = True
                return None
            return ticket, message
        return None

    def _run(self, ticket: int, message: Message) -> None:
        kind, form, function, arguments = message
        try:
            if form == NAMED:
                function = _load_named(function)
            elif form == PICKLED:
                function = self._load(function)
            if self._setup.is_timed and kind in (ITEM, CALL):
                self._claims.advance(self._index)
            if kind == ITEM:
                result = function(arguments)
            elif kind == CALL:
                result = function(*arguments[0], **arguments[1])
            else:
                result = self._run_chunk(ticket, kind, function, arguments)
        except BaseException as error:
            if isinstance(error, SystemExit) and not self._setup.is_executor:
                raise
            self._fail(ticket, error)
            return
        try:
            self._answers._put_wrapped((ticket, result), wrap_result)
        except BaseException as error:
            if not self._setup.is_executor:
                error = MaybeEncodingError(error, _Brief(result))
            self._fail(ticket, error)

    def _load(self, pieces: Any) -> Any:
        """Return a new copy of a function. Its descriptors are kept for the next copy."""
        head = pieces if isinstance(pieces, bytes) else pieces[0]
        if head != self._last_loaded:
            lasting.fetched.clear()
            self._last_loaded = head
        return data.loads(pieces)

    def _run_chunk(self, ticket: int, kind: int, function: Any, items: list[Any]) -> list[Any]:
        """The owner sees how far it has come, and may give the rest to other workers."""
        advance, index = self._claims.advance, self._index
        self._claims.begin(index, ticket)
        if kind == CHUNK:
            return [function(item) for item in items if advance(index)]
        return [function(*item) for item in items if advance(index)]

    def _fail(self, ticket: int, error: BaseException) -> None:
        self._answers.put((-ticket, Failure.of(error)))


class _Brief:
    """Stands for a value whose own repr may be huge, or may raise."""

    def __init__(self, value: Any) -> None:
        self._text = brief(value)

    def __repr__(self) -> str:
        return self._text
