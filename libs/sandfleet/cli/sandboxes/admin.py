"""`sandfleet admin`."""

from typing import Annotated, Unpack

import typer

from sandfleet.cli.sandboxes.reports import (
    Batch,
    ReportFormat,
    ReportOutput,
    checked,
    show_batches,
    show_report,
)
from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import show_release, show_sandbox, show_sandboxes
from sandfleet.cli.shared.options import BatchName, Output, SandboxId, Selector
from sandfleet.cli.shared.output import Format
from sandfleet.client import AsyncClient
from sandfleet.client.options import AdminReleaseOptions
from sandfleet.client.reports import BatchesOptions, ReportOptions

app = typer.Typer(help="Show and release the sandboxes of any owner.", no_args_is_help=True)

Whose = Annotated[str | None, typer.Option(help="Only this owner's sandboxes.")]


@app.command()
@client_command
async def get(
    client: AsyncClient,
    sandbox: Annotated[str, typer.Argument(help="The sandbox's id.")],
    output: Output = Format.TABLE,
) -> None:
    """Show anybody's sandbox without its tokens, or when and why it ended."""
    found = await client.admin.get(sandbox)
    show_sandbox(found, output, ("owner", found.owner))


@app.command("list")
@client_command
async def list_sandboxes(
    client: AsyncClient,
    selector: Selector = None,
    batch: BatchName = None,
    owner: Whose = None,
    output: Output = Format.TABLE,
) -> None:
    """List the claimed sandboxes of all owners, without their tokens."""
    show_sandboxes(await client.admin.list(selector or "", owner=owner, batch=batch), output, with_owner=True)


@app.command()
@client_command
async def release(
    client: AsyncClient,
    sandbox: SandboxId = None,
    output: Output = Format.TABLE,
    **options: Unpack[AdminReleaseOptions],
) -> None:
    """Delete anybody's sandbox. A claim, a selector or a batch needs --owner too."""
    show_release(await client.admin.release(sandbox, **options), output)


@app.command()
@client_command
async def report(
    client: AsyncClient,
    batch: Batch,
    owner: Annotated[str, typer.Option(help="Whose batch it is.")],
    output: ReportOutput = ReportFormat.TABLE,
    **options: Unpack[ReportOptions],
) -> None:
    """Show the report of anybody's batch."""
    show_report(await client.admin.report(batch, owner=owner, **checked(options, output)), output)


@app.command()
@client_command
async def batches(
    client: AsyncClient,
    owner: Annotated[str | None, typer.Option(help="Only this owner's batches.")] = None,
    output: Output = Format.TABLE,
    **options: Unpack[BatchesOptions],
) -> None:
    """List the batches of all owners."""
    show_batches(await client.admin.batches(owner=owner, **options), output, with_owner=True)
