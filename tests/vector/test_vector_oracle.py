"""`VectorEnv` returns what `SyncVectorEnv` does, alone and under Gymnasium's wrappers."""

import copy
from contextlib import closing, contextmanager
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import concatenate
from gymnasium.wrappers import vector as wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from vector_envs import DISABLED, INFOS, MODES, Random, assert_same

from shm_ring.vector import VectorEnv

BOX = spaces.Box(-1, 1, (2,))
LEAVES = [
    BOX,
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(-1, 1, (2, 0), np.float16),
    spaces.Box(0, 255, (90, 100, 3), np.uint8),
    spaces.Box(0, 1, (3,), bool),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 5]], np.int16),
    spaces.MultiBinary([2, 2]),
    spaces.Text(5),
    spaces.Sequence(BOX),
    spaces.Sequence(spaces.Discrete(3), stack=True),
    spaces.Graph(BOX, spaces.Discrete(3)),
    spaces.OneOf([BOX, spaces.Discrete(2)]),
]
SPACES = st.recursive(
    st.sampled_from(LEAVES).map(copy.deepcopy),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zab"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


def maker(*args):
    return lambda: Random(*copy.deepcopy(args))


@contextmanager
def pair(env_fns, workers=2, **options):
    with closing(VectorEnv(env_fns, workers=workers, **options)) as ours:
        yield ours, SyncVectorEnv(env_fns, **options)


def both(ours, theirs, call):
    result = call(theirs)
    assert_same(call(ours), result)
    return result


def play(ours, theirs, steps, seed=0):
    rng = np.random.default_rng(seed)
    both(ours, theirs, lambda envs: envs.reset(seed=seed, options={"level": 1}))
    theirs.action_space.seed(seed)
    for _ in range(steps):
        actions = theirs.action_space.sample()
        _, _, terminated, truncated, _ = both(ours, theirs, lambda envs, a=actions: envs.step(a))
        mask = rng.random(theirs.num_envs) < 0.1
        if theirs.metadata["autoreset_mode"] is DISABLED:
            mask |= terminated | truncated
        if mask.any():
            both(ours, theirs, lambda envs, m=mask: envs.reset(options={"reset_mask": m}))


@settings(max_examples=60)
@given(
    observation=SPACES,
    action=SPACES,
    mode=st.sampled_from(MODES),
    infos=st.lists(st.sampled_from(list(INFOS)), unique=True),
    count=st.integers(1, 5),
    workers=st.integers(1, 3),
    copies=st.booleans(),
    seed=st.integers(0, 99),
)
def test_every_value_is_the_same(observation, action, mode, infos, count, workers, copies, seed):
    env_fns = [maker(observation, action, infos)] * count
    with pair(env_fns, workers, autoreset_mode=mode, copy=copies) as (ours, theirs):
        assert len(ours.pids) == min(workers, count)
        for name in "single_observation_space", "single_action_space", "metadata", "render_mode":
            assert getattr(ours, name) == getattr(theirs, name)
        play(ours, theirs, 10, seed)


@given(observation=SPACES, action=SPACES, mode=st.sampled_from(MODES[:2]), data=st.data())
def test_send_and_recv_give_each_environment_its_own_steps(observation, action, mode, data):
    env_fns = [maker(observation, action, ["count", "nested"])] * 4
    with closing(VectorEnv(env_fns, workers=2, autoreset_mode=mode)) as ours:
        ours.reset(seed=0)
        singles = [SyncVectorEnv([env_fn], autoreset_mode=mode) for env_fn in env_fns]
        for seed, single in enumerate(singles):
            single.reset(seed=seed)
        action.seed(0)
        for _ in range(6):
            ids = data.draw(st.lists(st.integers(0, 3), min_size=1, unique=True))
            actions = {index: action.sample() for index in ids}
            ours.send(batch(action, actions.values()), ids)
            for _ in ids:
                *values, info = ours.recv(1)
                (index,) = info.pop("env_id")
                assert_same((*values, info), singles[index].step(batch(action, [actions[index]])))


def batch(space, items):
    items = list(items)
    return concatenate(space, items, gym.vector.utils.create_empty_array(space, len(items)))


@pytest.mark.parametrize(
    "actions",
    [
        np.full((3, 2), 0.1),
        np.full((3, 2), 7, np.longlong),
        np.full((3, 2), 0.1, ">f4"),
        np.full((3, 2), 0.1, np.float16),
        np.arange(6.0).reshape(2, 3).T,
        np.zeros((3, 5)),
        np.zeros(3, bool),
        np.array(["a", "bc", ""]),
        np.array([None, 1, "x"], object),
        [[0.1, 2], (3, 4), np.ones(2)],
        (1, 2.5, None),
        np.zeros((3, 30_000)),
    ],
    ids=lambda actions: f"{getattr(actions, 'dtype', '')}{type(actions).__name__}",
)
def test_an_action_arrives_as_it_was_given(actions):
    class Showing(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"action": f"{type(action)} {action!r}"}

    with pair([lambda: Showing(Random(BOX, BOX))] * 3) as (ours, theirs):
        both(ours, theirs, lambda envs: envs.reset(seed=1))
        both(ours, theirs, lambda envs: envs.step(actions))


def test_a_dict_actions_keys_are_in_the_same_order():
    action = spaces.Dict([("z", BOX), ("a", spaces.Dict(y=spaces.Discrete(3), b=BOX))])
    with pair([maker(action, action, ["count"])] * 3) as (ours, theirs):
        play(ours, theirs, 3)


def test_an_environment_may_keep_and_change_its_action():
    class Keeper(gym.Wrapper):
        def step(self, action):
            action += 1
            self.kept = [*getattr(self, "kept", []), action]
            return super().step(action)

    with closing(VectorEnv([lambda: Keeper(gym.make("Pendulum-v1"))])) as envs:
        envs.reset()
        for value in 0, 1:
            envs.step(np.full((1, 1), value, np.float32))
        assert envs.get_attr("kept") == ([1, 2],)


class Fixed(gym.Env):
    action_space, info = spaces.Discrete(2), None

    def __init__(self, space, observation):
        self.observation_space, self.observation = space, observation

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0, True, False, {}


BYTES = spaces.Box(0, 9, (2,), np.uint8)


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (BOX, np.array([0.1, 1e-60])),
        (BOX, [1, 2]),
        (BOX, np.array([True, False])),
        (BOX, np.arange(4, dtype=np.float32)[::2]),
        (BOX, np.zeros(1, np.float32)),
        (BOX, np.zeros((1, 2), np.float32)),
        (BOX, 0.0),
        (BOX, None),
        (BOX, ["a", "b"]),
        (BYTES, np.array([1, 255], np.uint16)),
        (BYTES, [1, 2]),
        (BYTES, np.zeros(2)),
        (spaces.Discrete(3), True),
        (spaces.Discrete(3), 1.0),
        (spaces.Dict(a=BOX, b=BOX), {"b": [1, 2], "a": [3, 4], "extra": 0}),
        (spaces.Dict(a=BOX, b=BOX), {"a": [3, 4]}),
        (spaces.Tuple([BOX, BOX]), [[1, 2], [3, 4]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_observation_is_cast_or_refused_alike(space, observation):
    env_fns = [partial(Fixed, space, observation)] * 2
    with pair(env_fns, autoreset_mode="SameStep") as (ours, theirs):
        try:
            expected = theirs.reset(), theirs.step([0, 0])
        except (TypeError, ValueError, KeyError) as error:
            with pytest.raises(type(error), match="environment 0"):
                ours.reset()
        else:
            assert_same((ours.reset(), ours.step([0, 0])), expected)


class Words(spaces.Space):
    def __eq__(self, other):
        return isinstance(other, Words)


class Joined(Words):
    pass


concatenate.register(Joined, lambda space, items, out: "+".join(items))


@pytest.mark.parametrize("space", [Words(), Joined()], ids=["plain", "registered"])
def test_a_custom_space_is_batched_by_its_own_rule(space):
    with pair([partial(Fixed, space, word) for word in "abc"]) as (ours, theirs):
        both(ours, theirs, lambda envs: envs.reset())


@pytest.mark.parametrize(
    "mode", ["different", (spaces.Box(-9, 9, (3, 2)), spaces.Box(-9, 9, (2,)))]
)
def test_observation_spaces_may_differ_in_their_bounds(mode):
    env_fns = [maker(spaces.Box(-bound, bound, (2,)), BOX) for bound in (1, 2, 3)]
    with pair(env_fns, observation_mode=mode) as (ours, theirs):
        assert ours.observation_space == theirs.observation_space
        play(ours, theirs, 3)


NUMBERS = [
    1,
    2**70,
    -0.0,
    True,
    np.bool_(1),
    np.float32(0.1),
    np.float64(0.1),
    np.uint8(3),
    np.half(1),
]


@given(
    data=st.data(), keys=st.lists(st.sampled_from(["a", "b", "_a", "final_obs", 7]), unique=True)
)
def test_infos_of_plain_numbers_are_batched_alike(data, keys):
    class Telling(Fixed):
        def reset(self, **arguments):
            return self.observation, self.info

    numbers = st.sampled_from(NUMBERS)
    with pair([partial(Telling, BOX, [0, 0])] * 3) as (ours, theirs):
        info = {key: data.draw(numbers) for key in keys}
        for last in info, dict(reversed(info.items())), {**info, "a": data.draw(numbers)}:
            for envs in ours, theirs:
                envs.set_attr("info", [info, info, last])
            try:
                expected = theirs.reset()
            except OverflowError:
                with pytest.raises(OverflowError, match="environment"):
                    ours.reset()
            else:
                assert_same(ours.reset(), expected)


def test_a_masked_reset_restores_rows_that_the_caller_changed():
    with pair([maker(BOX, BOX)] * 3, copy=False) as (ours, theirs):
        for envs in ours, theirs:
            envs.reset(seed=[4, 2, 0])[0][...] = 9
        mask = np.array([True, False, False])
        both(ours, theirs, lambda envs: envs.reset(options={"reset_mask": mask}))


def test_calls_and_attributes():
    with pair([maker(BOX, BOX)] * 3) as (ours, theirs):
        both(ours, theirs, lambda envs: envs.reset(seed=5))
        both(ours, theirs, lambda envs: envs.render())
        both(ours, theirs, lambda envs: envs.np_random_seed)
        both(ours, theirs, lambda envs: [rng.bit_generator.state for rng in envs.np_random])
        for values in {"count"}, [(), ("text",), ("flag",)]:
            both(ours, theirs, lambda envs, values=values: envs.set_attr("infos", values))
            both(ours, theirs, lambda envs: envs.get_attr("infos"))
            both(ours, theirs, lambda envs: envs.call("draw", extra=1))


WRAPPERS = {
    "statistics": wrappers.RecordEpisodeStatistics,
    "normalize": lambda envs: wrappers.NormalizeReward(wrappers.NormalizeObservation(envs)),
    "list": lambda envs: wrappers.DictInfoToList(wrappers.ClipReward(envs, -1, 0)),
    "action": lambda envs: wrappers.ClipAction(wrappers.RescaleAction(envs, -1, 1)),
    "observation": lambda envs: wrappers.DtypeObservation(
        wrappers.FlattenObservation(envs), np.float64
    ),
}


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", WRAPPERS)
def test_gymnasiums_wrappers_work_on_top(name):
    with pair([partial(gym.make, "Pendulum-v1", max_episode_steps=4)] * 3) as plain:
        ours, theirs = map(WRAPPERS[name], plain)
        both(ours, theirs, lambda envs: envs.reset(seed=3))
        for actions in np.random.default_rng(0).normal(size=(12, 3, 1)).astype(np.float32):
            results = ours.step(actions), theirs.step(actions)
            for *_, info in results:
                if "episode" in info:
                    del info["episode"]["t"]
            assert_same(*results)
