"""A MuZero-style tree search, whose actors get `client.methods` in place of their network.

    python examples/tree_search.py --actors 8 --moves 40

`search` and `play` know nothing of shm_ring: they call a network's two methods. The program plays
each game twice, with the network itself and served, and compares the searches. The network is
untrained.
"""

import argparse
import dataclasses
import math
import multiprocessing
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np

from shm_ring import Args, serve

HIDDEN, ACTIONS, DISCOUNT = 64, 2, 0.97


class Network:
    """Each method takes one position, or a batch of them."""

    def __init__(self, seed: int) -> None:
        random = np.random.default_rng(seed)
        shapes = (4, HIDDEN), (HIDDEN, HIDDEN), (ACTIONS, HIDDEN), (HIDDEN, 2 + ACTIONS)
        self.encode, self.step, self.embed, self.heads = (
            random.normal(size=shape) / math.sqrt(shape[0]) for shape in shapes
        )

    def represent(self, obs: Any) -> dict[str, Any]:
        return self.predict(np.tanh(obs @ self.encode))

    def expand(self, hidden: Any, action: Any) -> dict[str, Any]:
        return self.predict(np.tanh(hidden @ self.step + self.embed[action]))

    def predict(self, hidden: Any) -> dict[str, Any]:
        heads = hidden @ self.heads
        odds = np.exp(heads[..., 2:])
        priors = odds / odds.sum(-1, keepdims=True)
        return {"hidden": hidden, "value": heads[..., 0], "reward": heads[..., 1], "priors": priors}


@dataclasses.dataclass
class Node:
    prediction: dict[str, Any]
    children: dict[int, "Node"] = dataclasses.field(default_factory=dict)
    visits: int = 0
    total: float = 0.0

    def score(self, action: int) -> float:
        child = self.children.get(action)
        worth, visits = (child.total / child.visits, child.visits) if child else (0.0, 0)
        return worth + self.prediction["priors"][action] * math.sqrt(self.visits + 1) / (1 + visits)


def search(network: Any, obs: Any, simulations: int) -> list[int]:
    """Return how often each action was tried at the root."""
    root = Node(network.represent(obs))
    for _ in range(simulations):
        path = [root]
        while (action := max(range(ACTIONS), key=path[-1].score)) in path[-1].children:
            path.append(path[-1].children[action])
        leaf = Node(network.expand(path[-1].prediction["hidden"], action))
        path[-1].children[action] = leaf
        value = leaf.prediction["value"]
        for node in reversed([*path, leaf]):
            value = node.prediction["reward"] + DISCOUNT * value
            node.visits, node.total = node.visits + 1, node.total + value
    return [root.children[a].visits if a in root.children else 0 for a in range(ACTIONS)]


def play(network: Any, seed: int, moves: int, simulations: int) -> list[list[int]]:
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=seed)
    searches = []
    for _ in range(moves):
        searches.append(search(network, obs, simulations))
        obs, _, terminated, truncated, _ = env.step(np.argmax(searches[-1]))
        if terminated or truncated:
            obs, _ = env.reset()
    return searches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=8)
    parser.add_argument("--moves", type=int, default=40, help="per actor")
    parser.add_argument("--simulations", type=int, default=25, help="per move")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    network = Network(args.seed)
    games = [(args.seed + i, args.moves, args.simulations) for i in range(args.actors)]
    methods = {"represent": np.zeros(4, np.float32), "expand": Args(np.zeros(HIDDEN), 0)}
    with (
        serve(network, methods=methods, backend="numpy") as server,
        multiprocessing.get_context("spawn").Pool(args.actors) as pool,
    ):
        began = time.perf_counter()
        served = pool.starmap(play, [(server.client().methods, *game) for game in games])
        seconds, stats = time.perf_counter() - began, server.stats()

    if served != [play(network, *game) for game in games]:
        sys.exit("a served search differs from the network's own")
    print(f"{args.actors * args.moves:,} searches equal the network's own")
    print(f"{stats['requests']:,} calls, in batches of {stats['mean_batch']:.1f} on average")
    print(f"{stats['requests'] / seconds:,.0f} steps/s, the actors' start-up included")


if __name__ == "__main__":
    main()
