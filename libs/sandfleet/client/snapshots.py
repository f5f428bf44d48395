"""Taking a snapshot and forking, which are followed by repeating their requests."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from sandfleet.client.batch import BatchResult, S
from sandfleet.client.link import Link
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import ClaimResult, Kept
from sandfleet.messages.requests import ReleaseRequest
from sandfleet.messages.snapshots import (
    DeleteSnapshotRequest,
    ForkReply,
    ForkRequest,
    SnapshotInfo,
    SnapshotReply,
    SnapshotRequest,
    SnapshotState,
)

# Each repeat may reach another claimer, so this also outlasts one that dies.
PROGRESS_SECONDS = 1
UNDO_SECONDS = 5

Progress = Callable[[int], object] | None
"""Called about once a second with the bytes that are saved so far."""


@dataclass(frozen=True)
class Fork(Generic[S]):
    """The outcome of a fork. Its children are in the batch `fork.id`, unless it named another."""

    id: str
    children: list[BatchResult[S]]
    """One for each that was asked for, with a sandbox or an error."""
    kept: Kept

    @property
    def sandboxes(self) -> list[S]:
        """The children that got a sandbox."""
        return [child.sandbox for child in self.children if child.sandbox]


async def take_snapshot(link: Link, fields: dict[str, Any], on_progress: Progress) -> SnapshotInfo:
    """If it is cancelled, so is the save, unless the caller has an id by which to ask again."""
    request = SnapshotRequest.check(_repeatable(fields, "s"))

    async def ask() -> SnapshotInfo:
        return (await link.ask("snapshot", request, SnapshotReply)).snapshot

    try:
        while (snapshot := await ask()).state == SnapshotState.SAVING:
            if on_progress:
                on_progress(snapshot.size_bytes)
    except asyncio.CancelledError:
        if fields.get("id") is None:
            with contextlib.suppress(SandfleetError, TimeoutError):
                async with asyncio.timeout(UNDO_SECONDS):
                    request.wait_seconds = 0
                    if (unwanted := await ask()).name is None:  # With its name, it has replaced another.
                        deletion = DeleteSnapshotRequest(snapshot=unwanted.id)
                        await link.ask("delete-snapshot", deletion, SnapshotReply)
        raise
    return snapshot


async def fork(
    link: Link, fields: dict[str, Any], on_progress: Progress, adopt: Callable[[ClaimResult], S]
) -> Fork[S]:
    """If it is cancelled, its children are released, unless the caller has an id by which to ask again."""
    request = await link.sealed(ForkRequest.check(_repeatable(fields, "f")))
    try:
        while not (reply := await link.ask("fork", request, ForkReply)).done:
            if on_progress:
                on_progress(reply.saved_bytes)
    except asyncio.CancelledError:
        if fields.get("id") is None:
            with contextlib.suppress(SandfleetError, TimeoutError):
                async with asyncio.timeout(UNDO_SECONDS):
                    await _release_children(link, request)
        raise
    return Fork(reply.id, [_child(result, adopt) for result in reply.children], reply.kept)


async def _release_children(link: Link, request: ForkRequest) -> None:
    if request.batch is None:
        await link.release_all("release", ReleaseRequest(batch=request.id))
        return
    children = (ReleaseRequest(claim=f"{request.id}-{index}") for index in range(request.count))
    await asyncio.gather(*(link.release_all("release", child) for child in children), return_exceptions=True)


def _repeatable(fields: dict[str, Any], prefix: str) -> dict[str, Any]:
    given = fields.get("id")
    request_id = f"{prefix}-{secrets.token_hex(8)}" if given is None else given
    return fields | {"id": request_id, "waitSeconds": PROGRESS_SECONDS}


def _child(result: ClaimResult, adopt: Callable[[ClaimResult], S]) -> BatchResult[S]:
    try:
        return BatchResult(result.id or "", adopt(result))
    except SandfleetError as error:
        return BatchResult(result.id or "", error=error)
