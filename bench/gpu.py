"""The figures of `make gpu`. It needs only torch and NumPy, so its environments are synthetic.

Each actor's step costs next to nothing, which leaves the server as what is measured. The cases run
one at a time, the most wanted first, and each figure is printed as soon as it is known.
"""

import argparse
import contextlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from . import workloads
from .isolate import isolated
from .job import Job
from .results import Sample, Skipped
from .running import Running

_MODELS = {"atari": "Nature CNN", "small": "64-wide MLP"}
_COLUMNS = {"value": "steps/s", "p50_us": "p50 us", "gpu_memory_mb": "GPU MB"}
_PEERS = {"a queue server": "queue_server", "a model in each actor": "own_model"}
_PATIENCE = 75  # the seconds that one figure may take, so that a hang does not cost the others


def _serving(job: Job, seconds: float, repeats: int) -> Sample:
    with contextlib.ExitStack() as stack:
        running = Running(job, stack)
        samples = [running.sample(seconds) for _ in range(repeats)]
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def _limit(kind: str, workload: str, device: str, rows: int, seconds: float) -> Sample:
    """Time full batches back to back, with no actors and no transport."""
    import torch

    from .policies import Policy

    torch.set_grad_enabled(False)
    torch.cuda.set_stream(torch.cuda.Stream(device))  # type: ignore[no-untyped-call]
    row = torch.from_numpy(workloads.example(workload))
    host = row.expand(rows, *row.shape).contiguous().pin_memory()
    batch, policy = host.to(device), Policy(workload).to(device).eval()
    step: Callable[[], Any] = partial(batch.copy_, host, non_blocking=True)
    if kind != "pinned copy":
        for _ in range(3):
            policy(batch)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        policy(batch)
        graph.capture_end()
        step = graph.replay
    torch.cuda.synchronize(device)
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        for _ in range(16):
            step()
        torch.cuda.synchronize(device)
        steps += 16 * rows
    return {"value": steps / (time.perf_counter() - began)}


def _card(device: str) -> Any:
    import torch

    return {"name": f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"}


class Table:
    """Measures its lines and prints them. A case that fails gets a line that says why."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.failures = 0

    def ours(self, workload: str, rows: int | None) -> None:
        """Measure `serve` without graphs and with them, and then the limits of its batch size."""
        options = self._options
        job = self._job("ours", workload)._replace(rows=rows)
        name = f"shm_ring, rows={rows}" if rows else "shm_ring"
        rates = [
            self._serve(name, job),
            self._serve(f"{name}, graphs", job._replace(options={"cuda_graphs": True})),
        ]
        batch, limits = options.actors * (rows or 1), []
        for kind in "forward pass", "pinned copy":
            trial = partial(_limit, kind, workload, options.device, batch, options.seconds)
            limits.append(self._line(workload, f"limit: {kind}, {batch} rows", trial))
        if all(limits):
            share = f"{max(rates) / min(limits):.0%}"
            self._print(workload, "our best, of the lower limit", f"{share:>12}")

    def shared(self, workload: str) -> None:
        """Measure `share`, and the same program with its model on the GPU in every actor."""
        job = self._job("shared", workload)
        rates = [
            self._serve("shm_ring share", job),
            self._serve("shm_ring share, graphs", job._replace(options={"cuda_graphs": True})),
        ]
        if peer := self._serve("share_memory()", self._job("shared_memory", workload)):
            self._print(workload, "share, times share_memory()", f"{max(rates) / peer:>12.1f}")

    def peer(self, workload: str, name: str) -> None:
        self._serve(name, self._job(_PEERS[name], workload))

    def _job(self, server: str, workload: str) -> Job:
        options = self._options
        return Job(server, workload, options.actors, device=options.device, synthetic=True)

    def _serve(self, name: str, job: Job) -> float:
        trial = partial(_serving, job, self._options.seconds, self._options.repeats)
        return self._line(job.workload, name, trial)

    def _line(self, workload: str, name: str, trial: Callable[[], Sample]) -> float:
        """Return the steps a second, or 0 if the trial fails."""
        try:
            sample = isolated(trial, _PATIENCE)
        except Skipped as reason:
            self.failures += 1
            self._print(workload, name, str(reason))
            return 0.0
        cells = [f"{sample[key]:>12,.0f}" for key in _COLUMNS if key in sample]
        self._print(workload, name, "".join(cells))
        return sample["value"]

    @staticmethod
    def _print(workload: str, name: str, figures: str) -> None:
        print(f"{_MODELS[workload]:<13}{name:<32}{figures}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument(
        "--part",
        choices=["headline", "rest", "all"],
        default="all",
        help="the headline is the first model, with one environment in each actor",
    )
    for name, default in {"actors": 16, "rows": 32, "repeats": 3, "seconds": 0.8}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    try:
        card = isolated(partial(_card, options.device), _PATIENCE)["name"]
    except Skipped as reason:
        sys.exit(f"{options.device} cannot be used: {reason}")
    print(f"{card}, {options.actors} actors, medians of {options.repeats}")
    print(" " * 45 + "".join(f"{title:>12}" for title in _COLUMNS.values()), flush=True)

    table = Table(options)
    first, *others = options.models
    if options.part != "rest":
        table.ours(first, rows=None)
    if options.part != "headline":
        table.shared(first)
        table.ours(first, options.rows)
        for workload in others:
            table.ours(workload, rows=None)
            table.ours(workload, options.rows)
        for name in _PEERS:
            for workload in options.models:
                table.peer(workload, name)
    return 1 if table.failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("stopped before the last figure")
