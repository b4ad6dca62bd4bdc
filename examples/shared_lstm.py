"""One multi-layer `nn.LSTM` for several actors, which a learner trains in place while they use it.

    python examples/shared_lstm.py --actors 4 --envs 8 --layers 2 --unrolls 50

The LSTM sees where a CartPole's cart and pole are, and estimates how fast they move. Actors call it
one step at a time, as they would any `nn.LSTM`, and send unrolls to the learner. Nothing sends
weights back: the actors' own error falls as the learner's optimizer steps.
"""

import argparse
import multiprocessing
import sys
import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import shm_ring

POSITIONS, VELOCITIES = [0, 2], [1, 3]  # in CartPole's observation
SCALE = 20.0  # positions are small numbers


class Estimator(nn.Module):
    def __init__(self, layers: int, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(len(POSITIONS), hidden, layers)
        self.head = nn.Linear(hidden, len(VELOCITIES))

    def forward(self, positions: Tensor, first: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Take one step. `first` marks the environments whose episodes begin with it."""
        state = tuple(part * ~first[None, :, None] for part in state)
        output, state = self.lstm(SCALE * positions[None], state)
        return self.head(output[0]), state


def unroll_error(model: Estimator, obs: Tensor, first: Tensor, state: Any) -> tuple[Tensor, Any]:
    estimates = []
    for step_obs, step_first in zip(obs, first, strict=True):
        estimate, state = model(step_obs[:, POSITIONS], step_first, state)
        estimates.append(estimate)
    return (torch.stack(estimates) - obs[..., VELOCITIES]).square().mean(), state


@torch.no_grad()
def act(model: Estimator, unrolls: Any, args: argparse.Namespace, index: int) -> None:
    rng = np.random.default_rng([args.seed, index])
    envs = gym.make_vec("CartPole-v1", args.envs)
    envs.reset(seed=args.seed * args.actors + index)
    state = (torch.zeros(args.layers, args.envs, args.hidden),) * 2
    for _ in range(args.unrolls):
        steps = [envs.step(rng.integers(2, size=args.envs)) for _ in range(args.steps)]
        obs = torch.tensor(np.array([step[0] for step in steps]))
        first = torch.tensor(np.array([step[1] == 0 for step in steps]))  # a reset pays nothing
        error, next_state = unroll_error(model, obs, first, state)
        unrolls.put((obs, first, state, float(error)))
        state = next_state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--envs", type=int, default=8, help="per actor")
    parser.add_argument("--unrolls", type=int, default=50, help="per actor")
    parser.add_argument("--steps", type=int, default=16, help="in an unroll")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--hidden", type=int, default=32)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    model = shm_ring.share(Estimator(args.layers, args.hidden), device=args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    unrolls: shm_ring.Queue[Any] = shm_ring.Queue(args.actors)
    for index in range(args.actors):
        multiprocessing.Process(target=act, args=(model, unrolls, args, index), daemon=True).start()

    errors, began = [], time.perf_counter()
    for update in range(1, args.actors * args.unrolls + 1):
        obs, first, state, error = unrolls.get(timeout=120)
        optimizer.zero_grad()
        unroll_error(model, obs, first, state)[0].backward()
        optimizer.step()
        errors.append(error)
        if update % 20 == 0:
            print(f"update {update:4}  the actors' error {np.mean(errors[-20:]):.4f}", flush=True)
    seconds, stats = time.perf_counter() - began, shm_ring.stats(model)

    before, after = np.mean(errors[:10]), np.mean(errors[-10:])
    print(f"{len(errors) * args.steps * args.envs / seconds:,.0f} steps/s, training included")
    print(
        f"{stats['requests']:,} calls were served; the error went from {before:.4f} to {after:.4f}"
    )
    if after >= before:
        sys.exit("the actors' error did not fall")


if __name__ == "__main__":
    main()
