"""`sandfleet pools --watch`."""

import asyncio
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NoReturn

import orjson
import typer
from rich.console import Console
from rich.live import Live
from rich.text import Text

from sandfleet.cli.shared.display import pools_in_order, print_pools
from sandfleet.cli.shared.output import Format, printable
from sandfleet.client import AsyncClient, PoolInfo
from sandfleet.client.link import PATIENCE_SECONDS
from sandfleet.messages.errors import SandfleetError

POLL_SECONDS = 1
# Long enough for the client to give up by itself and say why.
ANSWER_SECONDS = PATIENCE_SECONDS + 2


@dataclass(frozen=True)
class _View:
    pools: list[PoolInfo]
    seen_at: datetime
    trouble: str | None = None
    """Why there has been no answer since."""

    @property
    def caption(self) -> str:
        when = f"As of {self.seen_at:%H:%M:%S}"
        return f"{when}. Out of date, and trying again: {printable(self.trouble)}" if self.trouble else when


async def watch_pools(client: AsyncClient, namespace: str | None, output: Format) -> NoReturn:
    """Shows the pools until interrupted. Only the first request must succeed, to catch a wrong address."""

    async def look() -> _View:
        return _View(pools_in_order(await client.pools(namespace)), datetime.now().astimezone())

    view, console = await look(), Console()
    is_live = output is Format.TABLE and sys.stdout.isatty() and console.is_interactive
    with _redrawn(console) if is_live else contextlib.nullcontext(_Changes(output).show) as show:
        while True:
            show(view)
            await asyncio.sleep(POLL_SECONDS)
            try:
                async with asyncio.timeout(ANSWER_SECONDS):
                    view = await look()
            except TimeoutError:
                view = replace(view, trouble=f"no claimer answered within {ANSWER_SECONDS} s")
            except SandfleetError as error:
                if not error.retryable:
                    raise
                view = replace(view, trouble=error.message)


@contextlib.contextmanager
def _redrawn(console: Console) -> Iterator[Callable[[_View], None]]:
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:

        def show(view: _View) -> None:
            with contextlib.redirect_stdout(io.StringIO()) as table:
                print_pools(view.pools)
            # The caption goes first, since a table that is taller than the terminal loses its end.
            caption = (view.caption, "bold red" if view.trouble else "dim")
            live.update(Text.assemble(caption, "\n", table.getvalue().rstrip()), refresh=True)

        yield show


class _Changes:
    """For a pipe: the pools when they differ, and on standard error when answers stop and start again."""

    def __init__(self, output: Format) -> None:
        self._output = output
        self._last: _View | None = None

    def show(self, view: _View) -> None:
        last, self._last = self._last, view
        if last and bool(last.trouble) != bool(view.trouble):
            typer.echo(view.caption if view.trouble else "Up to date again", err=True)
        if last and last.pools == view.pools:
            return
        if self._output is Format.JSON:
            typer.echo(orjson.dumps({"pools": [pool.plain() for pool in view.pools]}).decode())
        else:
            typer.echo(f"\n{view.caption}" if last else view.caption)
            print_pools(view.pools)
