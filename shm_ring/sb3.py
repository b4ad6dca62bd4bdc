"""`shm_ring.vector` for Stable-Baselines3: `VecEnv` replaces `SubprocVecEnv`."""

import multiprocessing
import operator
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.error import ClosedEnvironmentError, NoAsyncCallError
from stable_baselines3.common import env_util, vec_env
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.util import obs_space_info

from .vector import _calls, _worker
from .vector._batch import EnvBatch
from .vector._engine import Engine
from .vector._rules import BaselinesRules
from .vector._spaces import read_space
from .vector._task import Command, Task

__all__ = ["VecEnv"]


class VecEnv(vec_env.VecEnv):
    """Steps environments in worker processes, and returns what `DummyVecEnv` would.

    >>> from stable_baselines3.common.env_util import make_vec_env
    >>> envs = make_vec_env("CartPole-v1", 4, vec_env_cls=VecEnv)
    >>> envs.reset().shape
    (4, 4)
    >>> envs.close()

    Args:
        env_fns: A function for each environment, which makes it.
        start_method: Of the workers. The default is "forkserver", as for `SubprocVecEnv`.
        workers: How many processes share the environments. By default each has its own, but
            Gymnasium's and ALE's share one for each usable core.
        restart: Replace a worker that dies, rather than raise `PeerDied`.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        start_method: str | None = None,
        *,
        workers: int | None = None,
        restart: bool = False,
    ) -> None:
        self.closed = False
        self._step: Task | None = None
        context = multiprocessing.get_context(start_method or "forkserver")
        self._engine = Engine(
            list(env_fns), BaselinesRules(), context, workers=workers, restart=restart
        )
        with self._engine.closing_on_error():
            self._batch = batch = EnvBatch(self._engine)
            space = batch.observation_spaces[0]
            _require_alike("observation", batch.observation_spaces)
            _require_alike("action", batch.action_spaces)
            obs_space_info(space)  # refuses the spaces that DummyVecEnv does
            batch.bind(space, np.float32, lambda leaf: leaf.shape is not None)
            super().__init__(batch.count, space, batch.action_spaces[0])
            self.metadata = batch.metadata

    @property
    def pids(self) -> list[int]:
        """The workers' process ids, now."""
        return [process.pid for process in self.processes]

    @property
    def processes(self) -> list[Any]:
        """The workers, as multiprocessing's processes."""
        return self._engine.processes

    @property
    def waiting(self) -> bool:
        """Whether a step has begun and was not collected."""
        return self._step is not None

    def reset(self) -> VecEnvObs:
        """Reset every environment, and drop a step that was not collected."""
        resets = [
            {"seed": seed, **({"options": options} if options else {})}
            for seed, options in zip(self._seeds, self._options, strict=True)
        ]
        self._step = None
        observations = self._collect(self._begin(self._batch.command(_worker.RESET, resets)))[0]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        """Begin a step."""
        self._engine.idle_threads.before_step()
        self._step = self._begin(self._batch.step_command(actions, iter))
        self._engine.flush()

    def step_wait(self) -> VecEnvStepReturn:
        """Return the result of `step_async`."""
        self._require_open()
        if self._step is None:
            raise NoAsyncCallError("step_wait: no step_async() is pending", "step")
        observations, infos = self._collect(self._step)
        rows = self._batch.rows
        rewards = self._batch.rewards(self._step.rewards, range(self.num_envs))
        result = observations, rewards.copy(), rows.terminated | rows.truncated, infos
        self._step = None
        return result

    def close(self) -> None:
        """Close the environments, and end the workers."""
        self.closed, self._step = True, None
        self._engine.close(None)

    def get_images(self) -> Sequence[np.ndarray[Any, Any] | None]:
        """Return each environment's frame."""
        if self.render_mode == "rgb_array":
            return self.env_method("render")
        warnings.warn(
            f"images need render_mode 'rgb_array', not {self.render_mode!r}", stacklevel=2
        )
        return [None] * self.num_envs

    def has_attr(self, attr_name: str) -> bool:
        """Say whether every environment has the attribute, which need not pickle."""
        return all(self._apply(None, _calls.has_attr, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of these environments."""
        return self._apply(indices, _calls.get_attr, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute on the outermost wrapper of these environments."""
        self._apply(indices, _calls.set_outer_attr, attr_name, value, code=_worker.SET_ATTR)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        """Call a method of these environments."""
        return self._apply(indices, _calls.call_method, method_name, method_args, method_kwargs)

    def env_is_wrapped(
        self,
        wrapper_class: type[gymnasium.Wrapper[Any, Any, Any, Any]],
        indices: VecEnvIndices = None,
    ) -> list[bool]:
        """Say of each of these environments whether it has the wrapper."""
        return self._apply(indices, env_util.is_wrapped, wrapper_class)

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this VecEnv is closed")
        if not self._engine.is_running:
            self._engine.refuse()

    def _begin(self, command: Command) -> Task:
        self._require_open()
        task = Task(command)
        self._engine.post(task, supersede=True)
        return task

    def _collect(self, task: Task) -> tuple[VecEnvObs, list[dict[str, Any]]]:
        self._engine.wait(task)
        task.raise_first()
        infos, ids = [], range(self.num_envs)
        for index in ids:
            info, first = task.values.get(index) or ({"TimeLimit.truncated": False}, None)
            infos.append(info)
            if first is not None:
                self.reset_infos[index] = first
        batch = self._batch.observations(task.pickled, ids, np.ndarray.copy)
        return OrderedDict(batch) if isinstance(batch, dict) else batch, infos

    def _apply(self, indices: VecEnvIndices, *call: Any, code: int = _worker.APPLY) -> list[Any]:
        self._require_open()
        if isinstance(indices, np.integer):
            indices = int(indices)
        ids = []
        for index in map(operator.index, self._get_indices(indices)):
            if not -self.num_envs <= index < self.num_envs:
                raise IndexError(f"there is no environment {index} among {self.num_envs}")
            ids.append(index % self.num_envs)
        times = Counter(ids)
        calls = [[call] * count for count in times.values()]
        values = self._engine.run(self._batch.command(code, calls, list(times)))
        return [values[index].pop(0) for index in ids]


def _require_alike(kind: str, spaces: list[Any]) -> None:
    """`DummyVecEnv` takes spaces whose bounds differ, so only their shapes are compared."""
    shapes = [(tree.paths, [leaf.shape for leaf in own]) for tree, own in map(read_space, spaces)]
    for index, shape in enumerate(shapes):
        if dict(zip(*shape, strict=True)) != dict(zip(*shapes[0], strict=True)):
            raise RuntimeError(
                f"environment {index}'s {kind} space is {spaces[index]}, which differs in shape "
                f"from the first one's, {spaces[0]}"
            )
