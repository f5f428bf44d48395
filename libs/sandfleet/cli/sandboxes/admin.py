"""`sandfleet admin`."""

from typing import Annotated, Unpack

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import show_release, show_sandbox, show_sandboxes
from sandfleet.cli.shared.options import BatchName, Output, SandboxId, Selector
from sandfleet.cli.shared.output import Format
from sandfleet.client import AsyncClient
from sandfleet.client.options import AdminReleaseOptions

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
