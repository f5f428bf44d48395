"""`sandfleet admin`."""

from typing import Annotated

import typer

from sandfleet.cli.shared.display import show_release, show_sandboxes
from sandfleet.cli.shared.options import BatchName, ClaimId, NatsUrl, Output, SandboxId, Selector
from sandfleet.cli.shared.output import Format
from sandfleet.cli.shared.running import with_client

app = typer.Typer(help="List and release the sandboxes of any owner.", no_args_is_help=True)

Whose = Annotated[str | None, typer.Option(help="Only this owner's.")]


@app.command("list")
def list_sandboxes(
    selector: Selector = None,
    batch: BatchName = None,
    owner: Whose = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """List the claimed sandboxes of all owners, without their tokens."""
    found = with_client(
        lambda client: client.admin.list(selector or "", owner=owner, batch=batch), nats_url, None, output
    )
    show_sandboxes(found, output, with_owner=True)


@app.command()
def release(
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    selector: Selector = None,
    batch: BatchName = None,
    owner: Whose = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Delete anybody's sandbox. A claim, a selector or a batch needs --owner too."""
    reply = with_client(
        lambda client: client.admin.release(
            sandbox, owner=owner, claim=claim, selector=selector, batch=batch
        ),
        nats_url,
        None,
        output,
    )
    show_release(reply, output)
