"""Terminal output and progress for commands that process many photos."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def print_line(line: str, stderr: bool = False) -> None:
    """Print `line` to stdout or `stderr`, escaping characters that the stream cannot encode."""
    # Looked up on each call, because the progress bar replaces these streams.
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def track_progress(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """Show a progress bar on a terminal, or log a line for every hundred items.

    Args:
        items: The work.
        total: The number of items.
        description: The bar's label.

    Yields:
        The items.
    """
    if not sys.stderr.isatty():
        for count, item in enumerate(items, 1):
            yield item
            if count % 100 == 0:
                print_line(f"{count}/{total}", stderr=True)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    console = Console(stderr=True, soft_wrap=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, total, description=description)
