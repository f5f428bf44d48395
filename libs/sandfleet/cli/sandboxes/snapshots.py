"""`sandfleet snapshot`, `snapshots`, `delete-snapshot` and `fork`."""

import time
from typing import Annotated, Unpack

import typer
from rich.filesize import decimal

from sandfleet.cli.sandboxes.claim import as_sent, result_line
from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import KEPT, time_until
from sandfleet.cli.shared.options import ClaimId, Output, SandboxId
from sandfleet.cli.shared.output import Format, fail, print_json, print_table, short_duration
from sandfleet.cli.shared.progress import progress
from sandfleet.client import AsyncClient, SnapshotInfo
from sandfleet.client.options import ForkOptions, SnapshotOptions
from sandfleet.messages.snapshots import ForkReply, SnapshotReply, SnapshotsReply, SnapshotState

app = typer.Typer()

Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="By default all namespaces.")]


@app.command()
@client_command
async def snapshot(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
    **options: Unpack[SnapshotOptions],
) -> None:
    """Save a sandbox's files, so that `claim --snapshot` can start others with them."""
    with progress("Saving", _saved) as on_progress:
        taken = await client.snapshot(sandbox, claim=claim, on_progress=on_progress, **options)
    if output is Format.JSON:
        print_json(SnapshotReply(snapshot=taken).plain())
        return
    rows = [
        ("id", taken.id),
        ("name", taken.name),
        ("source", taken.sandbox),
        ("pool", taken.pool),
        ("image", taken.image),
        ("size", decimal(taken.size_bytes)),
        ("expires", _expiry(taken)),
        ("kept", KEPT),
    ]
    print_table(row for row in rows if row[1])


@app.command()
@client_command
async def snapshots(
    client: AsyncClient,
    sandbox: Annotated[str | None, typer.Option(help="Only those that were taken of this sandbox.")] = None,
    namespace: Namespace = None,
    output: Output = Format.TABLE,
) -> None:
    """Show your snapshots, newest first."""
    found = await client.snapshots(sandbox=sandbox, namespace=namespace)
    if output is Format.JSON:
        print_json(SnapshotsReply(snapshots=found).plain())
        return
    rows = [
        (s.id, s.name, s.namespace, s.pool, s.sandbox, s.state, decimal(s.size_bytes), _age(s), _expiry(s))
        for s in found
    ]
    print_table([("ID", "NAME", "NAMESPACE", "POOL", "SOURCE", "STATE", "SIZE", "AGE", "EXPIRES"), *rows])


@app.command()
@client_command
async def delete_snapshot(
    client: AsyncClient,
    snapshot: Annotated[str, typer.Argument(help="A snapshot's id or name.")],
    namespace: Namespace = None,
    output: Output = Format.TABLE,
) -> None:
    """Delete a snapshot. The sandboxes that were started from it stay."""
    deleted = await client.delete_snapshot(snapshot, namespace=namespace)
    if output is Format.JSON:
        print_json(SnapshotReply(snapshot=deleted).plain())
    else:
        typer.echo(f"deleted {deleted.id}")


@app.command()
@client_command
async def fork(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    count: Annotated[int, typer.Option(help="How many children to make, up to 100.")] = 1,
    output: Output = Format.TABLE,
    **options: Unpack[ForkOptions],
) -> None:
    """Start new sandboxes with a copy of a sandbox's files. Its processes are not copied."""
    with progress("Forking", _saved) as on_progress:
        made = await client.fork(sandbox, claim=claim, count=count, on_progress=on_progress, **options)
    if output is Format.JSON:
        print_json(ForkReply(id=made.id, done=True, children=list(map(as_sent, made.children))).plain())
    else:
        typer.echo("\n".join(result_line(child, output) for child in made.children))
    if made.sandboxes:
        hint = f"To release them: sandfleet release --batch {made.sandboxes[0].batch}"
        typer.echo(f"Forked {len(made.sandboxes)} of {count}. Kept: {KEPT}. {hint}", err=True)
    if errors := [child.error for child in made.children if child.error]:
        fail(f"{len(errors)} of {count} failed, the first with {errors[0]}")


def _saved(saved_bytes: int) -> str:
    return f"{decimal(saved_bytes)} saved so far"


def _age(snapshot: SnapshotInfo) -> str:
    return short_duration(time.time() - snapshot.created_at.timestamp())


def _expiry(snapshot: SnapshotInfo) -> str:
    return "" if snapshot.state == SnapshotState.SAVING else time_until(snapshot.expires_at) or "never"
