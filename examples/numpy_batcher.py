"""Serving with no torch: nearest-neighbour search in NumPy.

    python examples/numpy_batcher.py --clients 8 --queries 1000 --items 20000

One process holds the index. Clients send one query at a time, and the batcher answers all that are
waiting with a single matrix product. Any function from a batch to a batch fits in its place: JAX,
ONNX Runtime, XGBoost or a simulator. Each query is a noisy copy of an item, so its client knows
the right answer, and checks it.
"""

import argparse
import contextlib
import multiprocessing
import signal
import sys
import time

import numpy as np
from numpy.typing import NDArray

from shm_ring import Client, Closed, serve


def item(args: argparse.Namespace, number: int) -> NDArray[np.float32]:
    """Return a unit vector, which any process can make without holding the index."""
    vector = np.random.default_rng([args.seed, 0, number]).standard_normal(args.width, np.float32)
    return np.asarray(vector / np.linalg.norm(vector), np.float32)


def ask(search: Client, args: argparse.Namespace, index: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process to handle
    rng = np.random.default_rng([args.seed, 1, index])
    with contextlib.suppress(Closed), search:
        for _ in range(args.queries):
            number = int(rng.integers(args.items))
            query = item(args, number) + rng.normal(scale=0.01, size=args.width)
            reply = search(query)  # float64 goes into the example's float32
            similarity = item(args, number) @ query
            if reply["item"] != number or not abs(reply["similarity"] - similarity) < 1e-4:
                sys.exit(f"client {index}: expected item {number} at {similarity}, got {reply}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--queries", type=int, default=1000, help="per client")
    parser.add_argument("--items", type=int, default=20_000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    items = np.stack([item(args, number) for number in range(args.items)])
    spawn = multiprocessing.get_context("spawn")

    def search(queries: NDArray[np.float32]) -> dict[str, NDArray[np.generic]]:
        similarity = queries @ items.T
        return {"item": similarity.argmax(1), "similarity": similarity.max(1)}

    with serve(search, example=items[0], backend="numpy", clients=args.clients) as server:
        began = time.perf_counter()
        clients = [
            spawn.Process(target=ask, args=(server.client(), args, i), daemon=True)
            for i in range(args.clients)
        ]
        for client in clients:
            client.start()
        print(f"searching {args.items:,} items", flush=True)
        for client in clients:
            client.join()
        seconds, stats = time.perf_counter() - began, server.stats()

    queries, batches = stats["requests"], stats["batches"]
    if any(client.exitcode for client in clients):
        sys.exit("a client died")
    print(f"{queries / seconds:,.0f} queries/s, the clients' start-up included")
    print(f"{queries:,} queries found their item, in batches of {queries / batches:.1f} on average")


if __name__ == "__main__":
    main()
