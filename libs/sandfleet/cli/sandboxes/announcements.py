"""`sandfleet expect`, `announcement`, `announcements` and `cancel-announcement`."""

import time
from typing import Annotated, Unpack

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import time_until
from sandfleet.cli.shared.options import Output, parse_duration
from sandfleet.cli.shared.output import Format, print_json, print_table
from sandfleet.cli.shared.progress import progress
from sandfleet.client import AnnouncementInfo, AsyncClient
from sandfleet.client.announcements import ExpectOptions
from sandfleet.messages.announcements import ENDED_STATES, AnnouncementReply, AnnouncementsReply

app = typer.Typer()

Id = Annotated[str, typer.Argument(help="An announcement's id.")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Return once all are ready. Fail if it is blocked when it is due.")
]
Timeout = Annotated[
    float | None,
    typer.Option(parser=parse_duration, metavar="DURATION", help="Wait, for this long, blocked or not."),
]


@app.command()
@client_command
async def expect(
    client: AsyncClient,
    count: Annotated[int, typer.Option(help="How many sandboxes you will claim.")],
    pool: Annotated[str | None, typer.Argument(help="The name of a SandboxSet.")] = None,
    wait: Wait = False,
    timeout: Timeout = None,
    output: Output = Format.TABLE,
    **options: Unpack[ExpectOptions],
) -> None:
    """Announce claims that are to come, so that the fleet has their sandboxes warm in time."""
    made = await client.expect(pool, count=count, **options)
    if wait or timeout is not None:
        typer.echo(f"Announced. To cancel it: sandfleet cancel-announcement {made.id}", err=True)
        made = await _wait(client, made.id, timeout)
    _show(made, output)


@app.command()
@client_command
async def announcement(
    client: AsyncClient, id: Id, wait: Wait = False, timeout: Timeout = None, output: Output = Format.TABLE
) -> None:
    """Show an announcement with each cluster's share, or wait for it."""
    waits = wait or timeout is not None
    _show(await (_wait(client, id, timeout) if waits else client.announcement(id)), output)


@app.command()
@client_command
async def announcements(client: AsyncClient, output: Output = Format.TABLE) -> None:
    """Show your announcements."""
    found = await client.announcements()
    if output is Format.JSON:
        print_json(AnnouncementsReply(announcements=found).plain())
        return
    rows = [
        (a.id, a.namespace, a.template or a.pool, a.state, a.count, a.ready, a.used, *_times(a), a.message)
        for a in found
    ]
    print_table(
        [("ID", "NAMESPACE", "OF", "STATE", "COUNT", "READY", "USED", "DUE", "ENDS", "MESSAGE"), *rows]
    )


@app.command()
@client_command
async def cancel_announcement(
    client: AsyncClient,
    id: Id,
    output: Output = Format.TABLE,
) -> None:
    """Let go of the sandboxes that are warm for an announcement. Those that you have claimed stay."""
    ended = await client.cancel_announcement(id)
    if output is Format.JSON:
        print_json(AnnouncementReply(announcement=ended).plain())
    else:
        typer.echo(f"{ended.id} is {ended.state}")


async def _wait(client: AsyncClient, announcement: str, timeout: float | None) -> AnnouncementInfo:
    with progress("Waiting", _how_far) as on_progress:
        return await client.wait_for_announcement(
            announcement, timeout_seconds=timeout, on_progress=on_progress
        )


def _how_far(announcement: AnnouncementInfo) -> str:
    return f"{announcement.ready} of {announcement.count - announcement.used} ready, {announcement.message}"


def _show(announcement: AnnouncementInfo, output: Format) -> None:
    if output is Format.JSON:
        print_json(AnnouncementReply(announcement=announcement).plain())
        return
    due, ends = _times(announcement)
    rows = [
        ("id", announcement.id),
        ("template", announcement.template),
        ("pool", announcement.pool),
        ("state", announcement.state),
        ("message", announcement.message),
        ("count", f"{announcement.count}: {announcement.ready} ready, {announcement.used} used"),
        ("due", due),
        ("ends", ends),
        *(
            (
                f"in {each.name}",
                f"{each.ready} of {each.share} ready" + (f"; {each.problem}" if each.problem else ""),
            )
            for each in announcement.clusters
        ),
    ]
    print_table(row for row in rows if row[1])


def _times(announcement: AnnouncementInfo) -> tuple[str | None, str | None]:
    if announcement.state in ENDED_STATES:
        return None, None
    is_due = announcement.due_at.timestamp() <= time.time()
    return "now" if is_due else time_until(announcement.due_at), time_until(announcement.ends_at)
