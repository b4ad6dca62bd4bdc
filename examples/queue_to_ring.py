"""A `multiprocessing.Queue` pipeline, moved to `Ring` in two steps.

    python examples/queue_to_ring.py --producers 2 --messages 20000 --floats 256

Sensors send readings to one process, which adds them up. The same job runs three times:

1. on a `Queue`;
2. on `Ring(object)`, with the same two functions: `put`, `get` and the sentinel work as before;
3. on a ring of records, which needs no pickling and no sentinel, and is read many at a time.

Every run must give the totals that a single process computes.
"""

import argparse
import multiprocessing
import multiprocessing.connection
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shm_ring import Closed, Consumer, Producer, Ring


def readings(args: argparse.Namespace, sensor: int) -> Iterator[dict[str, Any]]:
    """Yield whole numbers, so that the totals do not depend on the order of addition."""
    rng = np.random.default_rng([args.seed, sensor])
    wave = rng.integers(100, size=args.floats + 997).astype(np.float32)
    for i in range(args.messages):
        yield {"sensor": sensor, "values": wave[i % 997 :][: args.floats]}


# Before, and after the first step: `queue` is a Queue, or an end of a Ring(object).


def send(queue: Any, args: argparse.Namespace, sensor: int) -> None:
    for reading in readings(args, sensor):
        queue.put(reading)
    queue.put(None)


def add_up(queue: Any, args: argparse.Namespace, totals: NDArray[np.float64]) -> None:
    for _ in range(args.producers):
        while (reading := queue.get()) is not None:
            totals[reading["sensor"]] += reading["values"].sum(dtype=np.float64)


# After the second step.


def send_records(outbox: Producer, args: argparse.Namespace, sensor: int) -> None:
    with outbox:  # closing it takes the place of the sentinel
        for reading in readings(args, sensor):
            outbox.put(reading)


def add_up_records(inbox: Consumer, args: argparse.Namespace, totals: NDArray[np.float64]) -> None:
    while True:
        try:
            batch = inbox.get_many(256)  # each field gains a leading axis
        except Closed:
            return
        np.add.at(totals, batch["sensor"], batch["values"].sum(axis=1, dtype=np.float64))


def producer_main(sender: Callable[..., None], *arguments: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process to handle
    sender(*arguments)


def consumer_main(adder: Callable[..., None], end: Any, args: Any, shared_totals: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    adder(end, args, np.frombuffer(shared_totals))


def start_all(processes: list[multiprocessing.Process]) -> None:
    """Ctrl-C inside `start()` can be swallowed, or lose track of the child. So it waits."""
    pressed = []
    handler = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    for process in processes:
        process.daemon = True  # it is stopped if this process exits first
        process.start()
    signal.signal(signal.SIGINT, handler)
    if pressed:
        raise KeyboardInterrupt


def run(
    args: argparse.Namespace,
    sender: Callable[..., None],
    writing_end: Any,
    adder: Callable[..., None],
    reading_end: Any,
) -> tuple[list[float], float]:
    """Run the pipeline, and return its totals and its seconds. A death stops all of it."""
    totals = multiprocessing.RawArray("d", args.producers)
    # Each process gets its own copy of an end, and each copy takes its own seat.
    processes = [
        multiprocessing.Process(target=producer_main, args=(sender, writing_end, args, sensor))
        for sensor in range(args.producers)
    ]
    processes.append(
        multiprocessing.Process(target=consumer_main, args=(adder, reading_end, args, totals))
    )
    began = time.perf_counter()
    start_all(processes)
    while running := [process.sentinel for process in processes if process.is_alive()]:
        if any(process.exitcode for process in processes):
            break
        multiprocessing.connection.wait(running)
    if any(process.exitcode for process in processes):
        sys.exit("a process of the pipeline died")
    return list(totals), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--producers", type=int, default=2)
    parser.add_argument("--messages", type=int, default=20_000, help="per producer")
    parser.add_argument("--floats", type=int, default=256, help="in a message")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    def report(name: str, totals: list[float], seconds: float) -> None:
        expected = [
            sum(reading["values"].sum(dtype=np.float64) for reading in readings(args, sensor))
            for sensor in range(args.producers)
        ]
        if totals != expected:
            sys.exit(f"{name}: expected totals {expected}, got {totals}")
        rate = args.producers * args.messages / seconds
        print(f"{name:13} {rate:11,.0f} messages/s, total {sum(totals):,.0f} is right", flush=True)

    print(f"{args.producers} producers send {args.messages:,} messages each", flush=True)
    queue: multiprocessing.Queue[Any] = multiprocessing.Queue(maxsize=1024)
    report("Queue", *run(args, send, queue, add_up, queue))

    # A ring is told how many producers it has. Its capacity is in bytes here, for each of them.
    with Ring(object, capacity=max(1 << 20, 16 * args.floats), producers=args.producers) as ring:
        report("Ring(object)", *run(args, send, ring.producer(), add_up, ring.consumer()))

    example = {"sensor": 0, "values": np.zeros(args.floats, np.float32)}
    with Ring(example, producers=args.producers) as ring:
        outbox, inbox = ring.producer(), ring.consumer(expect=args.producers)
        report("Ring(example)", *run(args, send_records, outbox, add_up_records, inbox))


if __name__ == "__main__":
    main()
