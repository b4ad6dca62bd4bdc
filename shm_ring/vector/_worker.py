"""A worker process: it builds a run of environments, and carries out its owner's tasks in order.

A task is a code, some environments and an argument for each. The reply holds four dicts by
environment: what each returned, its pickled leaves, its reward if that is an array, and its
failure. With all empty it has no body. The task None ends the worker.
"""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl  # type: ignore[import-untyped, unused-ignore]

from .._objects.code import dumps_to_owner
from .._objects.errors import Failure
from .._process.child import Link
from .._queue.queues import Queue
from ._closing import close_all
from ._known import keeps_to_itself
from ._makers import Maker
from ._memory import CLOSING, IDLE, SharedFile
from ._rules import Rules
from ._spaces import Layout, Rows, unpack_actions

# From RESET on, a task writes rows. The usual step has no pickle: its body is an array of actions
# for the worker's whole run, and its code is STEP_ARRAY plus the number of their dtype.
# SET_ATTR is an APPLY that a successor of the worker repeats.
DESCRIBE, BIND, APPLY, SET_ATTR, RESET, STEP, STEP_COLUMNS, STEP_ARRAY = range(8)
_DTYPES = {STEP_ARRAY + np.dtype(char).num: np.dtype(char) for char in np.typecodes["All"]}

# The task's serial, the worker's number, the task's code (in a reply: whether it stepped), a body.
Message = tuple[int, int, int, bytes]

ABANDON_SIGNAL = signal.SIGRTMIN + 7  # leave the task that is running, and close

_THREAD_LIMITS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
_CROWDED = (
    "An earlier environment was built in the same process. If this kind allows only one to a "
    "process, leave out workers=, or pass workers=len(env_fns)."
)


class Setting(NamedTuple):
    """A `set_attr` that went well."""

    calls: bytes
    # Of the wrapper that took the value. Before its first reset, it may not have the attribute.
    depth: int


class Handover(NamedTuple):
    """What a worker takes over from one that died."""

    layout: Layout
    observations: dict[int, Any]
    ended: set[int]
    settings: dict[int, list[Setting]]


class Plan(NamedTuple):
    makers: dict[int, Maker]
    may_share: bool  # if not, it builds no more after one that is not known to keep to itself
    rules: Rules
    permits: int | None
    file: SharedFile
    replies: Queue[Message]
    handover: Handover | None = None


class _Abandoned(BaseException):
    """The owner is closing, and has waited long enough for this call."""


def main(link: Link, plan: Plan, commands: Queue[Message | None]) -> None:
    os.set_inheritable(plan.file.fileno(), False)
    _limit_threads()
    worker = _Worker(plan)
    try:
        with contextlib.suppress(_Abandoned):
            worker.work(commands)
    except BaseException:
        for failure in close_all(plan.rules.envs).values():
            print(failure.trace, file=sys.stderr)
        raise
    plan.file.running(min(plan.makers))[0] = CLOSING
    link.send(close_all(plan.rules.envs))


def _limit_threads() -> None:
    """The workers fill the cores already. A user who has set a limit keeps it."""
    if not any(name in os.environ for name in _THREAD_LIMITS):
        os.environ.update(dict.fromkeys(_THREAD_LIMITS, "1"))
        threadpoolctl.threadpool_limits(1)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)


class _Worker:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._rules = plan, plan.rules
        self._running = plan.file.running(min(plan.makers))
        self._may_abandon = True
        self._unbuilt: dict[int, Exception] = {}
        self._spaces: dict[bytes, bytes] = {}

    def work(self, commands: Queue[Message | None]) -> None:
        try:
            signal.signal(ABANDON_SIGNAL, self._abandon)
            self._build()
            self._serve(commands)
        finally:
            self._may_abandon = False

    def _abandon(self, number: int, frame: object) -> None:
        if self._may_abandon:
            raise _Abandoned

    def _build(self) -> None:
        plan, rules = self._plan, self._rules
        first, *others = plan.makers
        distinct = {plan.makers[index] for index in others}
        copies = {make: make.copy(only_if_exact=not plan.may_share) for make in distinct}
        cores = set()
        for index, original in plan.makers.items():
            if (make := original if index == first else copies[original]) is None:
                break
            self._running[0] = index
            try:
                env = rules.build(make)
                if (core := id(getattr(env, "unwrapped", env))) in cores:
                    if not plan.may_share:
                        break
                    raise ValueError("two of env_fns returned the same environment")
            except Exception as error:
                if rules.envs:
                    error.add_note(_CROWDED)
                if plan.handover:
                    raise
                self._unbuilt[index] = error
                break
            cores.add(core)
            rules.envs[index] = env
            if plan.handover:
                _set_again(env, plan.handover.settings[index])
            if others and not plan.may_share and not keeps_to_itself(env):
                break
        self._running[0], self._run = IDLE, list(rules.envs)
        if plan.handover:
            self._bind(plan.handover.layout)
            rules.take_over(plan.handover.observations, plan.handover.ended)

    def _serve(self, commands: Queue[Message | None]) -> None:
        plan, rules, latest = self._plan, self._rules, 0
        for serial, number, code, body in iter(commands.get, None):
            if serial <= latest:  # an interrupted owner sends again
                continue
            latest, rules.has_stepped = serial, False
            if plan.permits and code >= RESET:
                with plan.file.permit(plan.permits):
                    reply = self._carry_out(code, body)
            else:
                reply = self._carry_out(code, body)
            plan.replies.put((serial, number, rules.has_stepped, reply))

    def _carry_out(self, code: int, body: bytes) -> bytes:
        rules, running = self._rules, self._running
        values: dict[int, Any] = {}
        failures: dict[int, Failure] = {}
        act: Callable[[int, Any], Any]
        arguments: Iterable[Any]
        if code >= STEP_ARRAY:
            ids, act = self._run, rules.step
            arguments = np.ndarray(self._action_shape, _DTYPES[code], bytearray(body))
        else:
            try:
                ids, given = pickle.loads(body)
                act, arguments = self._interpret(code, given)
            except Exception as error:
                return pickle.dumps(({}, {}, {}, Failure.of(error)))
        for index, argument in zip(ids, arguments):  # noqa: B905 (a keyword costs a microsecond)
            running[0] = index
            try:
                if (value := act(index, argument)) is not None:
                    values[index] = value
            except (SystemExit, _Abandoned):
                raise
            except BaseException as error:
                failures[index] = Failure.of(error)
        running[0] = IDLE
        if not (values or rules.pickled or rules.rewards or failures):
            return b""
        reply = values, rules.pickled, rules.rewards, failures
        rules.pickled, rules.rewards = {}, {}
        return _encode(reply)

    def _interpret(self, code: int, given: Any) -> tuple[Callable[[int, Any], Any], Iterable[Any]]:
        if code == STEP_COLUMNS:
            return self._rules.step, unpack_actions(self._action_tree, given)
        if code == BIND:
            self._bind(given[0])
            return self._apply, ()
        acts: dict[int, Callable[[int, Any], Any]] = {
            STEP: self._rules.step,
            RESET: self._reset,
            APPLY: self._apply,
            SET_ATTR: self._apply,
            DESCRIBE: self._describe,
        }
        return acts[code], given

    def _bind(self, layout: Layout) -> None:
        self._action_tree = layout.action
        self._action_shape = len(self._run), *(layout.action_shape or ())
        self._rules.bind(layout, Rows(self._plan.file, layout))

    def _reset(self, index: int, arguments: bytes) -> Any:
        return self._rules.reset(index, pickle.loads(arguments))

    def _apply(self, index: int, calls: bytes) -> list[Any]:
        return _apply_calls(self._rules.envs[index], calls)

    def _describe(self, index: int, _: None) -> Any:
        if index in self._unbuilt:
            raise self._unbuilt[index]
        if self._unbuilt or index not in self._rules.envs:
            return None
        env = self._rules.envs[index]
        # An image's space is four times its size, so equal ones travel once.
        pickles = map(dumps_to_owner, (env.observation_space, env.action_space))
        spaces = [self._spaces.setdefault(data, data) for data in pickles]
        if index == self._run[-1]:
            self._spaces.clear()
        return *spaces, *((env.metadata, env.render_mode) if index == 0 else (None, None))


def _apply_calls(env: Any, calls: bytes) -> list[Any]:
    return [function(env, *args) for function, *args in pickle.loads(calls)]


def _set_again(env: Any, settings: list[Setting]) -> None:
    for calls, depth in settings:
        holder = env
        for _ in range(depth):
            holder = holder.env
        _apply_calls(holder, calls)


def _encode(reply: tuple[dict[int, Any], ...]) -> bytes:
    with contextlib.suppress(Exception):
        return dumps_to_owner(reply)
    values, pickled, _, failures = reply
    for results in values, pickled:
        for index in list(results):
            try:
                dumps_to_owner(results[index])
            except Exception as error:
                error.add_note("What an environment returns must pickle, to leave its worker.")
                failures[index] = Failure.of(error)
                del results[index]
    return dumps_to_owner(reply)
