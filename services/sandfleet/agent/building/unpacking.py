"""Unpacks the upload of a COPY step from stdin. It runs in a child, so an archive cannot harm the agent."""

import grp
import gzip
import io
import itertools
import json
import os
import pwd
import resource
import shutil
import sys
import tarfile
import zlib
from pathlib import Path
from typing import IO, Self, cast

from sandfleet.envd.building import MAX_ENTRIES, MAX_UNPACKED_BYTES, Copy

GZIP_FIRST_BYTE = b"\x1f"
GLOB_CHARACTERS = frozenset("*?[{")
# tarfile reads a header into memory, at whatever size the header claims.
MAX_MEMORY_BYTES = 512 * 2**20
# A name may have any length. The reason must fit a pipe, which the agent reads only once it has sent all.
MAX_REASON_CHARS = 800

Parts = tuple[str, ...]


class Refused(Exception):
    """The archive or the step is at fault."""


class _StrictEntry(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        """tarfile takes a damaged or missing header for the archive's end."""
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def main(copy: str) -> None:
    """Prints why it failed."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    os.umask(0o022)
    try:
        unpack(cast(io.BufferedReader, sys.stdin.buffer), json.loads(copy))
    except (Refused, OSError) as error:
        print(_shortened(str(error)).encode(errors="replace").decode())
        sys.exit(1)


def unpack(archive: io.BufferedReader, copy: Copy) -> None:
    unpacker = _Unpacker(copy)
    is_gzipped = archive.peek(1)[:1] == GZIP_FIRST_BYTE
    stream = cast(IO[bytes], gzip.GzipFile(fileobj=archive)) if is_gzipped else archive
    try:
        with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictEntry) as tar:
            while entry := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                unpacker.add(entry, tar)
        while stream.read(2**20):  # gzip's checksum comes last.
            pass
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, OverflowError) as error:
        raise Refused(f"the upload is not a whole tar archive: {error}") from None
    except (MemoryError, RecursionError):
        raise Refused("the upload's headers are too large") from None
    unpacker.finish()


class _Unpacker:
    """Folders that exist keep their owner and mode, so that a copy into / leaves /usr as it was."""

    def __init__(self, copy: Copy) -> None:
        self._source = copy["source"]
        self._base = tuple(itertools.takewhile(GLOB_CHARACTERS.isdisjoint, _parts(self._source)))
        self._destination = copy["destination"]
        self._owner = _ids(copy["owner"])
        self._mode = _mode(copy["mode"])
        self._entries = self._bytes = 0
        self._has_match = False
        self._links: set[Parts] = set()
        self._files: dict[Parts, str] = {}
        self._new_folders: dict[Path, int] = {}

    def add(self, entry: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        parts = self._checked(entry)
        if parts[: len(self._base)] != self._base:
            return
        self._has_match = True
        path = self._place(parts, entry)
        if entry.isdir():
            self._make_folders(path)
            if path in self._new_folders:
                self._new_folders[path] = entry.mode if self._mode is None else _for_folder(self._mode)
            return
        self._make_folders(path.parent)
        if path.is_dir() and not path.is_symlink():
            raise Refused(f"{path} is a folder, which the file {entry.name!r} cannot replace")
        path.unlink(missing_ok=True)
        self._files.pop(parts, None)
        if entry.issym():
            path.symlink_to(entry.linkname)
            self._links.add(parts)
            self._hand_over(path)
        elif entry.islnk():
            self._link(path, entry)
        else:
            self._write(path, entry, tar)
            self._files[parts] = str(path)

    def finish(self) -> None:
        if not self._has_match:
            raise Refused(f"the upload has nothing at {self._source!r}")
        for folder, mode in reversed(self._new_folders.items()):
            folder.chmod(mode & 0o7777)

    def _checked(self, entry: tarfile.TarInfo) -> Parts:
        parts = _parts(entry.name)
        self._entries, self._bytes = self._entries + 1, self._bytes + max(entry.size, 0)
        if self._entries > MAX_ENTRIES:
            raise Refused(f"the upload has over {MAX_ENTRIES} entries")
        if self._bytes > MAX_UNPACKED_BYTES:
            raise Refused(f"the upload unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB")
        if not (entry.isdir() or entry.isfile() or entry.issym() or entry.islnk()):
            raise Refused(f"{entry.name!r} in the upload is neither a file, a folder nor a link")
        if self._links and any(parts[:depth] in self._links for depth in range(len(parts))):
            raise Refused(f"{entry.name!r} in the upload lies behind one of its symbolic links")
        return parts

    def _place(self, parts: Parts, entry: tarfile.TarInfo) -> Path:
        destination = Path(self._destination)
        if parts != self._base or entry.isdir():
            return destination.joinpath(*parts[len(self._base) :])
        if not parts:
            raise Refused("the upload has a file without a name")
        is_into = self._destination.endswith("/") or destination.is_dir()
        return destination / parts[-1] if is_into else destination

    def _make_folders(self, path: Path) -> None:
        missing = itertools.takewhile(lambda each: not each.is_dir(), (path, *path.parents))
        for folder in reversed(list(missing)):
            if os.path.lexists(folder):
                raise Refused(f"{folder} exists and is not a folder")
            folder.mkdir()
            self._hand_over(folder)
            self._new_folders[folder] = 0o755

    def _write(self, path: Path, entry: tarfile.TarInfo, tar: tarfile.TarFile) -> None:
        with path.open("xb") as file:
            shutil.copyfileobj(cast(IO[bytes], tar.extractfile(entry)), file)
        self._hand_over(path)  # First, since it clears the setuid bit.
        path.chmod((entry.mode if self._mode is None else self._mode) & 0o7777)
        os.utime(path, (entry.mtime, entry.mtime))

    def _link(self, path: Path, entry: tarfile.TarInfo) -> None:
        if not (original := self._files.get(_parts(entry.linkname))):
            raise Refused(f"{entry.name!r} in the upload is a hard link to no file of this copy")
        try:
            path.hardlink_to(original)
        except OSError:  # It may be on another file system.
            shutil.copy2(original, path)
            self._hand_over(path)

    def _hand_over(self, path: Path) -> None:
        if os.geteuid() == 0:
            os.chown(path, *self._owner, follow_symlinks=False)


def _shortened(text: str) -> str:
    """The cause follows the name, so the end stays."""
    half = MAX_REASON_CHARS // 2
    return text if len(text) <= MAX_REASON_CHARS else f"{text[:half]}...{text[-half:]}"


def _parts(name: str) -> Parts:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    if name.startswith("/") or ".." in parts:
        raise Refused(f"the path {name!r} leads outside the upload")
    return parts


def _ids(owner: str) -> tuple[int, int]:
    user, _, group = owner.partition(":")
    try:
        account = None if user.isdecimal() else pwd.getpwnam(user)
        uid, gid = (account.pw_uid, account.pw_gid) if account else (int(user), int(user))
        if group:
            gid = int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise Refused(f"the sandbox has no such user or group as {owner!r}") from None
    return uid, gid


def _mode(text: str) -> int | None:
    if text and not (len(text) <= 5 and set(text) <= set("01234567") and int(text, 8) <= 0o7777):
        raise Refused(f"the mode {text!r} is not octal, such as 0755")
    return int(text, 8) if text else None


def _for_folder(mode: int) -> int:
    """Whoever may read it may enter it, or a mode that is meant for files would hide them."""
    return mode | (mode & 0o444) >> 2
