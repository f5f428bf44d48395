"""`sandfleet get`, `list`, `explain`, `release` and `pools`."""

from typing import Annotated, Unpack

import typer

from sandfleet.cli.sandboxes.pool_watch import watch_pools
from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import (
    print_pools,
    show_release,
    show_sandbox,
    show_sandboxes,
    state_of,
    time_until,
)
from sandfleet.cli.shared.options import BatchName, ClaimId, Output, SandboxId, Selector
from sandfleet.cli.shared.output import Format, print_json, print_table
from sandfleet.client import AsyncClient
from sandfleet.client.options import ReleaseOptions

app = typer.Typer()


@app.command()
@client_command
async def get(
    client: AsyncClient, sandbox: SandboxId = None, claim: ClaimId = None, output: Output = Format.TABLE
) -> None:
    """Show one of your sandboxes, or when and why it ended."""
    show_sandbox(await client.get(sandbox, claim=claim), output)


@app.command("list")
@client_command
async def list_sandboxes(
    client: AsyncClient, selector: Selector = None, batch: BatchName = None, output: Output = Format.TABLE
) -> None:
    """List your sandboxes."""
    show_sandboxes(await client.list(selector or "", batch=batch), output)


@app.command()
@client_command
async def explain(
    client: AsyncClient,
    claim: Annotated[str | None, typer.Argument(help="A claim's id.")] = None,
    as_option: Annotated[str | None, typer.Option("--claim", help="A claim's id, in place of CLAIM.")] = None,
    output: Output = Format.TABLE,
) -> None:
    """Show what a claim is doing and what holds it up, or how it ended."""
    if not (claim_id := claim or as_option):
        raise typer.BadParameter("give a claim's id", param_hint="CLAIM")
    found = await client.explain(claim_id)
    if output is Format.JSON:
        print_json(found.plain())
        return
    rows = [
        ("claim", found.claim),
        ("status", found.status),
        ("step", f"{found.step}: {found.message}"),
        ("cause", found.cause),
        ("pool", found.pool and f"{found.namespace}/{found.pool}"),
        ("gives up", time_until(found.deadline)),
        (
            "sandbox",
            found.sandbox and f"{found.sandbox.id} ({found.sandbox.name}), {state_of(found.sandbox)}",
        ),
        *(("failure", failure) for failure in found.failures),
    ]
    print_table(row for row in rows if row[1])


@app.command()
@client_command
async def release(
    client: AsyncClient,
    sandbox: SandboxId = None,
    output: Output = Format.TABLE,
    **options: Unpack[ReleaseOptions],
) -> None:
    """Delete your sandboxes, or cancel claims that wait."""
    show_release(await client.release(sandbox, **options), output)


@app.command()
@client_command
async def pools(
    client: AsyncClient,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="Only this namespace.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep the table up to date.")] = False,
    output: Output = Format.TABLE,
) -> None:
    """Show each pool's stock, and why it is short."""
    if watch:
        await watch_pools(client, namespace, output)
        return
    found = await client.pools(namespace)
    if output is Format.JSON:
        print_json({"pools": [pool.plain() for pool in found]})
    else:
        print_pools(found)
