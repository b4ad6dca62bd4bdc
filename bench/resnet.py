"""ResNet-50 with random weights, served to a few threads."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers

import shm_ring

from .payloads import WrongPayload

_CALLERS = 4
_WARM_UP = 2  # calls of each caller
_WARM_UP_OF_DEFAULT = 16  # in which it makes its first choice
_CALLS_PER_SECOND = 4  # of each caller, for each second of a sample


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        config = transformers.ResNetConfig()  # whose defaults are ResNet-50's
        config.num_labels = 1000
        self.resnet = transformers.ResNetForImageClassification(config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.resnet(images).logits
        return logits


def measure(choices: list[int | None], repeats: int, seconds: float) -> list[list[float]]:
    """Return, for each choice of `threads=`, the images a second of each sample."""
    torch.set_num_threads(1)  # or this process's threads would spin beside the batchers'
    model = Classifier().eval()
    images = np.random.default_rng(0).normal(size=(_CALLERS, 3, 224, 224)).astype(np.float32)
    with torch.no_grad():
        expected = model(torch.from_numpy(images)).numpy()

    def rate(client: shm_ring.Client, calls: int) -> float:
        began = time.perf_counter()
        replies = np.array(list(callers.map(client, list(images) * calls)))
        took = time.perf_counter() - began
        if not np.allclose(replies, np.tile(expected, (calls, 1)), atol=1e-3 * expected.std()):
            raise WrongPayload
        return len(replies) / took

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(_CALLERS) as callers:
        clients = []
        for threads in choices:
            server = shm_ring.serve(model, example=images[0], device="cpu", threads=threads)
            clients.append(stack.enter_context(server).client())
            rate(clients[-1], _WARM_UP if threads else _WARM_UP_OF_DEFAULT)
        rates: list[list[float]] = [[] for _ in choices]
        for _ in range(repeats):
            for client, own in zip(clients, rates, strict=True):
                own.append(rate(client, max(round(_CALLS_PER_SECOND * seconds), 1)))
    return rates
