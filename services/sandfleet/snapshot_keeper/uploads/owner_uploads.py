"""One owner's uploads in the store, and what the leader knows of them."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable
from typing import Self

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.uploads import UploadPartRequest
from sandfleet.snapshot_keeper.metrics import STORE_FAULTS
from sandfleet.snapshot_keeper.settings import SnapshotKeeperSettings
from sandfleet.snapshot_keeper.store import Store
from sandfleet.snapshot_keeper.uploads import room
from sandfleet.snapshot_keeper.uploads.layout import COMPLETE, Upload, uploads_in

# How far the time of last use in the store may lag, which only the next leader notices.
MARK_SECONDS = 600
CHECKSUM_BYTES = 32


class OwnerUploads:
    """An upload counts with its whole size from its first part, and as present once it is marked."""

    def __init__(
        self, store: Store, group: str, settings: SnapshotKeeperSettings, now: Callable[[], float]
    ) -> None:
        self._store = store
        self._group = group
        self._settings = settings
        self._now = now
        self._uploads: dict[tuple[str, str], Upload] = {}
        self._present: dict[str, Upload] = {}
        self._is_loaded = False
        # Over all that adds, marks or removes an upload. Parts are written and read outside it.
        self._lock = asyncio.Lock()

    @property
    def size_bytes(self) -> int:
        return sum(each.size_bytes for each in self._uploads.values())

    @property
    def is_empty(self) -> bool:
        return not self._uploads

    async def loaded(self) -> Self:
        if not self._is_loaded:
            async with self._lock:
                if not self._is_loaded:
                    await self._load()
        return self

    async def find(self, files_hash: str) -> Upload | None:
        """The complete upload with this hash, which is now in use."""
        async with self._lock:
            if upload := self._present.get(files_hash):
                upload.used_at = self._now()
                if upload.used_at - (upload.marked_at or 0) > MARK_SECONDS:
                    await self._mark(upload)
            return upload

    async def write(self, part: UploadPartRequest) -> bool:
        """Returns whether the upload is complete."""
        async with self._lock:
            upload = self._uploads.get((part.hash, part.id)) or await self._admit(part)
            upload.used_at = self._now()
        if upload.size_bytes != part.size_bytes:
            raise SandfleetError(Code.CONFLICT, f"upload {part.id} was begun with {upload.size_bytes} bytes")
        if part.number not in upload.parts:
            stored = hashlib.sha256(part.content).digest() + part.content
            await self._store.put(self._group, upload.name(part.number), stored)
            upload.parts.add(part.number)
        async with self._lock:
            if not upload.has_every_part or self._uploads.get(upload.key) is not upload:
                return False
            if upload.marked_at is None:
                await self._mark(upload)
                await self._make_present(upload)
            return True

    async def read(self, files_hash: str, upload_id: str, number: int) -> memoryview:
        """A damaged upload is removed, so that the next build sends it again."""
        upload = self._uploads.get((files_hash, upload_id))
        if upload is None or number not in upload.parts:
            raise SandfleetError(Code.NOT_FOUND, f"the upload {files_hash} has been removed")
        upload.used_at, upload.is_read = self._now(), True
        stored = await self._store.get(self._group, upload.name(number))
        if stored is None or hashlib.sha256(stored[CHECKSUM_BYTES:]).digest() != stored[:CHECKSUM_BYTES]:
            STORE_FAULTS.inc()
            async with self._lock:
                await self._remove([upload])
            problem = f"the upload {files_hash} was damaged in the store; a new build sends it again"
            raise SandfleetError(Code.DATA_LOSS, problem)
        return stored[CHECKSUM_BYTES:]

    async def expire(self) -> None:
        async with self._lock:
            now = self._now()
            expired = [each for each in self._uploads.values() if room.has_expired(each, self._settings, now)]
            await self._remove(expired)
            if not self._uploads:
                await self._store.delete_group(self._group)

    async def _load(self) -> None:
        uploads = uploads_in(await self._store.objects(self._group))
        self._uploads, self._present = {each.key: each for each in uploads}, {}
        for upload in sorted(uploads, key=lambda each: each.used_at):
            upload.is_read = True  # For all that we know.
            if upload.marked_at is not None and upload.has_every_part:
                await self._make_present(upload)
            else:
                upload.marked_at = None
        self._is_loaded = True

    async def _admit(self, part: UploadPartRequest) -> Upload:
        evicted = room.to_evict(self._uploads.values(), part.size_bytes, self._settings, self._now())
        await self._remove(evicted)
        upload = self._uploads[part.hash, part.id] = Upload(part.hash, part.id, part.size_bytes)
        return upload

    async def _mark(self, upload: Upload) -> None:
        await self._store.put(self._group, upload.name(COMPLETE), b"")
        upload.marked_at = self._now()

    async def _make_present(self, upload: Upload) -> None:
        """The one that it replaces stays for as long as a build may be reading it."""
        replaced, self._present[upload.hash] = self._present.get(upload.hash), upload
        if replaced:
            await self._unmark(replaced)
            if not replaced.is_read:
                await self._remove([replaced])

    async def _unmark(self, upload: Upload) -> None:
        if self._present.get(upload.hash) is upload:
            del self._present[upload.hash]
        upload.marked_at = None
        await self._store.delete(self._group, upload.name(COMPLETE))

    async def _remove(self, uploads: Iterable[Upload]) -> None:
        for upload in uploads:
            await self._unmark(upload)
            for number in sorted(upload.parts):
                upload.parts.discard(number)
                await self._store.delete(self._group, upload.name(number))
            self._uploads.pop(upload.key, None)
