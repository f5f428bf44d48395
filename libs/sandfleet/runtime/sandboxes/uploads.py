"""How another service reads an owner's upload from the snapshot keeper."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

from sandfleet.bus import Bus, BusError
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Reply
from sandfleet.messages.subjects import INTERNAL
from sandfleet.messages.uploads import part_count
from sandfleet.runtime.sandboxes.snapshots import KEEPER_SILENCE_SECONDS, RETRY_SECONDS
from sandfleet.runtime.tasks import one_ahead

READ = f"{INTERNAL}.uploads.read"
PUBLISHES = (READ,)
ANSWER_SECONDS = 10
NO_KEEPER = "no snapshot-keeper answers: uploads need that service"


class PartNeed(Model):
    """Asks for a part of the upload with this id. Without an id, it asks which upload has the hash."""

    owner: str
    hash: str
    id: str | None = None
    number: int = 0


class UploadFound(Reply):
    """The first line of an answer. The bytes of the part follow it."""

    id: str = ""
    size_bytes: int = 0


async def upload_size(bus: Bus, owner: str, files_hash: str) -> int | None:
    """None unless the upload is complete. Asking counts as a use, which keeps it."""
    try:
        found, _ = await _ask(bus, PartNeed(owner=owner, hash=files_hash))
    except SandfleetError as error:
        if error.code != Code.NOT_FOUND:
            raise
        return None
    return found.size_bytes


async def read_upload(bus: Bus, owner: str, files_hash: str) -> AsyncGenerator[bytes]:
    """Yields one upload whole, even if another replaces it. Raises not_found, data_loss or unavailable."""
    found, _ = await _ask(bus, PartNeed(owner=owner, hash=files_hash))

    async def parts() -> AsyncGenerator[bytes]:
        for number in range(part_count(found.size_bytes)):
            yield (await _ask(bus, PartNeed(owner=owner, hash=files_hash, id=found.id, number=number)))[1]

    async with contextlib.aclosing(one_ahead(parts())) as ahead:
        async for part in ahead:
            yield part


async def _ask(bus: Bus, need: PartNeed) -> tuple[UploadFound, bytes]:
    give_up_at = time.monotonic() + KEEPER_SILENCE_SECONDS
    while True:
        try:
            answer = await bus.request(READ, need.encode(), timeout=ANSWER_SECONDS)
        except BusError:
            failure = SandfleetError(Code.UNAVAILABLE, NO_KEEPER)
        else:
            line, _, content = answer.partition(b"\n")
            found = UploadFound.model_validate_json(line)
            if found.error is None:
                return found, content
            failure = SandfleetError(found.error.code, found.error.message, found.error.retryable)
        if not failure.retryable or time.monotonic() > give_up_at:
            raise failure
        await asyncio.sleep(RETRY_SECONDS)
