"""PPO on CartPole, with the usual single loop over a vector environment.

    python examples/ppo_vector.py [--envs 16] [--device cuda]

Only the line that makes `envs` is particular to shm_ring. With `device=` it returns tensors, so the
loop converts nothing. It stops when the last 100 episodes average 475 steps.
"""

import argparse
import time
from collections import deque

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from shm_ring.vector import VectorEnv

HORIZON, EPOCHS, MINIBATCHES = 64, 8, 4
GAMMA, LAMBDA, CLIP = 0.98, 0.8, 0.2


def make_env():
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def collect(envs, obs, actor, critic, returns):
    """Return the next observation, and one rollout with its advantages and value targets."""
    rollout = []
    for _ in range(HORIZON):
        policy = Categorical(logits=actor(obs), validate_args=False)
        action = policy.sample()
        following, reward, terminated, truncated, info = envs.step(action)
        reached = following.clone()  # an episode that ended has been reset already
        for index in np.flatnonzero(info.get("_final_obs", ())):
            reached[index] = torch.from_numpy(info["final_obs"][index])
            returns.append(info["final_info"]["episode"]["r"][index])
        rollout.append(
            (obs, action, policy.log_prob(action), reward, reached, terminated, truncated)
        )
        obs = following

    seen, action, log_prob, reward, reached, terminated, truncated = map(
        torch.stack, zip(*rollout, strict=True)
    )
    value = critic(seen)[..., 0]
    advantage = reward.float() + GAMMA * critic(reached)[..., 0] * ~terminated - value
    for t in reversed(range(HORIZON - 1)):
        advantage[t] += GAMMA * LAMBDA * advantage[t + 1] * ~(terminated[t] | truncated[t])
    batch = seen, action, log_prob, advantage, advantage + value
    return obs, [part.flatten(0, 1) for part in batch]


def improve(batch, actor, critic, optimizer):
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(batch[0])).chunk(MINIBATCHES):
            obs, action, old_log_prob, advantage, target = (part[rows] for part in batch)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = (Categorical(logits=actor(obs)).log_prob(action) - old_log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = 0.5 * (critic(obs)[:, 0] - target).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--envs", type=int, default=16)
    parser.add_argument("--max-steps", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    envs = VectorEnv([make_env] * args.envs, autoreset_mode="SameStep", device=args.device)

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # leave the cores to the environments
    actor, critic = network(2).to(args.device), network(1).to(args.device)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 1e-3)
    returns, steps, began = deque([0.0], maxlen=100), 0, time.monotonic()
    obs, _ = envs.reset(seed=args.seed)
    while np.mean(returns) < 475 and steps < args.max_steps:
        obs, batch = collect(envs, obs, actor, critic, returns)
        improve(batch, actor, critic, optimizer)
        steps += len(batch[0])
        if steps // len(batch[0]) % 10 == 0:
            rate = steps / (time.monotonic() - began)
            print(f"{steps:,} steps, mean return {np.mean(returns):.0f}, {rate:,.0f} steps/s")
    envs.close()
    outcome = "solved" if np.mean(returns) >= 475 else "stopped"
    print(f"{outcome} after {steps} steps: mean return {np.mean(returns):.0f}")


if __name__ == "__main__":
    main()
