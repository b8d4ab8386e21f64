"""The terminal output of `tumamba bench`."""

import io
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ...runtimes.bench.profiling.tree import build_profile_tree
from ...runtimes.bench.report.render import format_number
from ...runtimes.bench.results import Device, Results, Row
from ...runtimes.bench.store import group_by_device, recommend_row
from ..terminal import print_line

STATUS_STYLES = {"wrong": "red", "failed": "red"}
MIN_WIDE_COLUMNS = 120


def print_note(line: str) -> None:
    """Print a progress message or a warning on stderr."""
    print_line(line, stderr=True)


def create_console() -> Console:
    """Create a console that prints names verbatim, and does not wrap lines in a log or a pipe."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def describe_device(device: Device) -> str:
    """Return a device's name and properties on one line."""
    properties = [device.cpu, f"cores {device.cores}" if device.cores else "", device.os]
    properties += [f"{key} {value}" for key, value in device.details.items()]
    return "; ".join([device.name, *(text for text in properties if text not in device.name)])


def print_results(results: Results) -> None:
    """Print the devices, the table of rows, their notes, and each device's recommended file."""
    console, groups = create_console(), group_by_device(results.rows)
    for device in results.devices:
        versions = dict.fromkeys(row.runtime_version for row in groups[device.name] if row.runtime_version)
        console.print("; ".join([describe_device(device), *versions]))
    console.print(_create_table(results.rows, len(groups) > 1, console.width >= MIN_WIDE_COLUMNS))
    for number, row in enumerate(results.rows, 1):
        if row.notes:
            console.print(f"{number}: {' '.join(row.notes)}", style=STATUS_STYLES.get(row.status))
    for row in results.rows:
        if row.profile:
            console.print(f"\nTime by module: {row.file} with {row.backend_label}", style="bold")
            console.print(_create_profile_table(row.profile), "")
    for device, rows in groups.items():
        if best := recommend_row(rows):
            prefix = "Ship" if best.status == "ok" else "Fastest (its output was not checked):"
            latency = f"{format_number(best.typical_ms)} ms with {best.backend_label}"
            console.print(f"{prefix} {best.file} on {device}: {latency}.", style="bold")
            if best.pre_ms is not None:
                pre_ms, post_ms = format_number(best.pre_ms), format_number(best.post_ms)
                console.print(f"A 1080p frame adds {pre_ms} ms before and {post_ms} ms after.")


def _create_table(rows: Sequence[Row], show_device: bool, is_wide: bool) -> Table:
    columns = {"p50 ms": "typical_ms", "p90": "p90_ms", "p99": "p99_ms"}
    if is_wide:
        columns |= {"std": "std_ms", "load": "load_ms", "first": "first_ms", "peak MB": "peak_memory_mb"}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=not is_wide, show_edge=False)
    for title in ["#", *["device"] * show_device, "file", "runs on", *columns, "output"]:
        table.add_column(title, justify="right" if title in columns else "left", overflow="fold")
    for number, row in enumerate(rows, 1):
        backend = row.backend_label + " (fell back)" * row.fell_back
        labels = [str(number), *[row.device] * show_device, row.file, backend]
        values = [format_number(getattr(row, field)) for field in columns.values()]
        table.add_row(*labels, *values, row.status, style=STATUS_STYLES.get(row.status))
    return table


def _create_profile_table(profile: dict[str, float]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title in ("module", "ms", "share"):
        table.add_column(title, justify="left" if title == "module" else "right", overflow="fold")
    for line in build_profile_tree(profile):
        table.add_row("  " * line.depth + line.module, format_number(line.ms), f"{line.share:.1%}")
    return table
