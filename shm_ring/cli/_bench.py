"""`shm-ring bench`."""

import argparse
import importlib
import json
import os
import re
import sys
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from shm_ring.bench import machine, report
from shm_ring.bench.results import Result, Settings, missing

from ._options import positive

_MODULES = {
    "transport": ("transport",),
    "serving": ("serving", "large_model", "batcher_time", "stand_in"),
    "calls": ("calls",),
    "vector": ("vector",),
    "queue": ("queues",),
    "latest": ("latest",),
    "pool": ("pools", "pool_actors"),
    "service": ("overload", "echo", "http_service", "thread_choice"),
}
_SUITES: dict[str, list[Any]] = {
    suite: [importlib.import_module(f"shm_ring.bench.{name}") for name in names]
    for suite, names in _MODULES.items()
}
_CASES = {name: part for parts in _SUITES.values() for part in parts for name in part.CASES}
_LEGEND = (
    "lead: how many times better the first row is. CPU: of all processes, per message or step."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"{' or '.join(_SUITES)}, or any of: {', '.join(_CASES)}. Default: the main ones",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--quick", action="store_true", help="one short sample of each")
    length.add_argument("--full", action="store_true", help="every case, with longer samples")
    parser.add_argument("--repeats", type=positive(int), help="samples of each contender")
    parser.add_argument("--seconds", type=positive(float), help="length of the longest samples")
    parser.add_argument("--device", default="cpu", help="of the serving cases: cpu, cuda or cuda:N")
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write every sample (default: stdout)"
    )
    parser.add_argument(
        "--plot", nargs="?", const="bench.png", metavar="FILE", help="draw the results (bench.png)"
    )


def run(options: argparse.Namespace) -> int:
    names = _choose(options.cases, options.full)
    _check_outputs(options)
    hardware = _hardware(options.device)
    heading = "{cpu}, {cores} cores, Linux {linux}, Python {python}".format(**hardware)
    heading += f", {hardware['gpu']}" if "gpu" in hardware else ""
    console = Console(stderr=options.json == "-", markup=False, highlight=False)
    console.print(f"{heading}\n{_LEGEND}\n")
    settings, results = _measure(names, options, console)
    if options.json:
        method = {key: value for key, value in vars(settings).items() if key != "step"}
        document = {"hardware": hardware, **method, "results": [r.as_json() for r in results]}
        with open(os.dup(1) if options.json == "-" else options.json, "w") as file:
            print(json.dumps(document, indent=1), file=file)
    if options.plot:
        from shm_ring.bench.plot import plot

        plot(results, heading, options.plot)
    failures = [r for r in results if r.is_ours and r.skipped and "not installed" not in r.skipped]
    if not any(result.samples for result in results if result.is_ours):
        raise ModuleNotFoundError(f"nothing ran: {results[0].skipped}")
    return 1 if failures else 0


def _choose(asked: list[str], full: bool) -> list[str]:
    names: list[str] = []
    for name in asked or _SUITES:
        if name in _SUITES:
            cases = [case for part in _SUITES[name] for case in part.CASES]
            main = [case for case in cases if case not in _CASES[case].EXTRA]
            # A group with no main case runs whole if it is named.
            names += cases if full or (asked and not main) else main
        elif name in _CASES:
            names.append(name)
        else:
            raise ValueError(
                f"no case is named {name!r}; choose from {', '.join([*_SUITES, *_CASES])}"
            )
    return list(dict.fromkeys(names))


def _check_outputs(options: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after the measurements."""
    for flag, path in ("--json", options.json), ("--plot", options.plot):
        folder = os.path.dirname(path or "") or "."
        if path and path != "-" and (os.path.isdir(path) or not os.access(folder, os.W_OK)):
            raise ValueError(f"{flag}: cannot write {path!r}")
    if options.plot and not options.plot.endswith((".png", ".svg", ".pdf")):
        raise ValueError(f"--plot: {options.plot!r} must end in .png, .svg or .pdf")
    if options.plot and (reason := missing(["matplotlib"])):
        raise ModuleNotFoundError(f"--plot: {reason}")


def _hardware(device: str) -> dict[str, Any]:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {device!r}")
    gpus = machine.gpu_query(device, "name")
    if device != "cpu" and not gpus:
        raise ValueError(f"--device {device}: nvidia-smi finds no GPU")
    return {**machine.describe(), **({"gpu": gpus[0]} if gpus else {})}


def _measure(
    names: list[str], options: argparse.Namespace, console: Console
) -> tuple[Settings, list[Result]]:
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    # No refresh thread: it would take time from the contenders, and trials fork.
    progress = Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = progress.add_task("")

    def step(description: str) -> None:
        sys.stdout.flush()
        progress.update(task, advance=1, description=description, refresh=True)

    repeats, seconds = (1, 0.2) if options.quick else (5, 1.0) if options.full else (3, 0.4)
    # Forked actors start at once. Spawned ones are what CUDA needs, and show the real memory cost.
    start_method = "spawn" if options.full or options.device != "cpu" else "fork"
    repeats, seconds = options.repeats or repeats, options.seconds or seconds
    settings = Settings(repeats, seconds, options.device, start_method, step)
    progress.update(task, total=sum(_CASES[name].steps(name, settings) for name in names))
    results = []
    with progress:
        for name in names:
            results += (case := _CASES[name].run(name, settings))
            console.print(report.table(case), "")
    return settings, results
