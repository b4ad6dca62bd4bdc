"""CMA-ES over many small controllers, on top of one shared encoder and LSTM.

    python examples/cma_controllers.py --workers 8 --population 32 --generations 20

The task is CartPole with its velocities hidden, so a controller has to use the LSTM's memory. The
encoder and the LSTM are fixed (random here; load a trained world model in their place). Each task
has its own controller and its own state, and the tasks' calls of the world model share batches.
"""

import argparse
import functools
import sys
import time
from typing import Any

import cma  # type: ignore[import-untyped]
import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import shm_ring

VISIBLE = [0, 2]  # the cart's position and the pole's angle
SCALE = np.array([1.0, 20.0], np.float32)  # brings both to about the same range


class WorldModel(nn.Module):
    def __init__(self, latent: int, hidden: int) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(len(VISIBLE), latent, bias=False), nn.Tanh())
        self.memory = nn.LSTMCell(latent, hidden, bias=False)

    def forward(self, obs: Tensor, state: Any) -> tuple[Tensor, Any]:
        z = self.encoder(obs)
        h, c = self.memory(z, state)
        return torch.cat([z, 10 * h], dim=1), (h, c)  # a random LSTM's output is small


@torch.no_grad()
def evaluate(world: WorldModel, max_steps: int, seed: int, controller: Any) -> int:
    """Return the steps that a controller lasts."""
    env = gym.make("CartPole-v1", max_episode_steps=max_steps)
    obs, _ = env.reset(seed=seed)
    steps, state, done = 0, None, False
    while not done:
        features, state = world(torch.from_numpy(obs[VISIBLE] * SCALE)[None], state)
        obs, _, terminated, truncated, _ = env.step(int(features[0].numpy() @ controller > 0))
        steps, done = steps + 1, terminated or truncated
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--population", type=int, default=32)
    parser.add_argument("--generations", type=int, default=20)
    parser.add_argument("--max-steps", type=int, default=500, help="in an episode")
    parser.add_argument("--latent", type=int, default=4)
    parser.add_argument("--hidden", type=int, default=8)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.generations < 2:
        parser.error("it takes two generations to see fitness improve")

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    world = shm_ring.share(WorldModel(args.latent, args.hidden), device=args.device)
    options = {"popsize": args.population, "seed": args.seed + 1, "verbose": -9}  # 0 is no seed
    strategy = cma.CMAEvolutionStrategy(np.zeros(args.latent + args.hidden), 1.0, options)

    with shm_ring.get_context().Pool(args.workers) as pool:
        means, steps, began = [], 0, time.perf_counter()
        for generation in range(args.generations):
            candidates = strategy.ask()
            episode_seed = args.seed * args.generations + generation
            task = functools.partial(evaluate, world, args.max_steps, episode_seed)
            fitness = np.array(pool.map(task, candidates))
            strategy.tell(candidates, (-1.0 * fitness).tolist())  # it minimises
            means.append(fitness.mean())
            steps += fitness.sum()
            progress = f"mean fitness {fitness.mean():5.1f}  best {fitness.max():3}"
            print(f"generation {generation:3}  {progress}", flush=True)
        seconds, stats = time.perf_counter() - began, shm_ring.stats(world)

    print(f"{steps / seconds:,.0f} steps/s, in batches of up to {max(stats['batch_sizes'])}")
    if means[-1] <= means[0]:
        sys.exit(f"mean fitness did not improve: from {means[0]:.1f} to {means[-1]:.1f}")
    print(f"mean fitness improved from {means[0]:.1f} to {means[-1]:.1f}")


if __name__ == "__main__":
    main()
