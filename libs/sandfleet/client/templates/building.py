"""Starting a build, and following its log to its end."""

import asyncio
import contextlib
import tempfile
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import UTC, datetime
from typing import IO

from sandfleet.client.link import Link, client_span
from sandfleet.client.options import check_known
from sandfleet.client.templates import archives
from sandfleet.client.templates.options import BuildOptions
from sandfleet.client.templates.plan import Upload, make_plan, refusing
from sandfleet.client.uploads import has_upload, send_upload
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import (
    BuildInfo,
    BuildReply,
    BuildRequest,
    BuildStatusReply,
    BuildStatusRequest,
    LogEntry,
    RegisterBuildRequest,
    StartBuildRequest,
)
from sandfleet.messages.uploads import PART_BYTES

ENDED = ("ready", "error")
FIRST_POLL_SECONDS = 0.02
LONGEST_POLL_SECONDS = 0.5
# A build outlives its builder, so its follower waits for the next one.
PATIENCE_SECONDS = 120
UNDO_SECONDS = 5

OnLog = Callable[[LogEntry], object] | None


class BuildFailed(SandfleetError):
    """A build ended in the state `error`. Its code is `setup_failed`."""

    build: BuildInfo


class NewBuild:
    """A build that this client makes."""

    def __init__(self, link: Link, template: str, options: BuildOptions, on_log: OnLog) -> None:
        check_known(options, BuildOptions)
        self._link = link
        self._options = options
        self._on_log = on_log
        self._origins: list[str] = []
        build_id, namespace = options.get("id") or str(uuid.uuid4()), options.get("namespace")
        sizes = {"cpuCount": options.get("cpu_count"), "memoryMB": options.get("memory_mb")}
        self._registration = RegisterBuildRequest.check(
            {
                "id": build_id,
                "namespace": namespace,
                "template": template,
                "tags": options.get("tags"),
                **sizes,
            }
        )
        self._named = {"build": build_id, "namespace": namespace}

    async def start(self) -> BuildInfo:
        """All that can be checked here is checked before anything is sent."""
        plan = await asyncio.to_thread(make_plan, self._options)
        recipe = {
            "fromImage": plan.image,
            "fromTemplate": self._options.get("from_template"),
            "registry": self._options.get("registry"),
            "steps": plan.steps,
            "startCommand": plan.start_command,
            "readyCommand": self._options.get("ready_command"),
            "force": self._options.get("force"),
        }
        request, self._origins = StartBuildRequest.check(self._named | recipe), plan.origins
        for note in plan.notes:
            self._say(note, "warn")
        for files_hash, upload in plan.uploads.items():
            if not await has_upload(self._link, files_hash):
                await self._upload(files_hash, upload)
        try:
            await self._link.ask("register-build", self._registration, BuildReply)
            return (await self._link.ask("start-build", request, BuildReply)).build
        except (SandfleetError, asyncio.CancelledError):
            await self._cancel()  # It would count among the owner's unfinished builds.
            raise

    async def run(self) -> BuildInfo:
        with client_span("build"):
            await self.start()
            try:
                return await wait_for(self._link, self._named, self._on_log, self._origins)
            except asyncio.CancelledError:
                await self._cancel()
                raise

    async def _upload(self, files_hash: str, upload: Upload) -> None:
        with refusing(upload.origin), tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(archives.pack, upload.paths, files_hash, archive)
            size_bytes = archive.tell()
            self._say(f"Uploading {size_bytes:,} bytes for {upload.origin}", "info")
            await send_upload(self._link, files_hash, size_bytes, _chunks(archive))

    async def _cancel(self) -> None:
        """Unless the caller has an id by which to ask again."""
        if not self._options.get("id"):
            with contextlib.suppress(SandfleetError, TimeoutError):
                async with asyncio.timeout(UNDO_SECONDS):
                    request = BuildRequest.check(self._named)
                    await self._link.ask("cancel-build", request, BuildReply, patience_seconds=0)

    def _say(self, message: str, level: str) -> None:
        if self._on_log:
            self._on_log(LogEntry(timestamp=datetime.now(UTC), level=level, message=message))


async def log_pages(
    link: Link, named: dict[str, str | None], *, follow: bool, with_entries: bool = True
) -> AsyncIterator[BuildStatusReply]:
    """The last page is empty. With `follow`, it is the first empty one after the build's end."""
    request, pause = BuildStatusRequest.check(named | ({} if with_entries else {"limit": 0})), 0.0
    page = await link.ask("build-status", request, BuildStatusReply)
    while True:
        yield page
        if not page.logs and (page.build.state in ENDED or not follow):
            return
        request.logs_offset += len(page.logs)
        pause = 0 if page.logs else min(max(1.5 * pause, FIRST_POLL_SECONDS), LONGEST_POLL_SECONDS)
        await asyncio.sleep(pause)
        page = await link.ask("build-status", request, BuildStatusReply, patience_seconds=PATIENCE_SECONDS)


async def wait_for(
    link: Link, named: dict[str, str | None], on_log: OnLog, origins: Sequence[str] = ()
) -> BuildInfo:
    """`origins` says where each step was written."""
    async for page in log_pages(link, named, follow=True, with_entries=on_log is not None):
        for entry in page.logs if on_log else ():
            on_log(entry)  # type: ignore[misc]
    if (build := page.build).state == "ready":
        return build
    origin = {str(number): f" at {each}" for number, each in enumerate(origins, 1)}.get(build.step or "", "")
    failure = BuildFailed(Code.SETUP_FAILED, f"build {build.id} failed{origin}: {build.message}")
    failure.build = build
    raise failure


async def _chunks(archive: IO[bytes]) -> AsyncIterator[bytes]:
    archive.seek(0)
    while chunk := await asyncio.to_thread(archive.read, PART_BYTES):
        yield chunk
