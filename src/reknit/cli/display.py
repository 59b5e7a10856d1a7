"""Prints tables, JSON and progress bars, and holds the arguments that several commands share."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import typer

from reknit.errors import ConfigError
from reknit.storage import RetryingStore, is_bucket, open_store

STORAGE_TIMEOUT = 90.0
"""How long a command waits for storage. It outlasts an outage of a minute."""

Directory = Annotated[str, typer.Argument(metavar="DIR", help="The run's directory or bucket URL.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def open_existing(directory: str) -> RetryingStore:
    store = open_store(directory, timeout=STORAGE_TIMEOUT)
    if not is_bucket(store.location) and not os.path.isdir(store.location):
        raise ConfigError(f"{store.location} is not a directory. Give the one that the run saves to.")
    return store


def print_json(value: Any) -> None:
    print(msgspec.json.format(msgspec.json.encode(value), indent=2).decode())


def print_table(rows: Iterable[Iterable[object]]) -> None:
    """Print rows in aligned columns. Nothing is wrapped or cut, so that names can be copied."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def plain(value: object) -> str:
    """Return text with spaces for control characters, so that stored text cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(value))


def clock(timestamp: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))
    except (OverflowError, OSError):
        return "an impossible time"


@contextmanager
def progress(label: str, nbytes: int) -> Iterator[Callable[[int], object]]:
    """Show a progress bar if `stderr` is a terminal, and yield the function that advances it."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TransferSpeedColumn(),
    )
    with bars.Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(label, total=nbytes)
        yield lambda done: bar.advance(task, done)
