"""The table of `make gpu`. It needs only torch and NumPy, so its environments are synthetic.

Each actor's step costs next to nothing, which leaves the server as what is measured.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from . import workloads
from .isolate import isolated
from .job import Job
from .results import Result, Sample, Skipped
from .running import Running

_MODELS = {"small": "64-wide MLP", "atari": "Nature CNN"}
_COLUMNS = {"value": "steps/s", "p50_us": "p50 us", "gpu_memory_mb": "GPU MB"}


def _jobs(workload: str, device: str, actors: int, rows: int) -> dict[str, Job]:
    ours = Job("ours", workload, actors, device=device, synthetic=True)
    graphs = ours._replace(options={"cuda_graphs": True})
    return {
        "shm_ring": ours,
        "shm_ring, graphs": graphs,
        f"shm_ring, rows={rows}": ours._replace(rows=rows),
        f"shm_ring, rows={rows}, graphs": graphs._replace(rows=rows),
        "a model in each actor": ours._replace(server="own_model"),
        "a queue server": ours._replace(server="queue_server"),
    }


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


def _measure(workload: str, options: argparse.Namespace) -> list[Result]:
    result = partial(Result, workload, _MODELS[workload], "steps/s")
    results, running, rows = [], [], options.actors * options.rows
    for kind in "forward pass", "pinned copy":
        results.append(result(f"limit: {kind}, {rows} rows"))
        trial = partial(_limit, kind, workload, options.device, rows, options.seconds)
        results[-1].record(partial(isolated, trial, patience=120))
    with contextlib.ExitStack() as stack:
        for name, job in _jobs(workload, options.device, options.actors, options.rows).items():
            results.append(result(name))
            try:
                running.append((results[-1], Running(job, stack)))
            except Skipped as reason:
                results[-1].skipped = str(reason)
        for _ in range(options.repeats):
            for each, started in running:
                each.record(partial(started.sample, options.seconds))
    return results


def _line(result: Result, limit: float | None) -> str:
    start, rate = f"{result.title:<13}{result.contender:<32}", result.median()
    if rate is None:
        return f"{start}{result.skipped}"
    cells = [f"{value:,.0f}" if (value := result.median(key)) else "" for key in _COLUMNS]
    return start + "".join(
        f"{cell:>12}" for cell in (*cells, f"{rate / limit:.0%}" if limit else "")
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    for name, default in {"actors": 16, "rows": 32, "repeats": 3, "seconds": 0.8}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    try:
        card = isolated(partial(_card, options.device), patience=120)["name"]
    except Skipped as reason:
        sys.exit(f"{options.device} cannot be used: {reason}")
    print(f"{card}, {options.actors} actors, medians of {options.repeats}")
    print(" " * 45 + "".join(f"{title:>12}" for title in (*_COLUMNS.values(), "of limit")))
    failures = 0
    for workload in options.models:
        results = _measure(workload, options)
        limit = min(each.median() or 0 for each in results[:2])
        print(*(_line(each, limit) for each in results), sep="\n", flush=True)
        failures += sum(bool(each.skipped) for each in results)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
