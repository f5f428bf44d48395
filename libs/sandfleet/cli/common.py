"""Options, output and error handling that the commands share."""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from enum import StrEnum
from typing import Annotated, Any, NoReturn, TypeVar

import orjson
import typer
from rich.cells import cell_len

from sandfleet.bus import BusError
from sandfleet.client import AsyncClient
from sandfleet.client.connection import as_sandfleet_error
from sandfleet.messages import durations
from sandfleet.messages.errors import SandfleetError

INTERRUPTED = 130

T = TypeVar("T")


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"


def parse_duration(text: str | float) -> float:
    try:
        return durations.parse_duration(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def variables(entries: list[str] | None) -> dict[str, str] | None:
    """A bare NAME takes its value from our own environment, which keeps it off the command line."""
    found = {}
    for name, equals, value in (entry.partition("=") for entry in entries or ()):
        if not equals and name not in os.environ:
            raise typer.BadParameter(f"{name!r} is not set here; give NAME=VALUE", param_hint="--env")
        found[name] = value if equals else os.environ[name]
    return found or None


def duration_option(help_: str) -> Any:
    return typer.Option(parser=parse_duration, metavar="DURATION", help=help_)


Output = Annotated[Format, typer.Option("--output", "-o", help="A table for people, or JSON for programs.")]
NatsUrl = Annotated[
    str | None, typer.Option("--nats-url", help="By default $SANDFLEET_NATS_URL, else $NATS_URL.")
]
Owner = Annotated[
    str | None, typer.Option(help="Whom to act as. By default $SANDFLEET_OWNER, else 'default'.")
]
SandboxId = Annotated[str | None, typer.Argument(metavar="[SANDBOX]", help="A sandbox's id.")]
ClaimId = Annotated[str | None, typer.Option("--claim", help="A claim's id, in place of SANDBOX.")]
Selector = Annotated[str | None, typer.Option("--selector", "-l", help="Labels to match, as for kubectl.")]
BatchName = Annotated[str | None, typer.Option("--batch", help="The name of a batch of claims.")]


def with_client(
    work: Callable[[AsyncClient], Awaitable[T]], nats_url: str | None, owner: str | None, output: Format
) -> T:
    async def connected() -> T:
        client = AsyncClient(nats_url, owner=owner)
        try:
            return await work(client)
        finally:
            await client.close()

    return run(connected(), output)


def run(work: Coroutine[Any, Any, T], output: Format = Format.TABLE) -> T:
    """Ctrl-C, SIGTERM and SIGHUP cancel the work, which lets a waiting claim withdraw itself."""

    async def until_terminated() -> T:
        task = asyncio.current_task()
        assert task
        if sys.platform != "win32":
            for ending in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(ending) is not signal.SIG_IGN:  # As under nohup.
                    asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
        try:
            return await work
        except BusError as error:
            raise as_sandfleet_error(error) from None

    try:
        return asyncio.run(until_terminated())
    except SandfleetError as error:
        if output is Format.JSON:
            print_json({"error": error.info.plain()})
        fail(str(error))
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise typer.Exit(INTERRUPTED) from None


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {printable(message)}", err=True)
    raise typer.Exit(1)


def printable(text: str) -> str:
    """Others wrote much of what we show, and it must not steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def print_json(value: object) -> None:
    typer.echo(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Never wraps or cuts a cell, so that an id can be copied and a line can be piped."""
    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        typer.echo("  ".join(padded).rstrip())


def short_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
