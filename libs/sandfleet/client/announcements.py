"""Announcing demand, and waiting until its sandboxes are warm."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Annotated, Any, TypedDict

from sandfleet.client.link import Link
from sandfleet.client.options import Seconds, Switch, Text
from sandfleet.messages.announcements import (
    ENDED_STATES,
    AnnouncementInfo,
    AnnouncementReply,
    AnnouncementRequest,
    AnnouncementState,
    ExpectRequest,
)
from sandfleet.messages.errors import Code, SandfleetError

POLL_SECONDS = 0.5
SCHEDULED_POLL_SECONDS = 5

WarmingProgress = Callable[[AnnouncementInfo], object] | None


class ExpectOptions(TypedDict, total=False):
    in_seconds: Annotated[Seconds, "How long from now the claims will begin, up to a day. By default now."]
    hold_seconds: Annotated[
        Seconds, "For how long after that to keep the unclaimed ones, up to an hour. By default 10 minutes."
    ]
    template: Annotated[Text, "A built template, as name, name:tag or name:buildID, in place of a pool."]
    namespace: Annotated[Text, "The namespace of the pool or the template. By default 'default'."]
    id: Annotated[Text, "The announcement's id, which makes it safe to repeat. Random by default."]
    any_owner: Annotated[Switch, "Let every owner's claims use it up, and not only yours."]


async def expect(link: Link, fields: dict[str, Any]) -> AnnouncementInfo:
    if fields.get("id") is None:
        fields = fields | {"id": f"a-{secrets.token_hex(8)}"}
    return (await link.ask("expect", ExpectRequest.check(fields), AnnouncementReply)).announcement


async def get_announcement(link: Link, announcement_id: str) -> AnnouncementInfo:
    request = AnnouncementRequest.check({"id": announcement_id})
    return (await link.ask("announcement", request, AnnouncementReply)).announcement


async def wait_until_warm(
    link: Link, announcement_id: str, timeout_seconds: float | None, on_progress: WarmingProgress
) -> AnnouncementInfo:
    give_up_at = None if timeout_seconds is None else time.monotonic() + timeout_seconds
    while True:
        found = await get_announcement(link, announcement_id)
        if found.state in (AnnouncementState.READY, AnnouncementState.USED):
            return found
        if found.state in ENDED_STATES:
            code = Code.QUOTA_EXCEEDED if found.state == AnnouncementState.REFUSED else Code.WRONG_STATE
            raise SandfleetError(code, f"announcement {found.id} is {found.state}: {found.message}", False)
        how_far = f"{found.ready} of {found.count - found.used} are ready; {found.message}"
        if give_up_at is None and found.state == AnnouncementState.BLOCKED and _is_due(found):
            raise SandfleetError(Code.NO_STOCK, how_far)
        pause = SCHEDULED_POLL_SECONDS if found.state == AnnouncementState.SCHEDULED else POLL_SECONDS
        if give_up_at is not None and (pause := min(pause, give_up_at - time.monotonic())) <= 0:
            raise SandfleetError(Code.TIMEOUT, how_far)
        if on_progress:
            on_progress(found)
        await asyncio.sleep(pause)


def _is_due(announcement: AnnouncementInfo) -> bool:
    return time.time() >= announcement.due_at.timestamp()
