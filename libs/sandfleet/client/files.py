"""A sandbox's files. A relative path starts at its user's home."""

import asyncio
import contextlib
import errno
import math
import os
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, Self
from urllib.parse import quote, urlencode

from sandfleet.client.agent_link import AgentLink, Message, read_all
from sandfleet.client.claiming import ClaimedSandbox
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.envd.signed_urls import SignedUrl
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted

MAX_READ_BYTES = 256 << 20
CHUNK_BYTES = 1 << 20
WRITES_AT_ONCE = 8
DEFAULT_URL_SECONDS = 3600
MAX_URL_SECONDS = 10 * 365 * 86400
_SERVICE = "filesystem.Filesystem/"
_METADATA_KEY = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]+")
_METADATA_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")
_DESCRIPTOR_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")

LocalPath = str | os.PathLike[str]
Metadata = Mapping[str, str] | None


@dataclass(frozen=True)
class FileInfo:
    """A file or folder in a sandbox. Its `size` is in bytes."""

    name: str
    path: str
    is_directory: bool
    is_symlink: bool
    """The other fields are then of its target."""
    size: int
    mode: int
    modified_at: datetime | None
    owner: str = ""
    group: str = ""
    symlink_target: str | None = None
    metadata: dict[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, entry: Message) -> Self:
        modified = entry.get("modifiedTime")
        return cls(
            name=entry.get("name", ""),
            path=entry.get("path", ""),
            is_directory=entry.get("type") == "FILE_TYPE_DIRECTORY",
            is_symlink=entry.get("isSymlink", False) or entry.get("type") == "FILE_TYPE_SYMLINK",
            size=int(entry.get("size", 0)),
            mode=entry.get("mode", 0),
            modified_at=datetime.fromisoformat(modified) if modified else None,
            owner=entry.get("owner", ""),
            group=entry.get("group", ""),
            symlink_target=entry.get("symlinkTarget"),
            metadata=entry.get("metadata", {}),
        )


@dataclass(frozen=True)
class FileEvent:
    """A change in a watched folder."""

    type: str
    """One of create, write, remove, rename and chmod. A rename names the old path, and a create the new."""
    name: str
    """The path below the watched folder."""
    info: FileInfo | None
    """None if the file is gone."""

    @classmethod
    def of(cls, event: Message) -> Self:
        kind, entry = event.get("type", "").removeprefix("EVENT_TYPE_").lower(), event.get("entry")
        return cls(kind, event.get("name", ""), FileInfo.of(entry) if entry else None)


class AsyncFiles:
    """A sandbox's files. A relative path starts at the user's home.

    Any call can raise a `SandfleetError`: `forbidden` if the user lacks the right, `wrong_state` if the
    sandbox is not running or has no agent, and `unavailable` if the connection breaks.
    """

    def __init__(self, agent: AgentLink, sandbox: ClaimedSandbox, user: str | None = None) -> None:
        self._agent = agent
        self._sandbox = sandbox
        self._user = user

    def as_user(self, user: str | None) -> "AsyncFiles":
        """Returns the same calls for another `user`, at whose home paths start and who owns what is made."""
        return AsyncFiles(self._agent, self._sandbox, user)

    async def read(self, path: str) -> bytes:
        """Returns the content at `path`. Raises `not_found`, or `invalid` over 256 MiB: use `download`."""
        async with self._agent.request("GET", "files", params=self._query(path)) as response:
            return await read_all(response, MAX_READ_BYTES)

    async def read_chunks(self, path: str) -> AsyncGenerator[bytes]:
        """Yields the content at `path`, of any size, as it arrives. Raises `not_found`."""
        async with self._agent.request("GET", "files", params=self._query(path)) as response:
            async for chunk in response.content.iter_any():
                yield chunk

    async def write(self, path: str, content: str | bytes, *, metadata: Metadata = None) -> None:
        """Writes `content` to `path` and creates missing folders. A failure leaves the old file whole.

        `metadata` replaces the file's own, which `stat` gives. It is ASCII, with keys in lower case.
        """
        whole = memoryview(content.encode() if isinstance(content, str) else content)

        async def chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(whole), CHUNK_BYTES):
                yield bytes(whole[start : start + CHUNK_BYTES])

        await self._send(path, chunks(), metadata)

    async def write_many(self, files: Mapping[str, str | bytes], *, metadata: Metadata = None) -> None:
        """Like `write`, with the same `metadata`, for each path and content in `files`, 8 at a time.

        After a failure, each file is either its old or its new self.
        """
        left = iter(list(files.items()))

        async def write_some() -> None:
            for path, content in left:
                await self.write(path, content, metadata=metadata)

        try:
            async with asyncio.TaskGroup() as writers:
                for _ in range(WRITES_AT_ONCE):
                    writers.create_task(write_some())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def upload(
        self, source: LocalPath | BinaryIO | AsyncIterable[bytes], path: str, *, metadata: Metadata = None
    ) -> None:
        """Like `write` to `path` with `metadata`, from a local `source` of any size: a path or an open file.

        An asynchronous iterable of bytes will do too. Raises OSError for a local failure.
        """
        if isinstance(source, AsyncIterable):
            await self._send(path, source, metadata)
            return

        async def chunks(file: BinaryIO) -> AsyncIterator[bytes]:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk

        with contextlib.ExitStack() as opened:
            if isinstance(source, str | os.PathLike):
                source = opened.enter_context(Path(source).open("rb"))
            await self._send(path, chunks(source), metadata)

    async def download(self, path: str, destination: LocalPath) -> None:
        """Copies `path` to a local `destination`, which only a whole copy replaces.

        Raises `not_found`, or OSError for a local failure.
        """
        target = Path(destination)
        if not target.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "No such folder", str(target.parent))
        # Written in place. /dev/stdout may lead to a file that others have open.
        is_special = target.exists() and (not target.is_file() or str(target.parent) in _DESCRIPTOR_FOLDERS)
        target = target if is_special else target.resolve()
        draft = target if is_special else target.with_name(f".sandfleet-{secrets.token_hex(6)}")
        async with self._agent.request("GET", "files", params=self._query(path)) as response:
            try:
                with draft.open("wb") as file:
                    if not is_special and target.exists():
                        draft.chmod(target.stat().st_mode)
                    async for chunk in response.content.iter_any():
                        await asyncio.to_thread(file.write, chunk)
                if not is_special:
                    draft.replace(target)
            finally:
                if not is_special:
                    draft.unlink(missing_ok=True)

    async def stat(self, path: str) -> FileInfo:
        """Describes the file or folder at `path`. Raises `not_found`."""
        return FileInfo.of((await self._call("Stat", path=path))["entry"])

    async def exists(self, path: str) -> bool:
        """Returns whether there is a file or folder at `path`."""
        return await self._succeeds("Stat", path, unless=Code.NOT_FOUND)

    async def make_directory(self, path: str) -> bool:
        """Creates the folder `path` and its parents. Returns False if it existed."""
        return await self._succeeds("MakeDir", path, unless=Code.CONFLICT)

    async def move(self, source: str, destination: str) -> None:
        """Renames `source` to `destination`. Raises `not_found` if there is no source."""
        await self._call("Move", source=source, destination=destination)

    async def remove(self, path: str) -> None:
        """Deletes `path` with all that it holds. Raises no error if it does not exist."""
        await self._call("Remove", path=path)

    async def list(self, path: str = ".", *, depth: int = 1) -> list[FileInfo]:
        """Lists the folder `path`, by default the home, `depth` levels down. Raises `not_found`."""
        answer = await self._call("ListDir", path=path, depth=depth)
        return [FileInfo.of(entry) for entry in answer.get("entries", ())]

    @contextlib.asynccontextmanager
    async def watch(
        self,
        path: str = ".",
        *,
        recursive: bool = False,
        timeout_seconds: float | None = None,
        allow_network_mounts: bool = False,
    ) -> AsyncIterator[AsyncIterator[FileEvent]]:
        """Gives a `with` block the changes in the folder `path` from then on; with `recursive`, below it too.

        They end after `timeout_seconds`, by default never. A network file system reports only the sandbox's
        own changes, so it needs `allow_network_mounts`. Raises `not_found`, and `overloaded` at a limit.
        """
        request = {"path": path, "recursive": recursive, "allowNetworkMounts": allow_network_mounts}
        stream = self._agent.stream(_SERVICE + "WatchDir", request | {"includeEntry": True}, self._user, None)
        async with contextlib.aclosing(stream):
            await anext(stream, None)  # It says that the watch has begun.
            deadline = math.inf if timeout_seconds is None else time.monotonic() + timeout_seconds
            async with contextlib.aclosing(_events(stream, deadline)) as events:
                yield events

    def download_url(self, path: str, *, lifetime_seconds: float = DEFAULT_URL_SECONDS) -> str:
        """Returns a URL at which anyone can GET `path`, and nothing else, for `lifetime_seconds`."""
        return self._signed_url("read", path, lifetime_seconds)

    def upload_url(self, path: str, *, lifetime_seconds: float = DEFAULT_URL_SECONDS) -> str:
        """Returns a URL to which anyone can POST the content of `path`, for `lifetime_seconds`."""
        return self._signed_url("write", path, lifetime_seconds)

    def _signed_url(self, operation: str, path: str, seconds: float) -> str:
        if not path:
            raise SandfleetError(Code.INVALID, "path: must not be empty")
        if not (isinstance(seconds, int | float) and 0 < seconds <= MAX_URL_SECONDS):
            raise SandfleetError(Code.INVALID, "lifetime_seconds: must be above 0, and at most 10 years")
        url, query = self._sandbox.url_for(AGENT_PORT, "files"), self._query(path)
        expiration = str(math.ceil(time.time() + seconds))
        signed = SignedUrl(operation, path, self._user or "", expiration, "")
        query |= {
            "signature": signed.signature_for(self._sandbox.token or ""),
            "signature_expiration": expiration,
        }
        return f"{url}?{urlencode(query, quote_via=quote)}"

    def _query(self, path: str) -> dict[str, str]:
        """A URL would silently lose the bytes that are not UTF-8, and so name another file or user."""
        query = {"path": path} | ({"username": self._user} if self._user else {})
        for name, text in query.items():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise SandfleetError(Code.INVALID, f"the {name} {quoted(text)} is not UTF-8") from None
        return query

    async def _send(self, path: str, chunks: AsyncIterable[bytes], metadata: Metadata) -> None:
        headers = {"Content-Type": "application/octet-stream"} | _metadata_headers(metadata or {})
        await self._agent.fetch("POST", "files", params=self._query(path), data=chunks, headers=headers)

    async def _succeeds(self, method: str, path: str, *, unless: Code) -> bool:
        try:
            await self._call(method, path=path)
        except SandfleetError as error:
            if error.code != unless:
                raise
            return False
        return True

    async def _call(self, method: str, **fields: object) -> Message:
        return await self._agent.call(_SERVICE + method, fields, self._user)


async def _events(stream: AsyncIterator[Message], deadline: float) -> AsyncGenerator[FileEvent]:
    while (left := deadline - time.monotonic()) > 0:
        try:
            async with asyncio.timeout(left if left < math.inf else None):
                message = await anext(stream)
        except (TimeoutError, StopAsyncIteration):
            return
        if "filesystem" in message:
            yield FileEvent.of(message["filesystem"])


def _metadata_headers(metadata: Mapping[str, str]) -> dict[str, str]:
    """It travels in headers, which would change the case of a key and trim a value."""
    for key, value in metadata.items():
        if not (isinstance(key, str) and _METADATA_KEY.fullmatch(key)):
            raise SandfleetError(
                Code.INVALID, f"metadata: {quoted(str(key))} must be a header's name in lower case"
            )
        if not (isinstance(value, str) and _METADATA_VALUE.fullmatch(value)):
            rule = "printable ASCII, with no space at either end"
            raise SandfleetError(Code.INVALID, f"metadata: the value of {key} must be {rule}")
    return {f"X-Metadata-{key}": value for key, value in metadata.items()}
