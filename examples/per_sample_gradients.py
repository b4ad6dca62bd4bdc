"""Workers that take per-sample gradients and Hessians, beside others that infer with one model.

    python examples/per_sample_gradients.py --workers 4 --samples 512

Half of the workers score their samples: how steep and how curved each one's loss is in the weights
of a small classifier. Calls under `torch.func` run in the worker, on the shared weights. The other
half classify their samples, and those calls are batched. The main process checks both.
"""

import argparse
import functools
import sys
import time

import torch
from torch import Tensor, func, nn

import shm_ring

FEATURES, CLASSES = 4, 3
TOLERANCE = 1e-3


def loss(net: nn.Module, theta: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return one sample's loss, as a function of all the weights in one vector."""
    named = dict(net.named_parameters())
    pieces = torch.split(theta, [weight.numel() for weight in named.values()])
    weights = {key: piece.view_as(named[key]) for key, piece in zip(named, pieces, strict=True)}
    log_probs: Tensor = func.functional_call(net, weights, (x,)).log_softmax(0)
    return -log_probs.gather(0, y[None])[0]


def make_samples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (count,), generator=generator)
    return torch.randn(count, FEATURES, generator=generator) + torch.eye(FEATURES)[y], y


@torch.no_grad()
def work(net: nn.Module, count: int, seed: int) -> Tensor:
    """Return each sample's slope and curvature for an even seed, and its logits for an odd one."""
    x, y = make_samples(count, seed)
    if seed % 2:
        return torch.stack([net(sample) for sample in x])
    theta = nn.utils.parameters_to_vector(net.parameters())
    gradient = func.grad(functools.partial(loss, net))
    gradients = func.vmap(gradient, in_dims=(None, 0, 0))(theta, x, y)
    hessians = func.vmap(func.jacrev(gradient), in_dims=(None, 0, 0))(theta, x, y)
    return torch.stack([gradients.norm(dim=1), hessians.diagonal(0, 1, 2).sum(1)], dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--samples", type=int, default=512, help="per worker")
    parser.add_argument("--hidden", type=int, default=8)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    net = nn.Sequential(
        nn.Linear(FEATURES, args.hidden), nn.Tanh(), nn.Linear(args.hidden, CLASSES)
    )
    task = functools.partial(work, shm_ring.share(net, device=args.device), args.samples)
    with shm_ring.get_context().Pool(args.workers) as pool:
        began = time.perf_counter()
        results = pool.map(task, range(args.workers), chunksize=1)
        seconds, stats = time.perf_counter() - began, shm_ring.stats(net)

    worst = max(float((result - task(seed)).abs().max()) for seed, result in enumerate(results))
    if not worst <= TOLERANCE:
        sys.exit(f"a result differs from this process's own by {worst:.1e}")
    slope, curvature = torch.cat(results[::2]).mean(0)
    print(f"mean gradient norm {slope:.3f}, mean Hessian trace {curvature:.3f}")
    print(f"{args.workers * args.samples / seconds:,.0f} samples/s")
    print(f"{stats['requests']:,} calls were served, and all results match to within {worst:.1e}")


if __name__ == "__main__":
    main()
