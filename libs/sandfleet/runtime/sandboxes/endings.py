"""When and why claimed sandboxes ended, which outlives them by a day."""

import contextlib

from sandfleet.bus import Bus, SequenceConflict
from sandfleet.bus.streams import last_message
from sandfleet.messages import subjects
from sandfleet.messages.replies import SandboxInfo

PUBLISHES = (
    f"{subjects.ENDINGS}.>",
    *(f"$JS.API.STREAM.{verb}.{subjects.ENDINGS_STREAM}" for verb in ("INFO", "MSG.GET")),
)


class _Note(SandboxInfo):
    in_doubt: bool = False


async def note_ending(bus: Bus, ended: SandboxInfo) -> bool:
    """The first word on a sandbox stands, unless it is in doubt. Returns whether this one does."""
    subject = _subject(ended.id)
    with contextlib.suppress(SequenceConflict):
        await bus.publish_acked(subject, ended.encode(), after=0)
        return True
    first = await last_message(bus, subjects.ENDINGS_STREAM, subject)
    # A deletion with no other cause is the one that was in doubt.
    if first and _Note.model_validate_json(first.body).in_doubt and ended.reason != "deleted":
        with contextlib.suppress(SequenceConflict):
            await bus.publish_acked(subject, ended.encode(), after=first.sequence)
            return True
    return False


async def presume_ending(bus: Bus, ended: SandboxInfo) -> bool:
    """For one that may come back, so its real ending can replace this. Returns whether this is the first."""
    with contextlib.suppress(SequenceConflict):
        await bus.publish_acked(_subject(ended.id), _Note(**vars(ended), in_doubt=True).encode(), after=0)
        return True
    return False


async def doubt_ending(bus: Bus, ended: SandboxInfo) -> None:
    """For one that was noted ahead of a delete that then got no answer."""
    await bus.publish_acked(_subject(ended.id), _Note(**vars(ended), in_doubt=True).encode())


async def find_ending(bus: Bus, sandbox_id: str) -> SandboxInfo | None:
    found = await last_message(bus, subjects.ENDINGS_STREAM, _subject(sandbox_id))
    return SandboxInfo.model_validate_json(found.body) if found else None


def _subject(sandbox_id: str) -> str:
    return f"{subjects.ENDINGS}.{sandbox_id}"
