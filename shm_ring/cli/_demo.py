"""`shm-ring demo`: one program, run with `share_memory()` and with `share`, side by side."""

import argparse
import contextlib
import math
import re
import statistics
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from shm_ring.bench.job import Job
from shm_ring.bench.results import Sample, Skipped, missing
from shm_ring.bench.running import Running

from ._options import positive

# The line that differs between the two runs, with the module of `bench.servers` that has it.
_WAYS = {"model.share_memory()": "shared_memory", "shm_ring.share(model)": "shared"}

# The rows of the table: each key of a sample, with its label.
_FIGURES = {
    "value": "steps per second",
    "p50_us": "median call, µs",
    "p99_us": "99th percentile call, µs",
    "memory_mb": "memory of all processes, MB",
    "gpu_memory_mb": "GPU memory, MB",
}

Announce = Callable[[str], None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--actors", type=positive(int, 1024), default=16, help="default: 16")
    parser.add_argument(
        "--seconds", type=positive(float), default=8.0, help="of measuring each way; default: 8"
    )
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")


def run(options: argparse.Namespace) -> int:
    if reason := missing(["torch", "gymnasium"]):
        raise ModuleNotFoundError(f"{reason}; the package's [demo] extra has what this needs")
    console = Console(markup=False, highlight=False)
    console.print(f"{options.actors} processes play CartPole with one MLP that is 1,024 wide.")
    console.print("The same program runs twice, and only the line that shares the model differs.")
    turns = math.ceil(options.seconds)
    steps = 1 + len(_WAYS) * (1 + turns)
    with _progress(console, steps) as announce, contextlib.ExitStack() as stack:
        announce("importing torch")
        device = _choose_device(options.device)
        # Forked actors start at once, but CUDA needs spawned ones.
        start_method = "fork" if device == "cpu" else "spawn"
        programs = {}
        for way, server in _WAYS.items():
            announce(f"starting the program with {way}")
            job = Job(server, "wide", options.actors, device=device, start_method=start_method)
            with _failure_of(way):
                programs[way] = Running(job, stack)
        samples = _take_turns(programs, turns, options.seconds / turns, announce)
    console.print("", _table(samples, device), "")
    if device == "cpu":
        console.print("On a CPU, share keeps measuring whether to batch the calls or to leave")
        console.print("them in the actors. Its batcher is one more process.")
    return 0


def _choose_device(asked: str) -> str:
    named = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", asked)
    if not named:
        raise ValueError(f"--device must be auto, cpu, cuda or cuda:N, got {asked!r}")
    if asked == "cpu":
        return asked
    import torch

    gpus = torch.cuda.device_count()
    if asked == "auto":
        return "cuda" if gpus else "cpu"
    if int(named[1] or 0) >= gpus:
        raise ValueError(f"--device {asked!r} is not there: torch sees {gpus} GPUs")
    return asked


@contextlib.contextmanager
def _progress(console: Console, steps: int) -> Iterator[Announce]:
    """Show each step as it begins: on a moving bar in a terminal, and otherwise on a line."""
    if not console.is_terminal:
        yield console.print
        return
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as progress:
        task = progress.add_task("", total=steps)
        yield lambda step: progress.update(task, advance=1, description=step, refresh=True)


@contextlib.contextmanager
def _failure_of(way: str) -> Iterator[None]:
    try:
        yield
    except Skipped as reason:
        raise ChildProcessError(f"the program with {way} {reason}") from None


def _take_turns(
    programs: dict[str, Running], turns: int, seconds: float, announce: Announce
) -> dict[str, list[Sample]]:
    """Run one program at a time, in turns, so that other work on the machine slows both alike."""
    samples: dict[str, list[Sample]] = {way: [] for way in programs}
    for turn in range(1, turns + 1):
        for way, program in programs.items():
            step = f"turn {turn} of {turns}: {way}"
            if samples[way]:
                step += f", last at {samples[way][-1]['value']:,.0f} steps/s"
            announce(step)
            with _failure_of(way):
                samples[way].append(program.sample(seconds))
    return samples


def _table(samples: dict[str, list[Sample]], device: str) -> Table:
    table = Table(f"on {device}", box=None)
    for way in samples:
        table.add_column(way, justify="right")
    for key, label in _FIGURES.items():
        if all(key in taken[0] for taken in samples.values()):
            medians = [statistics.median(each[key] for each in taken) for taken in samples.values()]
            table.add_row(label, *(f"{median:,.0f}" for median in medians))
    return table
