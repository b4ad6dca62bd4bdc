"""`VectorEnv`, Gymnasium's interface to the engine.

Each call changes its state in its last statement, so Ctrl-C leaves a result still to be collected.
"""

import bisect
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NoReturn

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, create_empty_array, iterate

from .. import _checks
from . import _arguments, _calls, _worker
from ._batch import EnvBatch
from ._engine import Engine
from ._failures import name_envs
from ._infos import REFUSALS, batch_infos
from ._memory import Array
from ._rules import GymnasiumRules
from ._sent import Sent
from ._task import Command, Results, Task

Step = tuple[Any, Any, Any, Any, dict[str, Any]]


class VectorEnv(gymnasium.vector.VectorEnv):
    """Steps environments in worker processes, and returns what `SyncVectorEnv` would.

    >>> import gymnasium
    >>> envs = VectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4)
    >>> obs, info = envs.reset(seed=0)
    >>> envs.step([0, 1, 0, 1])[1]
    array([1., 1., 1., 1.])
    >>> envs.close()

    It takes `AsyncVectorEnv`'s arguments, apart from `worker`, and these:

    Args:
        workers: How many processes share the environments. By default each has its own, but
            Gymnasium's and ALE's share one for each usable core.
        restart: Replace a worker that dies, rather than raise `PeerDied`.
        device: Return observations, rewards and flags as torch tensors there.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        workers: int | None = None,
        restart: bool = False,
        device: Any = None,
    ) -> None:
        self.closed = True
        _arguments.check_options(worker, observation_mode, max_concurrency)
        self.env_fns = env_fns if isinstance(env_fns, Sequence) else list(env_fns)
        self.shared_memory, self.copy, self.context = shared_memory, copy, context
        self.daemon, self.worker, self.observation_mode = daemon, worker, observation_mode
        self.autoreset_mode, self.max_concurrency = AutoresetMode(autoreset_mode), max_concurrency
        self.num_envs = len(self.env_fns)
        self._device = None
        if device is not None:
            from ._device import Device

            self._device = Device(device)
        self._pending: tuple[str, Task] | None = None  # begun by `*_async`
        self._sent = Sent()
        self._may_drop = False  # those calls timed out or were interrupted, so another may begin
        self._engine = Engine(
            self.env_fns,
            GymnasiumRules(self.autoreset_mode),
            multiprocessing.get_context(context),
            workers=workers,
            restart=restart,
            daemon=daemon,
            permits=max_concurrency,
        )
        with self._engine.closing_on_error():
            self._batch = batch = EnvBatch(self._engine)
            self.metadata = {**batch.metadata, "autoreset_mode": self.autoreset_mode}
            self.render_mode = batch.render_mode
            self.observation_space, self.single_observation_space = _arguments.observation_spaces(
                observation_mode, batch.observation_spaces
            )
            _arguments.require_equal("action", batch.action_spaces)
            self.single_action_space = batch.action_spaces[0]
            self.action_space = batch_space(self.single_action_space, self.num_envs)
            self._iterate = partial(iterate, self.action_space)
            batch.bind(self.single_observation_space, np.float64, action_batch=self.action_space)
            self.observations: Any = create_empty_array(
                self.single_observation_space, self.num_envs
            )
        self.closed = False

    @property
    def pids(self) -> list[int]:
        """The workers' process ids, now."""
        return [process.pid for process in self.processes]

    @property
    def processes(self) -> list[Any]:
        """The workers, as multiprocessing's processes."""
        return self._engine.processes

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each environment's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each environment's generator."""
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all environments, or those in `options["reset_mask"]`."""
        self.reset_async(seed, options)
        self._may_drop = True
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """Begin a `reset`."""
        self._require_idle("reset_async")
        if self._device and options is not None and "reset_mask" in options:
            options["reset_mask"] = self._device.download(options["reset_mask"])
        resets = _arguments.resets(self.num_envs, seed, options)
        self._begin("reset", self._batch.command(_worker.RESET, resets))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Return the result of `reset_async`."""
        task = self._await("reset", timeout)
        result = self._observe(task.pickled, None), batch_infos(task.values, range(self.num_envs))
        self._pending = None
        return result

    def step(self, actions: Any) -> Step:
        """Step every environment."""
        self.step_async(actions)
        self._may_drop = True
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Begin a `step`."""
        self._require_idle("step_async")
        if self._device:
            actions = self._device.download(actions)
        self._engine.idle_threads.before_step()
        self._begin("step", self._batch.step_command(actions, self._iterate))

    def step_wait(self, timeout: float | None = None) -> Step:
        """Return the result of `step_async`."""
        task, batch = self._await("step", timeout), self._batch
        result: Step
        has_array_rewards = task.rewards or batch.reward_rows is not None
        if batch.only_leaf is None or self._device or has_array_rewards:
            result = self._results(task, None)
        else:  # the same, in the few microseconds that a cheap environment allows
            rows = batch.rows
            infos = batch_infos(task.values, range(self.num_envs)) if task.values else {}
            self.observations = obs = batch.only_leaf.copy() if self.copy else batch.only_leaf[...]
            result = obs, rows.rewards.copy(), rows.terminated.copy(), rows.truncated.copy(), infos
        self._pending = None
        return result

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Begin a step of the environments in `env_ids`, or of all. `recv` collects it."""
        self._require_idle("send", beside_sent=True)
        if self._device:
            actions, env_ids = self._device.download((actions, env_ids))
        ids = None if env_ids is None else _arguments.env_ids(self.num_envs, env_ids)
        sent = self._sent.tasks
        if busy := sent.keys() if ids is None else sent.keys() & ids:
            raise AlreadyPendingCallError(f"send: first recv() from {name_envs(busy)}", "send")
        command = self._batch.step_command(actions, self._iterate, ids)
        if ids == []:
            return
        task = Task(command)
        entries = dict.fromkeys(range(self.num_envs) if ids is None else ids, task)
        task.ready = self._sent.ready
        self._engine.post(task, supersede=not sent)
        sent |= entries
        self._pending, self._may_drop = None, True
        self._engine.flush()
        self._may_drop = False

    def recv(self, count: int | None = None, *, timeout: float | None = None) -> Step:
        """Return the first `count` steps that are ready, by default all that were sent.

        The rows are in ascending order of `info["env_id"]`. A `Timeout` takes nothing.
        """
        if not self._engine.is_running:
            self._refuse()
        count, timeout = self._sent.how_many(count), _checks.seconds("timeout", timeout)
        self._may_drop = True
        ids, results = self._sent.first(self._engine, count, timeout)
        removed: list[object] = []
        try:
            result = self._results(results, ids)
        except REFUSALS:
            removed += self._sent.removal(self._first_refused(results, ids))
            raise
        result[4]["env_id"] = np.array(ids)
        removed += self._sent.removal(ids)
        self._may_drop = False
        return result

    def _first_refused(self, results: Results, ids: list[int]) -> list[int]:
        """Return the environment whose step does not batch with those before it, if any."""

        def is_refused(last: int) -> bool:
            try:
                self._results(results, ids[: last + 1])
            except REFUSALS:
                return True
            return False

        place = bisect.bisect_left(range(len(ids)), True, key=is_refused)
        return ids[place : place + 1]

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each environment, or read an attribute that is not callable."""
        self.call_async(name, *args, **kwargs)
        self._may_drop = True
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Begin a `call`."""
        self._require_idle("call_async")
        if name in ("reset", "step", "close"):
            raise ValueError(f"call({name!r}) would bypass the vector environment: use {name}()")
        calls = [[(_calls.call, name, args, kwargs)]] * self.num_envs
        self._begin("call", self._batch.command(_worker.APPLY, calls))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Return the result of `call_async`."""
        values = self._await("call", timeout).values
        result = tuple(values[index][0] for index in range(self.num_envs))
        self._pending = None
        return result

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Return an attribute of each environment."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each environment, to one value or from a list or tuple of them."""
        self._require_idle("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(
                f"expected {self.num_envs} values, one for each environment, got {len(values)}"
            )
        calls = [[(_calls.set_attr, name, value)] for value in values]
        self._begin("call", self._batch.command(_worker.SET_ATTR, calls))
        self._may_drop = True
        self.call_wait()

    def render(self) -> tuple[Any, ...]:
        """Return each environment's frame."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the environments. Kill the workers after `timeout`, or with `terminate` at once."""
        timeout = 0 if terminate else _checks.seconds("timeout", timeout)
        try:
            self._engine.close(timeout)
        finally:
            self.closed = self._engine.is_closed

    def __del__(self) -> None:
        """The engine closes itself, within a time limit that Gymnasium 1.1's `__del__` lacks."""

    def _refuse(self) -> NoReturn:
        if self.closed:
            raise ClosedEnvironmentError("this VectorEnv is closed")
        self._engine.refuse()

    def _require_idle(self, name: str, beside_sent: bool = False) -> None:
        if not self._engine.is_running:
            self._refuse()
        if self._may_drop:
            return
        if self._pending:
            kind = self._pending[0]
            raise AlreadyPendingCallError(
                f"{name}: first collect the last with {kind}_wait()", kind
            )
        if self._sent.tasks and not beside_sent:
            message = f"{name}: first recv() from {name_envs(self._sent.tasks)}"
            raise AlreadyPendingCallError(message, "send")

    def _begin(self, kind: str, command: Command) -> None:
        engine, task = self._engine, Task(command)
        sent = self._sent
        if sent.tasks and kind != "call":  # a call leaves their rows alone
            sent = Sent()
        engine.post(task, not sent.tasks)
        self._pending, self._sent, self._may_drop = (kind, task), sent, True
        engine.flush()
        self._may_drop = False

    def _await(self, kind: str, timeout: float | None) -> Task:
        if not self._engine.is_running:
            self._refuse()
        if not self._pending or self._pending[0] != kind:
            raise NoAsyncCallError(f"{kind}_wait: no {kind}_async() is pending", kind)
        if timeout is not None:
            timeout = _checks.seconds("timeout", timeout)
        task, self._may_drop = self._pending[1], True
        if not self._engine.wait(task, timeout):
            late = self._engine.lateness([task])
            raise multiprocessing.TimeoutError(f"{kind}_wait timed out: {late}")
        if task.failures:
            task.raise_first()
        return task

    def _reader(self, ids: list[int] | None) -> Callable[[Array], Any]:
        if self._device:
            return partial(self._device.upload, ids=ids)
        return np.ndarray.copy if ids is None else itemgetter(ids)

    def _observe(self, pickled: Any, ids: list[int] | None) -> Any:
        read = self._reader(ids) if self.copy or ids or self._device else np.ndarray.view
        self.observations = self._batch.observations(pickled, ids or range(self.num_envs), read)
        return self.observations

    def _results(self, results: Results, ids: list[int] | None) -> Step:
        rows, read = self._batch.rows, self._reader(ids)
        infos = batch_infos(results.values, ids or range(self.num_envs))
        rewards = self._batch.rewards(results.rewards, ids or range(self.num_envs))
        observations = self._observe(results.pickled, ids)
        return observations, read(rewards), read(rows.terminated), read(rows.truncated), infos
