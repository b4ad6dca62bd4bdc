"""One large embedding table, in memory once, which many processes read and write a row of.

    python examples/shared_table.py --followers 8 --table-rows 500000 --width 64

Each follower owns one row. In each round it writes the round's number there, waits for the others,
and looks up all their rows together with some random ones.
"""

import argparse
import multiprocessing
import sys
import time
from multiprocessing.synchronize import Barrier

import torch
from torch import nn

import shm_ring


@torch.no_grad()
def follow(table: nn.Embedding, barrier: Barrier, args: argparse.Namespace, index: int) -> None:
    torch.manual_seed(args.seed + index)
    for round_number in range(1, args.rounds + 1):
        table.weight[index] = round_number
        table(torch.tensor([index]))  # a batcher on a GPU hears of a write with the next call
        barrier.wait(timeout=120)
        for _ in range(args.lookups):
            rows = torch.randint(args.followers, args.table_rows, (args.rows,))
            rows[: args.followers] = torch.arange(args.followers)
            found = table(rows)
            if not (found[: args.followers] == round_number).all():
                sys.exit(f"follower {index} missed a write of round {round_number}")
        barrier.wait(timeout=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--followers", type=int, default=8)
    parser.add_argument("--table-rows", type=int, default=500_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--lookups", type=int, default=50, help="per follower and round")
    parser.add_argument("--rows", type=int, default=256, help="in a lookup")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    torch.set_num_threads(1)
    table = shm_ring.share(nn.Embedding(args.table_rows, args.width), device=args.device)
    barrier = multiprocessing.Barrier(args.followers)
    followers = [
        multiprocessing.Process(target=follow, args=(table, barrier, args, index), daemon=True)
        for index in range(args.followers)
    ]
    began = time.perf_counter()
    for follower in followers:
        follower.start()
    for follower in followers:
        follower.join()
    seconds, stats = time.perf_counter() - began, shm_ring.stats(table)

    if any(follower.exitcode for follower in followers):
        sys.exit("a follower failed")
    rows = args.followers * args.rounds * args.lookups * args.rows
    print(f"{rows / seconds:,.0f} rows/s from a table of {table.weight.nbytes / 1e6:,.0f} MB")
    print(f"{stats['requests']:,} calls were served, and saw all {args.rounds} rounds of writes")


if __name__ == "__main__":
    main()
