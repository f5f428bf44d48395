"""A sandbox's files. A relative path starts at its user's home."""

import asyncio
import errno
import os
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, Self

from sandfleet.client.agent_link import AgentLink, Message, read_all
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted

MAX_READ_BYTES = 256 << 20
CHUNK_BYTES = 1 << 20
_DESCRIPTOR_FOLDERS = ("/dev", "/dev/fd", "/proc/self/fd")

LocalPath = str | os.PathLike[str]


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
        )


class AsyncFiles:
    """A sandbox's files. A relative path starts at the user's home.

    Any call can raise a `SandfleetError`: `forbidden` if the user lacks the right, `wrong_state` if the
    sandbox is not running or has no agent, and `unavailable` if the connection breaks.
    """

    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent

    async def read(self, path: str) -> bytes:
        """Returns the content at `path`. Raises `not_found`, or `invalid` over 256 MiB: use `download`."""
        async with self._agent.request("GET", "files", params=_query(path)) as response:
            return await read_all(response, MAX_READ_BYTES)

    async def write(self, path: str, content: str | bytes) -> None:
        """Writes `content` to `path` and creates missing folders. A failure leaves the old file whole."""
        whole = memoryview(content.encode() if isinstance(content, str) else content)

        async def chunks() -> AsyncIterator[bytes]:
            for start in range(0, len(whole), CHUNK_BYTES):
                yield bytes(whole[start : start + CHUNK_BYTES])

        await self._send(path, chunks())

    async def upload(self, source: LocalPath, path: str) -> None:
        """Like `write` to `path`, from a local `source` of any size. Raises OSError for a local failure."""

        async def chunks(file: BinaryIO) -> AsyncIterator[bytes]:
            while chunk := await asyncio.to_thread(file.read, CHUNK_BYTES):
                yield chunk

        with Path(source).open("rb") as file:
            await self._send(path, chunks(file))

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
        async with self._agent.request("GET", "files", params=_query(path)) as response:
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

    async def _send(self, path: str, chunks: AsyncIterator[bytes]) -> None:
        headers = {"Content-Type": "application/octet-stream"}
        await self._agent.fetch("POST", "files", params=_query(path), data=chunks, headers=headers)

    async def _succeeds(self, method: str, path: str, *, unless: Code) -> bool:
        try:
            await self._call(method, path=path)
        except SandfleetError as error:
            if error.code != unless:
                raise
            return False
        return True

    async def _call(self, method: str, **fields: object) -> Message:
        return await self._agent.call(f"filesystem.Filesystem/{method}", fields)


def _query(path: str) -> dict[str, str]:
    """A URL would silently lose the bytes that are not UTF-8, and so name another file."""
    try:
        path.encode()
    except UnicodeEncodeError:
        raise SandfleetError(Code.INVALID, f"the path {quoted(path)} is not UTF-8") from None
    return {"path": path}
