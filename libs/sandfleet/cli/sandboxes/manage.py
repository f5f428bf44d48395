"""get, list, explain, release and pools."""

from typing import Annotated

import typer

from sandfleet.cli.sandboxes.pool_watch import watch_pools
from sandfleet.cli.shared.display import (
    print_pools,
    show_release,
    show_sandbox,
    show_sandboxes,
    state_of,
    time_until,
)
from sandfleet.cli.shared.options import BatchName, ClaimId, NatsUrl, Output, Owner, SandboxId, Selector
from sandfleet.cli.shared.output import Format, print_json, print_table
from sandfleet.cli.shared.running import with_client

app = typer.Typer()


@app.command()
def get(
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Show one of your sandboxes, or when and why it ended."""
    show_sandbox(
        with_client(lambda client: client.get(sandbox, claim=claim), nats_url, owner, output), output
    )


@app.command("list")
def list_sandboxes(
    selector: Selector = None,
    batch: BatchName = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """List your sandboxes."""
    found = with_client(lambda client: client.list(selector or "", batch=batch), nats_url, owner, output)
    show_sandboxes(found, output)


@app.command()
def explain(
    claim: Annotated[str | None, typer.Argument(help="A claim's id.")] = None,
    as_option: Annotated[str | None, typer.Option("--claim", help="The same.")] = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Show what a claim is doing and what holds it up, or how it ended."""
    if not (claim_id := claim or as_option):
        raise typer.BadParameter("give a claim's id", param_hint="CLAIM")
    found = with_client(lambda client: client.explain(claim_id), nats_url, owner, output)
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
def release(
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    selector: Selector = None,
    batch: BatchName = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Delete your sandboxes, or cancel claims that wait."""
    reply = with_client(
        lambda client: client.release(sandbox, claim=claim, selector=selector, batch=batch),
        nats_url,
        owner,
        output,
    )
    show_release(reply, output)


@app.command()
def pools(
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="By default all.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Go on showing it as it changes.")] = False,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Show each pool's stock, and why it is short."""
    if watch:
        with_client(lambda client: watch_pools(client, namespace, output), nats_url, owner, output)
        return
    found = with_client(lambda client: client.pools(namespace), nats_url, owner, output)
    if output is Format.JSON:
        print_json({"pools": [pool.plain() for pool in found]})
    else:
        print_pools(found)
