"""A worker process: it builds a run of environments, and carries out its owner's tasks in order.

A task is a code, some environments and an argument for each. The reply holds three dicts by
environment: what each returned, its pickled leaves, and its failure. With all empty it has no body.
"""

import contextlib
import os
import pickle
import sys
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl  # type: ignore[import-untyped, unused-ignore]

from .._errors import Closed, PeerDied
from .._transport.ring import Consumer, Producer
from . import _pickling, _signals
from ._failures import Failure
from ._memory import HEADER_BYTES, IDLE, Sender, SharedFile, read_header
from ._rules import Rules
from ._spaces import Layout, Rows, unpack_actions

# From RESET on, a task writes rows. The usual step has no pickle: its body is an array of actions
# for the worker's whole run, and its code is STEP_ARRAY plus the number of their dtype.
DESCRIBE, BIND, APPLY, CLOSE, RESET, STEP, STEP_COLUMNS, STEP_ARRAY = range(8)
_DTYPES = {STEP_ARRAY + np.dtype(char).num: np.dtype(char) for char in np.typecodes["All"]}

_THREAD_LIMITS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"
_CROWDED = (
    "An earlier environment was built in the same process. If this kind allows only one to a "
    "process, pass workers=len(env_fns)."
)


class Maker:
    """An `env_fn`. `fork` hands it over as it is; otherwise it is unpickled when it is called."""

    def __init__(self, source: Callable[[], Any] | bytes) -> None:
        self._source = source

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return Maker, (cloudpickle.dumps(self._source),)

    def __call__(self) -> Any:
        return (pickle.loads(self._source) if isinstance(self._source, bytes) else self._source)()


class Inheritance(NamedTuple):
    """What a worker takes over from one that died."""

    layout: Layout
    observations: dict[int, Any]
    ended: set[int]


class Plan(NamedTuple):
    number: int
    makers: dict[int, Maker]
    rules: Rules
    permits: int | None
    file: SharedFile
    replies: Producer
    inheritance: Inheritance | None = None


def main(plan: Plan, commands: Consumer, owner: int, lifeline: Connection) -> None:
    _signals.tie_to_owner(owner, lifeline)
    os.set_inheritable(plan.file.fileno(), False)
    _limit_threads()
    worker = _Worker(plan)
    try:
        with commands, plan.replies:
            worker.build()
            worker.serve(commands)
    finally:
        for index in list(plan.rules.envs):
            try:
                worker.close(index, None)
            except Exception:
                traceback.print_exc()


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
        self._running = plan.file.running(plan.number)
        self._run = list(plan.makers)
        self._unbuilt: dict[int, Exception] = {}
        self._spaces: dict[bytes, bytes] = {}

    def build(self) -> None:
        rules, inheritance = self._rules, self._plan.inheritance
        cores = set()
        for index, make in self._plan.makers.items():
            self._running[0] = index
            try:
                env = rules.build(make)
                if (core := id(getattr(env, "unwrapped", env))) in cores:
                    raise ValueError("two of env_fns returned the same environment")
                cores.add(core)
                rules.envs[index] = env
            except Exception as error:
                if rules.envs:
                    error.add_note(_CROWDED)
                if inheritance:
                    raise
                self._unbuilt[index] = error
                break
        self._running[0] = IDLE
        if inheritance:
            self._bind(inheritance.layout)
            rules.inherit(inheritance.observations, inheritance.ended)

    def serve(self, commands: Consumer) -> None:
        plan, rules, file = self._plan, self._rules, self._plan.file
        sender, latest = Sender(file, plan.number, replies=True), 0
        with contextlib.suppress(Closed, PeerDied):
            for message in commands:
                serial, _, code, size = read_header(message)
                body = file.read(message, size) if size else message[HEADER_BYTES:]
                if size:
                    file.free(message, size)
                if serial <= latest:  # an interrupted owner sends again
                    continue
                latest, rules.has_stepped = serial, False
                if plan.permits and code >= RESET:
                    with file.permit(plan.permits):
                        reply = self._carry_out(code, body)
                else:
                    reply = self._carry_out(code, body)
                plan.replies.put(sender.pack(serial, rules.has_stepped, reply))
                if code == CLOSE:
                    return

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
                return pickle.dumps(({}, {}, Failure.of(error)))
        for index, argument in zip(ids, arguments):  # noqa: B905 (a keyword costs a microsecond)
            running[0] = index
            try:
                if (value := act(index, argument)) is not None:
                    values[index] = value
            except SystemExit:
                raise
            except BaseException as error:
                failures[index] = Failure.of(error)
        running[0] = IDLE
        if not (values or rules.pickled or failures):
            return b""
        pickled, rules.pickled = rules.pickled, {}
        return _encode(values, pickled, failures)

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
            DESCRIBE: self._describe,
            CLOSE: self.close,
        }
        return acts[code], given

    def _bind(self, layout: Layout) -> None:
        self._action_tree = layout.action
        self._action_shape = len(self._run), *(layout.action_shape or ())
        self._rules.bind(layout, Rows(self._plan.file, layout))

    def _reset(self, index: int, arguments: bytes) -> Any:
        return self._rules.reset(index, pickle.loads(arguments))

    def _apply(self, index: int, calls: bytes) -> list[Any]:
        return [function(self._rules.envs[index], *args) for function, *args in pickle.loads(calls)]

    def _describe(self, index: int, _: None) -> Any:
        if index in self._unbuilt:
            raise self._unbuilt[index]
        if self._unbuilt:
            return None
        env = self._rules.envs[index]
        # An image's space is four times its size, so equal ones travel once.
        pickles = map(_pickling.dumps_to_owner, (env.observation_space, env.action_space))
        spaces = [self._spaces.setdefault(data, data) for data in pickles]
        if index == max(self._plan.makers):
            self._spaces.clear()
        return *spaces, *((env.metadata, env.render_mode) if index == 0 else (None, None))

    def close(self, index: int, _: None) -> None:
        if (env := self._rules.envs.pop(index, None)) is not None:
            env.close()


def _encode(values: dict[int, Any], pickled: dict[int, Any], failures: dict[int, Failure]) -> bytes:
    with contextlib.suppress(Exception):
        return _pickling.dumps_to_owner((values, pickled, failures))
    for results in values, pickled:
        for index in list(results):
            try:
                _pickling.dumps_to_owner(results[index])
            except Exception as error:
                error.add_note("What an environment returns must pickle, to leave its worker.")
                failures[index] = Failure.of(error)
                del results[index]
    return _pickling.dumps_to_owner((values, pickled, failures))
