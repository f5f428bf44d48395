"""Sending an archive to the snapshot keeper, in parts."""

import asyncio
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from typing import TypeVar

from sandfleet.client.link import Link
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import Request
from sandfleet.messages.uploads import (
    PART_BYTES,
    UploadPartReply,
    UploadPartRequest,
    UploadStatusReply,
    UploadStatusRequest,
)

PARTS_AT_ONCE = 4
# Long enough for a standby keeper to take over.
PATIENCE_SECONDS = 30

R = TypeVar("R", bound=Reply)


async def has_upload(link: Link, files_hash: str) -> bool:
    request = UploadStatusRequest.check({"hash": files_hash})
    return (await _ask(link, "upload-status", request, UploadStatusReply)).present


async def send_upload(link: Link, files_hash: str, size_bytes: int, chunks: AsyncIterable[bytes]) -> None:
    """Returns once the upload is complete. The last part goes only after all the others are stored."""
    if size_bytes < 1:
        raise SandfleetError(Code.INVALID, "the upload is empty, and so is no tar archive")
    fields = {"hash": files_hash, "id": secrets.token_hex(8), "sizeBytes": size_bytes}
    sending: list[asyncio.Task[UploadPartReply]] = []
    try:
        number = 0
        async for content in _in_parts(chunks, size_bytes):
            is_last = number * PART_BYTES + len(content) == size_bytes
            while len(sending) >= (1 if is_last else PARTS_AT_ONCE):
                await sending.pop(0)
            part = UploadPartRequest.carrying(content, number=number, **fields)
            sending.append(asyncio.create_task(_ask(link, "upload-part", part, UploadPartReply)))
            number += 1
        if not (await sending.pop()).complete:
            raise SandfleetError(Code.TIMEOUT, "the upload stalled, and its first parts have expired")
    finally:
        for task in sending:
            task.cancel()
        await asyncio.gather(*sending, return_exceptions=True)


async def _in_parts(chunks: AsyncIterable[bytes], size_bytes: int) -> AsyncIterator[bytes]:
    """Yields the last part only if the chunks have exactly the size."""
    pending, received = bytearray(), 0
    async for chunk in chunks:
        if (received := received + len(chunk)) > size_bytes:
            raise SandfleetError(Code.INVALID, f"the upload has more than its {size_bytes} bytes")
        pending += chunk
        while len(pending) > PART_BYTES:
            yield bytes(pending[:PART_BYTES])
            del pending[:PART_BYTES]
    if received < size_bytes:
        raise SandfleetError(Code.INVALID, f"the upload ended after {received} of its {size_bytes} bytes")
    yield bytes(pending)


async def _ask(link: Link, verb: str, request: Request, reply_type: type[R]) -> R:
    return await link.ask(verb, request, reply_type, patience_seconds=PATIENCE_SECONDS)
