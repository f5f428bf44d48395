"""When and why claimed sandboxes ended, which outlives them by a day."""

from sandfleet.bus import Bus, Mismatch
from sandfleet.bus.streams import last_message
from sandfleet.messages import subjects
from sandfleet.messages.replies import SandboxInfo

PUBLISHES = f"{subjects.ENDINGS}.>"


async def note_ending(bus: Bus, ended: SandboxInfo) -> bool:
    """The first word on a sandbox stands. Returns whether this was it."""
    try:
        await bus.store(_subject(ended.id), ended.encode(), after=0)
    except Mismatch:
        return False
    return True


async def find_ending(bus: Bus, sandbox_id: str) -> SandboxInfo | None:
    found = await last_message(bus, subjects.ENDINGS_STREAM, _subject(sandbox_id))
    return SandboxInfo.model_validate_json(found.body) if found else None


def _subject(sandbox_id: str) -> str:
    return f"{subjects.ENDINGS}.{sandbox_id}"
