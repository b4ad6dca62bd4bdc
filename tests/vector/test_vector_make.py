"""`make_vec` against Gymnasium's."""

from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

from shm_ring.vector import VectorEnv, make_vec


def test_it_gives_what_gymnasiums_does_and_its_spec_makes_it_again():
    options = {
        "wrappers": [gym.wrappers.TimeAwareObservation],
        "vector_kwargs": {"autoreset_mode": "SameStep"},
        "max_episode_steps": 3,
    }
    with (
        closing(gym.make_vec("CartPole-v1", 3, "sync", **options)) as theirs,
        closing(make_vec("CartPole-v1", 3, "sync", **options)) as ours,
        closing(make_vec(ours.spec)) as again,
    ):
        assert type(ours) is VectorEnv
        assert ours.spec.kwargs == theirs.spec.kwargs | {"vectorization_mode": "async"}
        runs = []
        for envs in theirs, ours, again:
            envs.reset(seed=1)
            runs.append([envs.step(np.ones(3, int))[:4] for _ in range(5)])
        np.testing.assert_equal(runs[1], runs[0])
        np.testing.assert_equal(runs[2], runs[0])


def test_bad_arguments_are_refused_before_a_worker_starts():
    with pytest.raises(gym.error.NameNotFound):
        make_vec("CartPoll-v1", 2)
    with pytest.raises(ValueError, match="num_envs"):
        make_vec("CartPole-v1", 0)
    with pytest.raises(ValueError, match="fastest"):
        make_vec("CartPole-v1", 2, "fastest")
