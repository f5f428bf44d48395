"""The object store: a folder, or a bucket. Each failure is an error that an owner may be shown."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import structlog
from obstore.exceptions import BaseError
from obstore.store import LocalStore, ObjectStore, from_url

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.snapshot_keeper.metrics import STORE_FAULTS

# Less than an agent waits for us.
RETRYING_SECONDS = 15
MAX_CAUSE_CHARS = 500
_SIGNS_OF_FULL = ("No space left", "quota exceeded", "QuotaExceeded", "StorageFull", "File too large")

log = structlog.get_logger()


class StoreError(SandfleetError):
    """Its message leaves out `cause`, which may name buckets and hosts."""

    def __init__(self, cause: Exception) -> None:
        is_full = any(sign in str(cause) for sign in _SIGNS_OF_FULL)
        problem = "is full" if is_full else "failed; the snapshot keeper's log has the cause"
        super().__init__(Code.UNAVAILABLE, f"the snapshot store {problem}")
        self.cause = str(cause).partition("\n")[0][:MAX_CAUSE_CHARS]


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as cause:
        error = StoreError(cause)
        STORE_FAULTS.inc()
        log.warning("the snapshot store failed", why=error.cause)
        raise error from cause


class Store:
    """Objects in groups. A group is a folder, or a prefix in a bucket."""

    def __init__(self, objects: ObjectStore) -> None:
        self._objects = objects

    async def put(self, group: str, name: str, data: bytes) -> None:
        """Returns once the object is durable."""
        with _calling():
            await self._objects.put_async(f"{group}/{name}", data, use_multipart=False)

    async def get(self, group: str, name: str) -> memoryview | None:
        with _calling(), contextlib.suppress(FileNotFoundError):
            found = await self._objects.get_async(f"{group}/{name}")
            return memoryview(await found.bytes_async())
        return None

    async def groups(self) -> list[str]:
        with _calling():
            return list((await self._objects.list_with_delimiter_async())["common_prefixes"])

    async def objects(self, group: str) -> dict[str, float]:
        """When each of the group's objects was written, by its name."""
        with _calling():
            objects = await self._objects.list(group).collect_async()
        return {each["path"].rpartition("/")[2]: each["last_modified"].timestamp() for each in objects}

    async def written_at(self, group: str) -> float:
        """When the group last got an object."""
        return max((await self.objects(group)).values(), default=0)

    async def delete(self, group: str, name: str) -> None:
        with _calling(), contextlib.suppress(FileNotFoundError):
            await self._objects.delete_async(f"{group}/{name}")

    async def delete_group(self, group: str) -> None:
        with _calling():
            async for batch in self._objects.list(group, chunk_size=1000):
                await self._objects.delete_async([each["path"] for each in batch])

    async def check(self) -> None:
        """Raises unless the store can be read."""
        with _calling():
            await self._objects.list_with_delimiter_async("check")


class FolderStore(Store):
    """obstore neither syncs a folder's files, nor lists those that it was killed while writing."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _sync(folder.parent)
        super().__init__(LocalStore(folder))
        self._folder = folder

    async def put(self, group: str, name: str, data: bytes) -> None:
        await super().put(group, name, data)
        with _calling():
            await asyncio.to_thread(_sync, self._folder / group / name, self._folder / group, self._folder)

    async def written_at(self, group: str) -> float:
        with _calling(), contextlib.suppress(FileNotFoundError):
            return (await asyncio.to_thread((self._folder / group).stat)).st_mtime
        return 0

    async def delete_group(self, group: str) -> None:
        with _calling(), contextlib.suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree, self._folder / group)

    async def check(self) -> None:
        with _calling():
            if not await asyncio.to_thread(os.access, self._folder, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError(f"{self._folder} is missing, or cannot be written to")


def open_store(location: str) -> Store:
    """A bucket's credentials come from the environment, as for its cloud's own tools."""
    with _calling():
        if location.startswith("/"):
            return FolderStore(Path(location))
        retries = timedelta(seconds=RETRYING_SECONDS)
        return Store(from_url(location, retry_config={"retry_timeout": retries}))


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
