"""Programs that were written for `share_memory()`. Each gets that line's replacement as `share`.

`run` maps a function over arguments in other processes. Each returns its results and its models.
"""

import copy
import functools
import time

import numpy as np
import torch
from sharing_support import mlp, noise
from torch import nn
from torch.nn import functional as F

STEPS = 40


def watch_the_learner(model, turn, index):
    """Infer until each of the learner's steps has been seen."""
    seen = []
    with torch.no_grad():
        for step in range(3):
            while turn[0] < step:
                model(noise(1, 4))
            seen.append(model(noise(1, 4, seed=index)))
            turn[1 + index] = step + 1
    return seen


def learn(model, turn):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in 1, 2:
        while turn[1:].min() < step:
            time.sleep(0.005)
        optimizer.zero_grad()
        model(noise(8, 4)).square().mean().backward()
        optimizer.step()
        turn[0] = step


def learner_and_actors(share, run):
    model, turn = share(mlp()), torch.zeros(3).share_memory_()
    watch = functools.partial(watch_the_learner, model, turn)
    return run(watch, range(2), meanwhile=lambda: learn(model, turn)), [model]


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.mean, self.log_std = nn.Conv2d(1, 2, 3), nn.Linear(8, 3), nn.Linear(8, 3)

    def encode(self, image):
        hidden = F.relu(self.conv(image)).view(image.size(0), -1)
        return self.mean(hidden), self.log_std(hidden)


@torch.no_grad()
def rollout(vae, rnn, theta):
    controller = nn.Linear(3 + 5, 1)
    nn.utils.vector_to_parameters(torch.tensor(theta, dtype=torch.float32), controller.parameters())
    state, total = (torch.zeros(1, 1, 5), torch.zeros(1, 1, 5)), 0.0
    for step in range(STEPS):
        z, _ = vae.encode(noise(1, 1, 4, 4, seed=step))
        action = controller(torch.cat([z, state[0][0]], 1)).tanh()
        _, state = rnn(torch.cat([z, action], 1)[None], state)
        total += (action.item() - 0.5) ** 2
    return total


def evolution(share, run):
    import cma

    vae, rnn = share(Vae()), share(nn.LSTM(4, 5))
    strategy = cma.CMAEvolutionStrategy(np.zeros(9), 0.5, {"popsize": 4, "seed": 1, "verbose": -9})
    history = []
    for _ in range(2):
        candidates = strategy.ask()
        history.append(run(functools.partial(rollout, vae, rnn), candidates))
        strategy.tell(candidates, history[-1])
    return history, [vae, rnn]


def work_in_role(trained, fixed, role):
    x = noise(1, 4)
    with torch.no_grad():
        inferred = [fixed(noise(1, 4, seed=step)) for step in range(STEPS)]
    if role == "train":
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            trained(x).sum().backward()
            optimizer.step()
        return inferred
    return inferred, torch.autograd.functional.hessian(lambda x: fixed(x).square().sum(), x)


def hogwild_and_hessians(share, run):
    trained, fixed = share(mlp()), share(mlp())
    results = run(functools.partial(work_in_role, trained, fixed), ["train", "hessian"])
    return (results, dict(trained.state_dict())), [fixed]


@torch.no_grad()
def follow(table, index):
    table.weight[index] = index + 1
    return [table(torch.tensor([index, 1000 + step])) for step in range(STEPS)]


def embedding_table(share, run):
    table = share(nn.Embedding(40_000, 16))
    return (run(functools.partial(follow, table), range(2)), table.weight.data[:3].clone()), [table]


@torch.no_grad()
def write_a_layer(lstm, layer):
    getattr(lstm, f"bias_ih_l{layer}").fill_(0.5)


@torch.no_grad()
def run_lstm(lstm, seed):
    return [lstm(noise(3, 1, 4, seed=seed + step)) for step in range(STEPS)]


def deep_lstm(share, run):
    lstm = share(nn.LSTM(4, 6, num_layers=8))
    before = run(functools.partial(run_lstm, lstm), range(2))
    run(functools.partial(write_a_layer, lstm), [0, 7])
    return (before, run(functools.partial(run_lstm, lstm), range(2))), [lstm]


class BeastAgent(nn.Module):
    """Its inputs are dicts of [time, batch], and its state has the batch on axis 1."""

    def __init__(self):
        super().__init__()
        self.conv, self.core = nn.Conv2d(2, 3, 3), nn.LSTM(12 + 1 + 4, 8, 2)
        self.policy, self.baseline, self.num_actions = nn.Linear(8, 4), nn.Linear(8, 1), 4

    def initial_state(self, batch_size):
        return tuple(torch.zeros(2, batch_size, 8) for _ in range(2))

    def forward(self, inputs, core_state=()):
        steps, batch, *_ = inputs["frame"].shape
        x = F.relu(self.conv(torch.flatten(inputs["frame"], 0, 1).float() / 255)).view(
            steps * batch, -1
        )
        last = F.one_hot(inputs["last_action"].view(steps * batch), self.num_actions).float()
        reward = torch.clamp(inputs["reward"], -1, 1).view(steps * batch, 1)
        core_input, outputs = torch.cat([x, reward, last], -1).view(steps, batch, -1), []
        for each, goes_on in zip(
            core_input.unbind(), (~inputs["done"]).float().unbind(), strict=True
        ):
            core_state = tuple(goes_on.view(1, -1, 1) * part for part in core_state)
            output, core_state = self.core(each.unsqueeze(0), core_state)
            outputs.append(output)
        features = torch.flatten(torch.cat(outputs), 0, 1)
        logits = self.policy(features)
        if self.training:
            action = torch.multinomial(F.softmax(logits, 1), num_samples=1)
        else:
            action = torch.argmax(logits, 1)
        result = {"logits": logits.view(steps, batch, -1), "action": action.view(steps, batch)}
        return result | {"baseline": self.baseline(features).view(steps, batch)}, core_state


@torch.no_grad()
def act_as_beast(agent, seed):
    state, results = agent.initial_state(1), []
    for step in range(STEPS):
        inputs = {
            "frame": (noise(1, 1, 2, 4, 4, seed=seed + step).abs() * 80).to(torch.uint8),
            "reward": noise(1, 1, seed=step),
            "done": torch.tensor([[step % 7 == 0]]),
            "last_action": torch.tensor([[step % 4]]),
            "episode_step": torch.tensor([[step]], dtype=torch.int32),
        }
        output, state = agent.train(step % 2 == 0)(inputs, state)
        assert 0 <= output["action"].item() < 4
        results.append(
            (output["logits"], output["baseline"], not agent.training and output["action"])
        )
    return results


def torchbeast(share, run):
    agent = share(BeastAgent())
    return run(functools.partial(act_as_beast, agent), range(2)), [agent]


class MuZero(nn.Module):
    def __init__(self):
        super().__init__()
        self.represent, self.dynamics = nn.DataParallel(nn.Linear(4, 6)), nn.Linear(6 + 3, 6)
        self.heads = nn.Linear(6, 3 + 1)

    def initial_inference(self, observation):
        hidden = self.represent(observation).tanh()
        return hidden, *self.heads(hidden).split([3, 1], 1)

    def recurrent_inference(self, hidden, action):
        one_hot = torch.zeros((action.shape[0], 3)).to(action.device).scatter_(1, action, 1.0)
        hidden = self.dynamics(torch.cat((hidden, one_hot), 1)).tanh()
        return hidden, *self.heads(hidden).split([3, 1], 1)


@torch.no_grad()
def search(network, seed):
    hidden, policy, value = network.initial_inference(noise(1, 4, seed=seed))
    values = [value]
    for _ in range(STEPS):
        hidden, policy, value = network.recurrent_inference(hidden, policy.argmax(1, keepdim=True))
        values.append(value.item())
    return values


def muzero(share, run):
    network = share(MuZero())
    return run(functools.partial(search, network), range(2)), [network]


def predict(policy, seed):
    observations = [noise(4, seed=seed + step).numpy() for step in range(STEPS)]
    with torch.no_grad():
        values = [policy.predict_values(torch.from_numpy(each)[None]) for each in observations]
    return values, [int(policy.predict(each, deterministic=True)[0]) for each in observations]


def stable_baselines(share, run):
    from gymnasium import spaces
    from stable_baselines3.common.policies import ActorCriticPolicy

    policy = share(ActorCriticPolicy(spaces.Box(-9, 9, (4,)), spaces.Discrete(3), float))
    return run(functools.partial(predict, policy), range(2)), [policy]


@torch.no_grad()
def play(player, opponents, seed):
    board, moves = noise(1, 4, seed=seed), []
    for step in range(STEPS):
        moves.append((opponents[step // 2 % len(opponents)] if step % 2 else player)(board))
        board = torch.cat([moves[-1], board[:, :2]], 1)
    return moves


def self_play(share, run):
    player, opponents = share(mlp()), []
    for _ in range(3):
        opponents.append(share(copy.deepcopy(player)))
        player[2].bias.data += 1
    return run(functools.partial(play, player, opponents), range(2)), [player, *opponents]


PROGRAMS = [
    *(learner_and_actors, evolution, hogwild_and_hessians, embedding_table, deep_lstm),
    *(torchbeast, muzero, stable_baselines, self_play),
]
