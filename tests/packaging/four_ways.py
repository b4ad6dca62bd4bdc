"""A user's program that takes each of the four ways in. It passes `mypy --strict`."""

import multiprocessing

import gymnasium as gym
import numpy as np

import shm_ring
from shm_ring import Producer, Queue, Ring
from shm_ring.vector import VectorEnv


def square(tasks: Queue[int], out: Producer[int]) -> None:
    with out:
        out.put(tasks.get() ** 2)


def main() -> None:
    tasks: Queue[int] = Queue()
    ring: Ring[int]
    with Ring(object) as ring:
        worker = multiprocessing.get_context("spawn").Process(
            target=square, args=(tasks, ring.producer())
        )
        worker.start()
        tasks.put(7)
        results: list[int] = list(ring.consumer(expect=1))
        worker.join()
    assert results == [49]

    envs = VectorEnv([lambda: gym.make("CartPole-v1")] * 4)
    obs, _ = envs.reset(seed=0)
    with shm_ring.serve(
        lambda batch: (batch[:, 2] > 0).astype(np.int64), example=obs[0], rows=4, backend="numpy"
    ) as server:
        policy = server.client()
        for _ in range(20):
            obs, *_ = envs.step(policy(obs))
        assert server.stats()["rows"] == 80
    envs.close()
    print("all four ways work")


if __name__ == "__main__":
    main()
