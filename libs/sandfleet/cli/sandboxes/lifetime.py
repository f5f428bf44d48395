"""`sandfleet extend`, `pause`, `resume` and `update`."""

import time
from typing import Annotated, Unpack

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import show_sandbox
from sandfleet.cli.shared.options import ClaimId, Output, SandboxId, duration_option
from sandfleet.cli.shared.output import Format
from sandfleet.client import AsyncClient
from sandfleet.client.options import ExtendOptions, PauseOptions, ResumeOptions, WaitOptions

app = typer.Typer()

Lifetime = Annotated[float, duration_option("How long the sandbox lives from now.", "--lifetime")]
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
    """Stop a sandbox's Pod. Its volumes, id and token are kept; its memory and other files are not."""
    show_sandbox(await client.pause(sandbox, claim=claim, **options), output)


@app.command()
@client_command
async def resume(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
    **options: Unpack[ResumeOptions],
) -> None:
    """Start a paused sandbox again."""
    show_sandbox(await client.resume(sandbox, claim=claim, **options), output)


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
