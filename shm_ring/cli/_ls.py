"""`shm-ring ls`: every segment, as text or JSON, once or live."""

import argparse
import collections
import io
import itertools
import json
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from .._transport.segment import DIRECTORY
from ._inspect import Report, Sampler, printable, size_text

_MOST_FIELDS = 8
_INDENT = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list on one line")
    parser.add_argument("--watch", action="store_true", help="print again each interval")
    parser.add_argument(
        "--interval",
        type=_interval,
        default=0.5,
        metavar="SECONDS",
        help="the time over which rates are measured (default: %(default)s)",
    )


def _interval(text: str) -> float:
    try:
        if 0.01 <= float(text) <= 3600:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected 0.01 to 3600 seconds, got {text!r}")


def run(options: argparse.Namespace) -> None:
    frames = itertools.islice(_frames(options.interval), None if options.watch else 1)
    console = _Console()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be more than the terminal can show
        sys.stdout.reconfigure(errors="backslashreplace")
    if options.json:
        for reports in frames:
            print(json.dumps(reports), flush=True)
    elif options.watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for reports in frames:
                live.update(_render(reports, console.width), refresh=True)
    else:
        for reports in frames:
            console.print(_render(reports, console.width))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # `main` ends every command the same way


def _frames(interval: float) -> Iterator[list[Report]]:
    sampler = Sampler()
    reports = sampler.sample()
    if not any(report.get("stats") for report in reports):  # no rates to wait for
        yield reports
    while True:
        time.sleep(interval)
        yield sampler.sample()


def _render(reports: list[Report], width: int) -> Text:
    """Return rich `Text`, in which a name is never read as markup."""
    lines = []
    for report in reports:
        lines.append(_heading(report))
        for label, text in _lines(report):
            for index, part in enumerate(textwrap.wrap(printable(text), max(width - _INDENT, 20))):
                margin = f"  {'' if index else label}".ljust(_INDENT)
                lines.append(Text.assemble((margin, "dim"), part))
        lines.append(Text())
    return Text("\n").join([*lines, Text(_summary(reports))])


def _heading(report: Report) -> Text:
    if report["abandoned"]:
        state = "abandoned", "yellow"
    elif report["problem"]:
        state = "unusable", "red"
    elif not report["creator"]["lives"]:
        state = "in use, but its creator is gone", "yellow"
    elif report["kind"] == "server" and report["readers"]["dead"]:
        state = "but its batcher is dead", "red"
    else:
        state = ("finished", "cyan") if report["finished"] else ("live", "green")
    kind = f"  {report['kind']}, " if report["kind"] else "  "
    return Text.assemble((printable(report["name"]) or "''", "bold"), kind, state)


def _lines(report: Report) -> Iterator[tuple[str, str]]:
    allocated, total = size_text(report["allocated_bytes"]), report["total_bytes"]
    yield (
        "size",
        f"{allocated} allocated of {size_text(total)}" if total else f"{allocated} allocated",
    )
    if report["problem"]:
        yield "problem", report["problem"]
        return
    creator = report["creator"]
    yield "creator", f"process {creator['pid']}{'' if creator['lives'] else ', gone'}"
    for side, fields in report["layout"].items():
        method, _, side = side.rpartition(".")
        if method and side == "request":
            yield "method", method
        for index, field in enumerate(fields[:_MOST_FIELDS]):
            yield "" if index else side, _field_text(field)
        if len(fields) > _MOST_FIELDS:
            yield "", f"and {len(fields) - _MOST_FIELDS} more fields"
    if report["version"] is not None:
        yield "value", f"version {report['version']:,}" if report["version"] else "none yet"
        return
    if report["rows"]:
        yield "rows", f"up to {report['rows']:,} in a request"
    roles = ("clients", "batchers") if report["stats"] else ("producers", "consumer")
    for role, seats in zip(roles, (report["writers"], report["readers"]), strict=True):
        yield role, f"{seats['live']} live, {seats['dead']} dead, of {seats['seats']}"
    yield from _channel_lines(report) if report["stats"] else _ring_lines(report)


def _field_text(field: Report) -> str:
    name, kind = f"{field['name']}: " if field["name"] else "", field.get("ragged")
    if kind == "object":
        return "any object"
    if kind in ("str", "bytes"):
        return f"{name}{kind}, up to {field['max']:,} bytes"
    most = f"up to {field['max']:,} of " if kind else ""
    return f"{name}{most}{field['dtype']} {field['shape']}"


def _ring_lines(report: Report) -> Iterator[tuple[str, str]]:
    capacity, waiting = report["capacity"], report["waiting"]
    room = size_text(capacity) if waiting is None else f"{capacity:,} records"
    lane = " in the fullest lane" if report["writers"]["seats"] > 1 else ""
    backlog = "" if waiting is None else f"; {waiting:,} waiting"
    yield "fill", f"{report['fill']:.0%} of {room}{lane}{backlog}"


def _channel_lines(report: Report) -> Iterator[tuple[str, str]]:
    stats, rates = report["stats"], report["rates"]
    for key, more in (
        ("requests", f"{report['waiting']:,} waiting"),
        ("batches", f"mean {stats['mean_batch']:.1f} rows"),
    ):
        rate = f"{rates[key]:,.0f}/s, " if rates else ""
        yield key, f"{rate}{stats[key]:,} in all, {more}"
    if stats["batch_sizes"]:
        yield "sizes", _histogram(stats["batch_sizes"])
        means = (
            f"{key} {stats[f'{key}_time'] * 1e3:,.3f} ms" for key in ("queue", "copy", "forward")
        )
        yield "times", ", ".join(means)
    if stats["errors"] or stats["restarts"]:
        yield "failures", f"{stats['errors']:,} requests, {stats['restarts']:,} batchers replaced"
    if report["kind"] == "server":
        yield "weights", f"version {stats['version']}"


def _histogram(sizes: dict[int, int]) -> str:
    """Return the share of the batches in each range of sizes: 1, 2, 3-4, 5-8 and so on."""
    counts: collections.Counter[int] = collections.Counter()
    for size, count in sizes.items():
        counts[size and 1 << (size - 1).bit_length()] += count
    return ", ".join(
        f"{f'{top // 2 + 1}-{top}' if top > 2 else top}: {count / counts.total():.0%}"
        for top, count in sorted(counts.items())
    )


def _summary(reports: list[Report]) -> str:
    allocated = size_text(sum(report["allocated_bytes"] for report in reports))
    listed = f"{len(reports)} listed, {allocated} allocated" if reports else "No segments"
    lines = [f"{listed}. {DIRECTORY} has {size_text(shutil.disk_usage(DIRECTORY).free)} free."]
    lines.append("Queues are not listed: their memory has no name, and is not in /dev/shm.")
    if abandoned := sum(report["abandoned"] for report in reports):
        lines.append(f"`shm-ring clean` removes the {abandoned} abandoned.")
    return "\n".join(lines)
