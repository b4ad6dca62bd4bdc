"""Per-sample gradients and Hessians for several processes, from one model on two devices.

    python examples/per_sample_gradients.py --workers 4 --samples 512

Each worker scores its share of a data set: how steep and how curved each sample's loss is in the
weights of a small classifier. `torch.func` differentiates every row of a batch on its own, so the
samples of different workers share batches and no gradient leaks between them. Some of each worker's
results are checked against plain autograd, one sample at a time.

By default it takes two GPUs if there are two, or else the same device twice.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np

from shm_ring import Args, Client, Closed, Consumer, Empty, PeerDied, Producer, Ring, serve

FEATURES, CLASSES = 4, 3
TOLERANCE = 1e-4


def score(
    derive: Client, outbox: Producer, start: Barrier, args: argparse.Namespace, index: int
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process to handle
    rng = np.random.default_rng([args.seed, index])
    y = rng.integers(CLASSES, size=args.samples)
    x = (rng.normal(size=(args.samples, FEATURES)) + np.eye(FEATURES)[y]).astype(np.float32)
    to_check = set(rng.permutation(args.samples)[: args.checks].tolist())
    slopes, curvatures = [], []
    with contextlib.suppress(Closed), derive, outbox:
        start.wait()  # all hold their seats now, and seats are spread evenly over the devices
        began, kept = time.monotonic(), []
        for first in range(0, args.samples, args.rows):
            reply = derive(x[first : first + args.rows], y[first : first + args.rows])
            slopes.extend(np.linalg.norm(reply["gradient"], axis=1))
            curvatures.extend(np.trace(reply["hessian"], axis1=1, axis2=2))
            for row, i in enumerate(range(first, first + len(reply["gradient"]))):
                if i in to_check:
                    kept.append((x[i], y[i], reply["gradient"][row], reply["hessian"][row]))
        summary = {"worker": index, "batcher": reply["batcher"][0], "kept": kept}
        summary |= {"slope": np.mean(slopes), "curvature": np.mean(curvatures)}
        outbox.put(summary | {"began": began, "ended": time.monotonic()})


def build_model(hidden: int) -> Any:
    import torch  # not at the top: each spawned worker imports this file, and needs no torch
    from torch import Tensor, func, nn

    class Derivatives(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = nn.Sequential(
                nn.Linear(FEATURES, hidden), nn.Tanh(), nn.Linear(hidden, CLASSES)
            )

        def loss(self, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
            """Return one sample's loss, as a function of all the weights in one vector."""
            named = dict(self.net.named_parameters())
            pieces = torch.split(theta, [weight.numel() for weight in named.values()])
            weights = {k: piece.view_as(named[k]) for k, piece in zip(named, pieces, strict=True)}
            log_probs: Tensor = func.functional_call(self.net, weights, (x,)).log_softmax(0)
            return -log_probs.gather(0, y[None])[0]

        def forward(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
            # The batcher runs without gradients, and torch.func takes its own. Nothing builds up
            # in .grad, where one sample's gradient would add to the next one's.
            theta = nn.utils.parameters_to_vector(self.net.parameters())
            inputs = theta, x, y
            gradient = func.grad(self.loss)
            return {
                "gradient": func.vmap(gradient, in_dims=(None, 0, 0))(*inputs),
                "hessian": func.vmap(func.jacrev(gradient), in_dims=(None, 0, 0))(*inputs),
                "batcher": torch.full_like(y, os.getpid()),  # to show who answered
            }

    return Derivatives()


def plain_autograd(net: Any, x: Any, y: int) -> tuple[Any, Any]:
    """Return one sample's gradient and Hessian, with no batch and no torch.func."""
    import torch

    def differentiate(scalar: torch.Tensor) -> torch.Tensor:
        parts = torch.autograd.grad(scalar, list(net.parameters()), create_graph=True)
        return torch.cat([part.flatten() for part in parts])

    loss = torch.nn.functional.cross_entropy(net(torch.tensor(x)), torch.tensor(y))
    gradient = differentiate(loss)
    hessian = torch.stack([differentiate(entry).detach() for entry in gradient])
    return gradient.detach().numpy(), hessian.numpy()


def receive(inbox: Consumer, workers: Sequence[BaseProcess]) -> Any:
    """Wait for a summary. While some workers live, the ring does not speak of the dead ones."""
    while not any(worker.exitcode for worker in workers):
        with contextlib.suppress(Empty, PeerDied):
            return inbox.get(timeout=0.5)
    sys.exit("a worker died")


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--samples", type=int, default=512, help="per worker")
    parser.add_argument("--rows", type=int, default=8, help="samples in a request")
    parser.add_argument("--checks", type=int, default=16, help="samples to check, per worker")
    parser.add_argument("--hidden", type=int, default=8)
    parser.add_argument("--device", nargs="+", default=["auto"], help="one (used twice) or more")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    devices = args.device
    if devices == ["auto"]:
        devices = [f"cuda:{i}" for i in range(min(torch.cuda.device_count(), 2))] or ["cpu"]
    if len(devices) == 1:
        devices = devices * 2
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    model = build_model(args.hidden)
    size = sum(weight.numel() for weight in model.parameters())
    summary_bytes = (1 << 16) + args.checks * (4 * size * (size + 1) + 1024)
    spawn = multiprocessing.get_context("spawn")

    with (
        serve(
            model,
            example=Args(np.zeros(FEATURES, np.float32), 0),
            rows=args.rows,
            clients=args.workers,
            device=devices,
        ) as server,
        Ring(object, capacity=summary_bytes, producers=args.workers) as ring,
    ):
        inbox = ring.consumer()
        start = spawn.Barrier(args.workers)
        workers = [
            spawn.Process(
                target=score, args=(server.client(), ring.producer(), start, args, i), daemon=True
            )
            for i in range(args.workers)
        ]
        for worker in workers:
            worker.start()
        print(f"{size} weights, served on {' and '.join(devices)}", flush=True)
        summaries = [receive(inbox, workers) for _ in workers]
        stats = server.stats()

    checked, worst = 0, 0.0
    for summary in sorted(summaries, key=lambda summary: summary["worker"]):
        print(
            f"worker {summary['worker']}, answered by process {summary['batcher']}: mean gradient "
            f"norm {summary['slope']:.3f}, mean Hessian trace {summary['curvature']:.3f}"
        )
        for x, y, *derivatives in summary["kept"]:
            for served, local in zip(derivatives, plain_autograd(model.net, x, y), strict=True):
                difference = np.abs(served - local).max()
                if not difference <= TOLERANCE:
                    sys.exit(f"a result differs from local autograd by {difference:.1e}")
                worst = max(worst, difference)
            checked += 1

    seconds = max(each["ended"] for each in summaries) - min(each["began"] for each in summaries)
    print(f"{stats['rows'] / seconds:,.0f} samples/s, in batches of {stats['mean_batch']:.1f}")
    print(f"{checked} gradients and Hessians match local autograd to within {worst:.1e}")


if __name__ == "__main__":
    main()
