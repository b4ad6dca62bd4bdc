"""Random modules and random programs give what they give under `share_memory()`."""

import copy
import random

import pytest
import torch
from sharing_support import assert_same, call_together, in_actor, noise
from torch import nn

import shm_ring

pytestmark = pytest.mark.usefixtures("cpu_batcher")
WIDTH = 4


class Block(nn.Module):
    """Two parts, joined by one of several steps. Some of those cannot be served."""

    def __init__(self, step, first, second):
        super().__init__()
        self.step, self.first, self.second = step, first, second
        self.gain, self.calls = 1.0, 0

    def forward(self, x):
        return self.second(getattr(self, self.step)(self.first(x)))

    def scale(self, y):
        return y * self.gain if self.training else y + self.gain

    def softmax_last(self, y):
        return y.softmax(-1)

    def softmax_first(self, y):
        return y.softmax(0)

    def centre(self, y):
        return y - y.mean()

    def by_length(self, y):
        return y / len(y) + torch.arange(y.numel()).view(y.shape) / 100

    def branch(self, y):
        return y if y.flatten()[0] > 0 else y.cos()

    def count(self, y):
        self.calls += 1
        return y + self.calls / 10

    def flatten(self, y):
        return y.reshape(-1, WIDTH).tanh().view_as(y)

    def in_place(self, y):
        y = y.clone()
        y[..., 0] = self.gain
        return y


STEPS = "scale scale softmax_last softmax_first centre by_length branch count flatten in_place"


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x[None] if x.ndim == 1 else x)[0].view_as(x)


class Norm(nn.BatchNorm1d):
    def forward(self, x):
        rows = x.reshape(-1, WIDTH)
        return super().forward(torch.cat([rows, 2 * rows]))[: len(rows)].view_as(x)


def build(draw, depth):
    if depth and draw.random() < 0.8:
        parts = build(draw, depth - 1), build(draw, depth - 1)
        return (
            Block(draw.choice(STEPS.split()), *parts)
            if draw.random() < 0.7
            else nn.Sequential(*parts)
        )
    makers = [
        *[lambda: nn.Linear(WIDTH, WIDTH)] * 4,
        lambda: Recurrent(WIDTH, WIDTH, batch_first=draw.random() < 0.5),
        lambda: Norm(WIDTH),
        nn.Tanh,
    ]
    return draw.choice(makers)()


def change(draw, model):
    part = draw.choice(list(model.modules()))
    weight = draw.choice(list(model.parameters()))
    choice = draw.randrange(7)
    if choice == 0:
        part.train(not part.training)
    elif choice == 1:
        part.gain = draw.choice([0.5, 2, True])
    elif choice == 2:
        weight.data.add_(0.1)
    elif choice == 3:
        weight.data = weight.data * 0.9
    elif choice == 4:
        part.register_forward_hook(lambda module, arguments, output: output * 0.5)
    elif choice == 5:
        model.requires_grad_(draw.random() < 0.5)
    elif isinstance(part, Block):
        part.step = draw.choice(STEPS.split())


def run_program(seed, model):
    draw, results = random.Random(seed), []
    shapes = draw.sample([(WIDTH,), (1, WIDTH), (3, WIDTH), (1, 1, WIDTH), (2, 1, WIDTH)], 2)
    for number in range(24):
        if number > 3 and draw.random() < 0.25:
            change(draw, model)
        part = model if draw.random() < 0.8 else draw.choice(list(model.children()))
        x = noise(*draw.choice(shapes), seed=number)
        with draw.choice([torch.no_grad] * 3 + [torch.inference_mode, torch.enable_grad])():
            output = part(x)
            if output.requires_grad:
                output.square().sum().backward()
        results.append((output.requires_grad, output.detach().clone()))
    counts = [getattr(part, "calls", None) for part in model.modules()]
    return results, counts, [each.grad for each in model.parameters()]


def random_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), build(random.Random(seed), 2))


@pytest.mark.parametrize("seed", range(20))
def test_a_random_program(seed):
    oracle = random_model(seed).share_memory()
    model = shm_ring.share(random_model(seed), device="cpu")
    assert_same(in_actor(run_program, seed, model), in_actor(run_program, seed, oracle))
    assert_same(dict(model.state_dict()), dict(oracle.state_dict()))
    assert shm_ring.stats(model)["requests"]


def test_whatever_is_served_whole_is_right_in_a_batch():
    batched = 0
    for seed in range(24):
        model = shm_ring.share(random_model(seed).eval(), device="cpu")
        shape = [(WIDTH,), (1, WIDTH), (3, WIDTH), (2, 1, WIDTH)][seed % 4]
        calls = [(noise(*shape, seed=number),) for number in range(6)]
        oracle = copy.deepcopy(model).requires_grad_(False)
        in_actor(torch.no_grad()(model), *calls[0])
        if not shm_ring.stats(model)["unserved"]:
            assert_same(in_actor(call_together, model, calls), [oracle(*each) for each in calls])
            batched += 1
    assert batched >= 8
