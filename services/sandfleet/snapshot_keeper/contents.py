"""A snapshot's bytes in the store: numbered parts, and then a manifest that says that they are complete.

Parts are plain objects, because a multipart upload that is cut off leaves data that no listing shows.
"""

import asyncio
import hashlib
import re
import secrets
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.snapshot_keeper.metrics import STORE_FAULTS
from sandfleet.snapshot_keeper.store import Store

PART_BYTES = 4 * 2**20
PARTS_AT_ONCE = 3
MANIFEST = "manifest.json"
SETTLE_SECONDS = 5
_GROUP = re.compile(r"[A-Za-z0-9_-]+\.[0-9a-f-]{36}\.(?P<hub>[0-9a-f]{12})-[0-9a-f]{12}")


class Manifest(Model):
    size_bytes: int
    digest: str


def hub_mark(uid: str) -> str:
    return hashlib.sha256(uid.encode()).hexdigest()[:12]


def new_attempt(hub: str) -> str:
    """No two saves share a group, so none overwrites another."""
    return f"{hub}-{secrets.token_hex(6)}"


def hub_of(group: str) -> str | None:
    """The mark of the hub that wrote a group, if it is a snapshot at all."""
    match = _GROUP.fullmatch(group)
    return match["hub"] if match else None


def group_of(checkpoint: Checkpoint) -> str | None:
    """With the owner and the UID in it, no status can name what another owner or Checkpoint has stored."""
    group = f"{checkpoint.owner or ''}.{checkpoint.uid}.{checkpoint.attempt}"
    return group if hub_of(group) else None


def damaged(problem: str) -> SandfleetError:
    STORE_FAULTS.inc()
    return SandfleetError(Code.DATA_LOSS, f"the snapshot is damaged in the store: {problem}")


@dataclass(frozen=True)
class Contents:
    """What one save has put into the store."""

    store: Store
    group: str

    @classmethod
    def of(cls, store: Store, checkpoint: Checkpoint) -> Self | None:
        return cls(store, group) if (group := group_of(checkpoint)) else None

    async def write(self, parts: AsyncIterable[bytes]) -> Manifest:
        """Each part but the last has `PART_BYTES`. When this returns, all is durable."""
        digest, size = hashlib.sha256(), 0
        writes: deque[asyncio.Task[None]] = deque()
        try:
            async for part in parts:
                writes.append(asyncio.create_task(self.store.put(self.group, _part_name(size), part)))
                await asyncio.to_thread(digest.update, part)
                size += len(part)
                while writes and (len(writes) >= PARTS_AT_ONCE or writes[0].done()):
                    await asyncio.shield(writes[0])
                    writes.popleft()
            for write in writes:
                await asyncio.shield(write)
        finally:
            # A write that landed after the group's removal would bring the group back.
            await _end(writes, after_seconds=SETTLE_SECONDS)
        manifest = Manifest(size_bytes=size, digest=f"sha256:{digest.hexdigest()}")
        await self.store.put(self.group, MANIFEST, manifest.encode())
        return manifest

    async def manifest(self) -> Manifest | None:
        """None unless the save was completed."""
        found = await self.store.get(self.group, MANIFEST)
        try:
            return None if found is None else Manifest.model_validate_json(bytes(found))
        except ValidationError:
            return None

    async def missing_part(self, size_bytes: int) -> str | None:
        """The name of the first, by one listing. Only a read finds other damage."""
        stored = await self.store.objects(self.group)
        wanted = map(_part_name, range(0, size_bytes, PART_BYTES))
        return next((name for name in wanted if name not in stored), None)

    async def read(self, expected: Manifest) -> AsyncGenerator[memoryview]:
        """Raises data_loss in place of the last part, at the latest, unless all is as expected."""
        digest, size = hashlib.sha256(), expected.size_bytes
        if size <= 0:
            raise damaged("it is empty")
        ahead = iter(range(0, size, PART_BYTES))
        reads: deque[asyncio.Task[memoryview | None]] = deque()
        try:
            for offset in range(0, size, PART_BYTES):
                while len(reads) < PARTS_AT_ONCE and (start := next(ahead, None)) is not None:
                    reads.append(asyncio.create_task(self.store.get(self.group, _part_name(start))))
                part = await reads.popleft()
                if part is None or len(part) != min(PART_BYTES, size - offset):
                    problem = "is missing" if part is None else "has the wrong size"
                    raise damaged(f"part {_part_name(offset)} {problem}")
                await asyncio.to_thread(digest.update, part)
                if offset + PART_BYTES >= size and f"sha256:{digest.hexdigest()}" != expected.digest:
                    raise damaged("its digest is not the one that was saved")
                yield part
        finally:
            await _end(reads, after_seconds=0)

    async def remove(self) -> None:
        """The manifest goes first, so that what a crash leaves is known for garbage."""
        await self.store.delete(self.group, MANIFEST)
        await self.store.delete_group(self.group)


async def in_parts(pieces: AsyncIterable[bytes], stall_seconds: float) -> AsyncGenerator[bytes]:
    """Raises timeout if the pieces of one part take longer than `stall_seconds` to come."""
    pending, has_ended, iterator = bytearray(), False, aiter(pieces)
    while not has_ended:
        try:
            async with asyncio.timeout(stall_seconds):
                while len(pending) < PART_BYTES:
                    pending += await anext(iterator)
                    await asyncio.sleep(0)  # A sandbox may send its bytes one by one.
        except StopAsyncIteration:
            has_ended = True
        except TimeoutError:
            problem = (
                f"the sandbox sent less than {PART_BYTES >> 20} MiB of its snapshot in {stall_seconds:g} s"
            )
            raise SandfleetError(Code.TIMEOUT, problem) from None
        if pending:
            part = bytes(memoryview(pending)[:PART_BYTES])
            del pending[:PART_BYTES]
            yield part


def _part_name(offset: int) -> str:
    return f"{offset // PART_BYTES:08d}"


async def _end(tasks: deque[asyncio.Task[Any]], *, after_seconds: float) -> None:
    try:
        if tasks and after_seconds:
            await asyncio.wait(tasks, timeout=after_seconds)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
