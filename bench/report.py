"""A case's results as a table."""

from rich import box
from rich.table import Table
from rich.text import Text

from .results import Result

_COLUMNS = {
    "p50_us": "p50 µs",
    "p99_us": "p99 µs",
    "cpu_us": "CPU µs",
    "memory_mb": "MB",
    "gpu_memory_mb": "GPU MB",
    "load": "load",
    "growth_mb": "MB grown",
}
_LESS_IS_BETTER = ("µs", "ms", "MB", "% of a core")


def number(value: float | None) -> str:
    """Return three significant digits."""
    if value is None:
        return ""
    for scale, suffix in (1e6, " M"), (1e3, " k"):
        if value >= 0.9995 * scale:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def _lead(first: Result, other: Result) -> str:
    ours, theirs = first.median(), other.median()
    if other is first or not ours or not theirs:
        return ""
    return f"{number(theirs / ours if first.unit in _LESS_IS_BETTER else ours / theirs)}x"


def table(results: list[Result]) -> Table:
    first = results[0]
    columns = dict(_COLUMNS, **({"least_share": "share"} if first.case == "actors" else {}))
    columns = {k: v for k, v in columns.items() if any(r.median(k) is not None for r in results)}
    notes = [
        f"{result.contender}: skipped, {result.skipped}" for result in results if result.skipped
    ]
    shown = Table(
        title=Text(f"{first.title} ({first.unit})", "bold"),
        caption=Text("\n".join(notes)) if notes else None,
        title_justify="left",
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        show_edge=False,
        min_width=72,
    )
    shown.add_column("")
    for heading in ("median", "spread", "lead", *columns.values()):
        shown.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        if (median := result.median()) is not None:
            low, high = result.spread()
            shown.add_row(
                Text(result.contender),
                number(median),
                f"±{50 * (high - low) / median:.0f}%" if median and len(result.samples) > 1 else "",
                _lead(first, result),
                *(number(result.median(key)) for key in columns),
                style="bold" if result is first else None,
            )
    return shown
