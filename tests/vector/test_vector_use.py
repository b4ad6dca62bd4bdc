"""`VectorEnv`'s arguments, the order of its calls, and `send` with `recv`."""

import dataclasses
import inspect
import sys
import textwrap
import threading
import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import threadpoolctl
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from vector_envs import END, RAISE, SLOW, Picky, Random, Scripted, scripted

import shm_ring
from shm_ring.vector import VectorEnv

from support import PATIENCE, python, run, running, succeeds

BOX = spaces.Box(-1, 1, (2,))


@pytest.fixture
def envs(tmp_path):
    with closing(VectorEnv(scripted(4, tmp_path), workers=2)) as envs:
        envs.reset()
        yield envs


def test_it_has_the_arguments_and_methods_of_async_vector_env(envs):
    theirs = list(inspect.signature(gym.vector.AsyncVectorEnv.__init__).parameters)
    assert list(inspect.signature(VectorEnv.__init__).parameters)[: len(theirs)] == theirs
    assert isinstance(envs, gym.vector.VectorEnv)
    with closing(gym.vector.AsyncVectorEnv(scripted(1))) as other:
        lacking = {name for name in dir(other) if name[0] != "_" and not hasattr(envs, name)}
    assert lacking == {"parent_pipes", "error_queue"}


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"env_fns": []}, ValueError, "empty"),
        ({"env_fns": [Scripted()]}, TypeError, r"env_fns\[0\]"),
        ({"worker": print}, ValueError, "workers="),
        ({"workers": 0}, ValueError, "workers"),
        ({"workers": 1.5}, TypeError, "workers"),
        ({"max_concurrency": 0}, ValueError, "max_concurrency"),
        ({"observation_mode": "other"}, ValueError, "observation_mode"),
        ({"observation_mode": (1, 2)}, TypeError, "observation_mode"),
        ({"autoreset_mode": "never"}, ValueError, "never"),
        ({"context": "thread"}, ValueError, "thread"),
        ({"env_fns": [Scripted, partial(Random, BOX, BOX)]}, RuntimeError, "1's observation"),
        (
            {"env_fns": [Scripted, partial(Random, Scripted.observation_space, BOX)]},
            RuntimeError,
            "1's action",
        ),
        ({"observation_mode": (BOX, BOX)}, RuntimeError, "0's observation"),
    ],
)
def test_a_bad_argument_is_named(options, kind, text):
    with pytest.raises(kind, match=text):
        VectorEnv(**{"env_fns": scripted(2), **options})


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda envs: envs.step([0] * 3), ValueError),
        (lambda envs: envs.step(np.zeros(5, int)), ValueError),
        (lambda envs: envs.step(0), TypeError),
        (lambda envs: envs.step([0, 0, 0, threading.Lock()]), TypeError),
        (lambda envs: envs.reset(seed=[1]), ValueError),
        (lambda envs: envs.reset(options={"reset_mask": [True] * 4}), TypeError),
        (lambda envs: envs.reset(options={"reset_mask": np.ones(4)}), TypeError),
        (lambda envs: envs.reset(options={"reset_mask": np.ones(3, bool)}), ValueError),
        (lambda envs: envs.reset(options={"reset_mask": np.zeros(4, bool)}), ValueError),
        (lambda envs: envs.set_attr("number", [1]), ValueError),
        (lambda envs: envs.get_attr("absent"), AttributeError),
        (lambda envs: envs.call("obey", RAISE), Picky),
        (lambda envs: envs.call("run", lambda env: threading.Lock()), TypeError),
        (lambda envs: envs.call("step", 0), ValueError),
        (lambda envs: envs.step_wait(), NoAsyncCallError),
        (lambda envs: envs.reset_wait(), NoAsyncCallError),
        (lambda envs: envs.call_wait(), NoAsyncCallError),
        (lambda envs: envs.recv(), NoAsyncCallError),
        (lambda envs: envs.recv(1), ValueError),
        (lambda envs: envs.send([0], [4]), ValueError),
        (lambda envs: envs.send([0], [-1]), ValueError),
        (lambda envs: envs.send([0, 0], [1, 1]), ValueError),
        (lambda envs: envs.send([0, 0], [1]), ValueError),
        (lambda envs: envs.send([0] * 4, [True] * 4), TypeError),
    ],
)
def test_a_bad_call_changes_nothing(envs, call, kind):
    with pytest.raises(kind):
        call(envs)
    assert envs.step([5] * 4)[0].tolist() == [[number, 1, 5] for number in range(4)]


@pytest.mark.parametrize("first", ["step", "reset", "call", "send"])
def test_one_call_at_a_time(envs, first):
    begin = {
        "step": partial(envs.step_async, [0] * 4),
        "reset": envs.reset_async,
        "call": partial(envs.call_async, "number"),
        "send": partial(envs.send, [0] * 4),
    }
    begin[first]()
    for second in *begin.values(), partial(envs.set_attr, "x", 1), partial(envs.step, [0] * 4):
        with pytest.raises(AlreadyPendingCallError) as caught:
            second()
        assert caught.value.name == first
    (envs.recv if first == "send" else getattr(envs, f"{first}_wait"))()
    envs.reset()


@pytest.mark.parametrize("copy", [True, False])
def test_closing(copy, tmp_path):
    envs = VectorEnv(scripted(3, tmp_path), copy=copy, workers=2)
    first, _ = envs.reset()
    second = envs.step([5, 6, 7])[0]
    assert np.shares_memory(first, second) != copy
    envs.step_async([5, 6, 7])
    envs.close()
    envs.close()
    assert envs.closed and len(list(tmp_path.glob("closed *"))) == 3
    assert [process.exitcode for process in envs.processes] == [0, 0]
    second += 1
    assert second[:, 2].tolist() == [6, 7, 8]
    for call in envs.reset, envs.step_wait, envs.recv, envs.render, partial(envs.send, [0] * 3):
        with pytest.raises(ClosedEnvironmentError):
            call()


def test_dropping_it_closes_the_environments(tmp_path):
    VectorEnv(scripted(2, tmp_path))
    assert len(list(tmp_path.glob("closed *"))) == 2


def test_a_forked_child_can_neither_use_nor_end_it(envs):
    def child():
        with pytest.raises(shm_ring.Misuse):
            envs.reset()
        envs.close()

    with running(child) as process:
        assert succeeds(process)
    envs.step([0] * 4)


def test_it_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(VectorEnv(scripted(2))))
    thread.start()
    thread.join()
    with closing(made[0]) as envs:
        assert envs.reset()[0].shape == (2, 3)


def test_local_classes_keep_their_identity(context):
    @dataclasses.dataclass
    class Note:
        text: str

    class Local(Exception):
        pass

    class Noting(Scripted):
        def step(self, action):
            if action:
                raise Local("no")
            return *super().step(action)[:4], {"note": Note("hello")}

    with closing(VectorEnv([lambda: Noting()], context=context.get_start_method())) as envs:
        envs.reset()
        assert envs.step([0])[4]["note"][0] == Note("hello")
        assert envs.call("run", lambda env, note=Note: note.__name__) == ("Note",)
        with pytest.raises(Local):
            envs.step([1])


def test_neighbours_in_a_worker_get_their_own_copies():
    class Popping(Scripted):
        def reset(self, *, seed=None, options=None):
            self.seen["levels"].append(options.pop("level"))
            return super().reset()

    with closing(VectorEnv([Popping] * 2, workers=1)) as envs:
        assert envs.observations.shape == (2, 3)
        envs.set_attr("seen", {"levels": []})
        envs.reset(options={"level": 3})
        assert envs.get_attr("seen") == ({"levels": [3]},) * 2


def test_a_scripts_class_is_the_one_that_a_spawned_worker_imported(tmp_path):
    script = """
        import enum, gymnasium as gym
        from shm_ring.vector import VectorEnv

        class Level(enum.Enum):
            HARD = 1

        class Mine(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(2)
            def is_hard(self, level): return level is Level.HARD

        gym.register("Mine-v0", Mine)
        if __name__ == "__main__":
            envs = VectorEnv([lambda: gym.make("Mine-v0")], context="spawn")
            print(*envs.call("is_hard", Level.HARD))
    """
    (path := tmp_path / "script.py").write_text(textwrap.dedent(script))
    assert run([sys.executable, path]).stdout == "True\n"


def test_workers_use_one_thread_each(monkeypatch):
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    with closing(VectorEnv(scripted(1))) as envs:
        (pools,) = envs.call("run", lambda env: threadpoolctl.threadpool_info())
    assert {pool["num_threads"] for pool in pools} == {1}


def test_max_concurrency_limits_the_workers_that_run():
    class Timed(Scripted):
        def step(self, action):
            began = time.monotonic()
            time.sleep(0.01)
            return *super().step(action)[:4], {"span": np.array([began, time.monotonic()])}

    with closing(VectorEnv([Timed] * 5, workers=5, max_concurrency=2)) as envs:
        envs.reset()
        for _ in range(3):
            began, ended = envs.step([0] * 5)[4]["span"].T
            assert max(np.sum((began <= moment) & (moment < ended)) for moment in began) <= 2


def test_a_slow_environment_holds_up_only_its_worker(envs, tmp_path):
    envs.send([7, SLOW, 9], [3, 0, 2])
    obs, rewards, _, _, info = envs.recv(2, timeout=PATIENCE)
    assert obs.tolist() == [[2, 1, 9], [3, 1, 7]] and rewards.shape == (2,)
    assert info["env_id"].tolist() == [2, 3]
    envs.send(np.array([END]), np.array([3]))
    with pytest.raises(shm_ring.Timeout, match=r"no answer from environments? 0"):
        envs.recv(timeout=0.05)
    with pytest.raises(AlreadyPendingCallError, match="environment 0"):
        envs.send([1, 1], [0, 1])
    with pytest.raises(ValueError, match="asked for 3"):
        envs.recv(3)
    (tmp_path / "go").touch()
    assert envs.get_attr("steps") == (1, 0, 1, 2)
    _, _, terminated, _, info = envs.recv()
    assert info["env_id"].tolist() == [0, 3] and terminated.tolist() == [False, True]


def test_none_starves(envs):
    envs.send([0] * 4)
    seen, deadline = np.zeros(4, int), time.monotonic() + PATIENCE
    while seen.min() < 20:
        assert time.monotonic() < deadline
        obs, *_, info = envs.recv(1)
        seen[info["env_id"]] += 1
        assert obs[0, 1] == seen[info["env_id"][0]]
        envs.send([0], info["env_id"])


def test_more_sends_than_a_ring_holds():
    space = spaces.Box(0, 1, (3000,))
    env_fns = [partial(Random, BOX, space, ["count"])] * 40
    with closing(VectorEnv(env_fns, workers=1)) as envs:
        envs.reset()
        for index in range(40):
            envs.send(np.full((1, 3000), index, np.float32), [index])
        assert [action[0][0] for action in envs.recv()[4]["action"]] == list(range(40))


def test_large_messages_both_ways(envs):
    for size in 20_000, 5_000_000, 5_000_001:
        envs.set_attr("load", bytes(size))
        assert [len(load) for load in envs.get_attr("load")] == [size] * 4


class Echo(Scripted):
    """Returns what its attributes say."""

    observation, reward, info = np.zeros(3), 0.0, {}

    def step(self, action):
        return self.observation, self.reward, action == END, False, self.info


def test_rewards_that_are_arrays():
    with closing(VectorEnv([Echo] * 3, workers=2)) as envs:
        envs.reset()
        envs.set_attr("reward", [[1, 2], (3, 4), np.array([5, 6], np.float32)])
        assert envs.step([END, 0, 0])[1].tolist() == [[1, 2], [3, 4], [5, 6]]
        assert envs.step([0, END, 0])[1].tolist() == [[0, 0], [3, 4], [5, 6]]
        envs.send([0], [1])
        assert envs.recv()[1].tolist() == [[0, 0]]
        envs.set_attr("reward", [[1, 2], [3, 4], 5])
        with pytest.raises(ValueError, match=r"shape \(2,\), got \(\) \(in environment 2"):
            envs.step([0] * 3)


@pytest.mark.parametrize(
    ("dtype", "fits", "too_large"), [("int8", 127, 128), ("float16", 0.1, 1e5)]
)
def test_an_observation_that_its_dtype_cannot_hold_is_refused(dtype, fits, too_large):
    class Narrow(Echo):
        observation_space = spaces.Box(0, 100, (3,), dtype)

    with closing(VectorEnv([Narrow])) as envs:
        envs.set_attr("observation", np.full(3, fits))
        assert envs.step([0])[0][0, 0] == np.array(fits, dtype)
        envs.set_attr("observation", np.full(3, too_large))
        with pytest.raises(ValueError, match=f"{dtype}, cannot hold"):
            envs.step([0])


def test_recv_drops_only_the_steps_that_do_not_batch():
    with closing(VectorEnv([Echo] * 5, workers=2)) as envs:
        envs.reset()
        envs.set_attr("info", [{"x": value} for value in (1.0, "one", 2.0, 3.0, [4, 5])])
        envs.send([0] * 5)
        for index in 1, 4:
            with pytest.raises(ValueError, match=f"environment {index}"):
                envs.recv()
        info = envs.recv()[4]
        assert info["env_id"].tolist() == [0, 2, 3] and info["x"].tolist() == [1, 2, 3]


def test_a_local_class_is_never_taken_for_its_namesake(context):
    def level(number):
        class Level:
            value = number

        return Level

    first = level(1)
    with closing(VectorEnv([lambda: Echo(first)], context=context.get_start_method())) as envs:
        for kind in level(2), first, level(3):
            envs.set_attr("level", kind())
            assert envs.call("run", lambda env: env.level.value) == (kind.value,)
            assert type(envs.get_attr("level")[0]) is kind


def test_importing_it_imports_no_torch():
    run(
        python("import sys, shm_ring; shm_ring.vector.VectorEnv; assert 'torch' not in sys.modules")
    )
