"""What the commands print. Markup is off, so that brackets in a user's path stay text."""

from collections.abc import Collection, Iterable
from itertools import islice
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
error_console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def progress_bars() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=error_console,
        transient=True,
        disable=not error_console.is_terminal,
    )


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    with progress_bars() as bars:
        yield from bars.track(items, total=total, description=description)


def some_of(names: Collection[str], limit: int = 10) -> str:
    return ", ".join(islice(names, limit)) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def print_rows(rows: list[list[str]]) -> None:
    """In columns, never cut to the terminal's width: a number that lost digits would mislead."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        console.print("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    console.print()
