"""Serves the verbs of uploads to their owners, and their parts to the template builder."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field

from nats.aio.msg import Msg

from sandfleet.bus import Bus
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import check_owner
from sandfleet.messages.uploads import (
    UploadPartReply,
    UploadPartRequest,
    UploadStatusReply,
    UploadStatusRequest,
)
from sandfleet.messages.verbs import UPLOAD_VERBS, may_reply_to, subject_of
from sandfleet.runtime.sandboxes.uploads import READ, PartNeed, UploadFound
from sandfleet.snapshot_keeper.failures import as_failure
from sandfleet.snapshot_keeper.settings import SnapshotKeeperSettings
from sandfleet.snapshot_keeper.store import Store
from sandfleet.snapshot_keeper.uploads import layout
from sandfleet.snapshot_keeper.uploads.owner_uploads import OwnerUploads

SUBSCRIBES = (READ, *(subject_of(verb, "*") for verb in UPLOAD_VERBS))
EXPIRE_SECONDS = 600
# Each may hold a part in memory.
MAX_REQUESTS = 64
MAX_REQUESTS_PER_OWNER = 32

Answer = Callable[[Msg], Awaitable[bytes]]


@dataclass(eq=False)
class UploadServer:
    """Only the leader serves, so that it knows all that an owner has stored."""

    bus: Bus
    store: Store
    hub_mark: str
    settings: SnapshotKeeperSettings
    check_admitted: Callable[[str], None]
    now: Callable[[], float]
    _owners: dict[str, OwnerUploads] = field(default_factory=dict)
    _requests: Counter[str] = field(default_factory=Counter)

    def stored_bytes(self) -> int:
        return sum(each.size_bytes for each in self._owners.values())

    async def serve(self) -> None:
        answers: dict[str, Answer] = {
            subject_of("upload-status", "*"): self._status,
            subject_of("upload-part", "*"): self._write,
            READ: self._read,
        }
        try:
            async with asyncio.TaskGroup() as tasks, contextlib.AsyncExitStack() as subscriptions:
                for subject, answer in answers.items():

                    async def receive(message: Msg, answer: Answer = answer) -> None:
                        if may_reply_to(message.reply):
                            tasks.create_task(self._reply(answer, message))

                    await subscriptions.enter_async_context(
                        self.bus.subscription(subject, receive, "keepers")
                    )
                await asyncio.Future()
        finally:
            self._owners.clear()

    async def expire(self) -> None:
        stored = {layout.owner_of(group, self.hub_mark) for group in await self.store.groups()}
        for owner in sorted(filter(None, stored | self._owners.keys())):
            async with self._using(owner) as uploads:
                await uploads.expire()

    async def _reply(self, answer: Answer, message: Msg) -> None:
        try:
            body = await answer(message)
        except Exception as error:
            body = Reply(error=as_failure(error).info).encode()
        if message.reply:
            await self.bus.publish_best_effort(message.reply, body)

    async def _status(self, message: Msg) -> bytes:
        async with self._serving(_owner_in(message)) as uploads:
            upload = await uploads.find(UploadStatusRequest.parse(message.data).hash)
        size_bytes = upload.size_bytes if upload else None
        return UploadStatusReply(present=upload is not None, size_bytes=size_bytes).encode()

    async def _write(self, message: Msg) -> bytes:
        self.check_admitted(owner := _owner_in(message))
        async with self._serving(owner) as uploads:
            part, message.data = UploadPartRequest.parse(message.data), b""
            return UploadPartReply(complete=await uploads.write(part)).encode()

    async def _read(self, message: Msg) -> bytes:
        need = PartNeed.model_validate_json(message.data)
        check_owner(need.owner)
        async with self._serving(need.owner) as uploads:
            if need.id:
                return UploadFound().encode() + b"\n" + await uploads.read(need.hash, need.id, need.number)
            if (upload := await uploads.find(need.hash)) is None:
                raise SandfleetError(Code.NOT_FOUND, f"no files have been uploaded as {need.hash}")
            upload.is_read = True
        return UploadFound(id=upload.id, size_bytes=upload.size_bytes).encode()

    def _serving(self, owner: str) -> contextlib.AbstractAsyncContextManager[OwnerUploads]:
        if self._requests.total() >= MAX_REQUESTS or self._requests[owner] >= MAX_REQUESTS_PER_OWNER:
            raise SandfleetError(Code.OVERLOADED, "too many uploads are in progress")
        return self._using(owner)

    @contextlib.asynccontextmanager
    async def _using(self, owner: str) -> AsyncIterator[OwnerUploads]:
        """An owner without uploads is forgotten afterwards, since a caller may make up any name."""
        if owner not in self._owners:
            group = layout.group_of(owner, self.hub_mark)
            self._owners[owner] = OwnerUploads(self.store, group, self.settings, self.now)
        uploads = self._owners[owner]
        self._requests[owner] += 1
        try:
            yield await uploads.loaded()
        finally:
            self._requests -= Counter([owner])
            if uploads.is_empty and not self._requests[owner]:
                self._owners.pop(owner, None)


def _owner_in(message: Msg) -> str:
    owner = message.subject.rpartition(".")[2]
    check_owner(owner)
    return owner
