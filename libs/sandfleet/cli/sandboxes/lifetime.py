"""`sandfleet extend`, `pause`, `resume`, `retain` and `update`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import Annotated, Unpack

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import show_sandbox
from sandfleet.cli.shared.options import ClaimId, Output, SandboxId, duration_option, parse_retention
from sandfleet.cli.shared.output import Format
from sandfleet.cli.shared.progress import progress
from sandfleet.client import AsyncClient, SandboxInfo, SandfleetError
from sandfleet.client.options import ExtendOptions, PauseOptions, ResumeOptions, WaitOptions
from sandfleet.client.snapshots import PROGRESS_SECONDS

app = typer.Typer()

Lifetime = Annotated[float, duration_option("How long the sandbox lives from now.", "--lifetime")]
Retention = Annotated[
    float,
    typer.Option(
        "--paused-retention", parser=parse_retention, metavar="DURATION", help="How long, or 'forever'."
    ),
]
Image = Annotated[str, typer.Option(help="An image that the pool allows, or the sandbox's original one.")]


@app.command()
@client_command
async def extend(
    client: AsyncClient,
    lifetime_seconds: Lifetime,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
    **options: Unpack[ExtendOptions],
) -> None:
    """Keep a sandbox for longer."""
    changed = await client.extend(sandbox, claim=claim, lifetime_seconds=lifetime_seconds, **options)
    end = changed.pauses_at or changed.expires_at
    is_later = end and end.timestamp() > time.time() + lifetime_seconds + 1
    if is_later and not options["shorten"] and changed.state != "paused":
        typer.echo("Its end was later than that already, and stays. --shorten would move it.", err=True)
    show_sandbox(changed, output)


@app.command()
@client_command
async def pause(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
    **options: Unpack[PauseOptions],
) -> None:
    """Stop a sandbox, and keep its processes and files for a resume. With --mode files, free its Pod."""
    async with _showing_progress("Pausing", client, sandbox, claim):
        paused = await client.pause(sandbox, claim=claim, **options)
    show_sandbox(paused, output)


@app.command()
@client_command
async def resume(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
    **options: Unpack[ResumeOptions],
) -> None:
    """Start a paused sandbox again, or one that lost its Pod after a pause had saved its files."""
    async with _showing_progress("Resuming", client, sandbox, claim):
        resumed = await client.resume(sandbox, claim=claim, **options)
    show_sandbox(resumed, output)


@app.command()
@client_command
async def retain(
    client: AsyncClient,
    paused_retention_seconds: Retention,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
) -> None:
    """Set how long a sandbox is kept while it is paused."""
    changed = await client.retain(sandbox, claim=claim, paused_retention_seconds=paused_retention_seconds)
    show_sandbox(changed, output)


@app.command()
@client_command
async def update(
    client: AsyncClient,
    image: Image,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
    **options: Unpack[WaitOptions],
) -> None:
    """Change the image of a sandbox's first container in place."""
    show_sandbox(await client.update(sandbox, claim=claim, image=image, **options), output)


@contextlib.asynccontextmanager
async def _showing_progress(
    doing: str, client: AsyncClient, sandbox: str | None, claim: str | None
) -> AsyncIterator[None]:
    began = time.monotonic()

    def describe(now: SandboxInfo) -> str:
        return f"{now.message or 'under way'} ({time.monotonic() - began:.0f}s)"

    async def follow() -> None:
        with progress(doing, describe) as show:
            while True:
                await asyncio.sleep(PROGRESS_SECONDS)
                with contextlib.suppress(SandfleetError):  # The call itself reports what is wrong.
                    show(await client.get(sandbox, claim=claim))

    following = asyncio.create_task(follow())
    try:
        yield
    finally:
        following.cancel()
        await asyncio.wait([following])
