"""Shows on standard error how far a long call has come."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import typer
from rich.console import Console
from rich.text import Text

from sandfleet.cli.shared.output import printable

# Between two lines of progress, where there is no terminal on which to redraw one.
LINE_SECONDS = 5

T = TypeVar("T")


@contextlib.contextmanager
def progress(doing: str, describe: Callable[[T], str]) -> Iterator[Callable[[T], None]]:
    """Yields the function to report to. Nothing is shown before the first report."""
    console, next_line_at = Console(stderr=True), 0.0
    status = console.status(doing)

    def show(report: T) -> None:
        nonlocal next_line_at
        text = printable(f"{doing}: {describe(report)}")
        if console.is_terminal:
            status.update(Text(text))
            status.start()
        elif time.monotonic() >= next_line_at:
            next_line_at = time.monotonic() + LINE_SECONDS
            typer.echo(text, err=True)

    try:
        yield show
    finally:
        status.stop()
