"""The tar archive of a COPY's files, and the hash under which it is uploaded."""

import hashlib
import json
import os
import stat
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

# Most of the gain of compression, at a fraction of the default's time.
GZIP_LEVEL = 3
# Keeps these hashes apart from those that E2B's SDKs make.
_HASH_PREFIX = b"sandfleet upload 1\n"


def files_hash(paths: Mapping[str, Path]) -> str:
    """Depends on names, modes, links and content, but not on times, owners or where the context is."""

    def read(_: tarfile.TarInfo, content: "_Hashing | None") -> None:
        while content and content.read(1 << 20):
            pass

    return _visit(paths, read)


def pack(paths: Mapping[str, Path], expected_hash: str, archive: IO[bytes]) -> None:
    """Raises `ValueError` if a file has changed, since later builds would take it for the old one."""
    with tarfile.open(fileobj=archive, mode="w:gz", compresslevel=GZIP_LEVEL) as tar:
        if _visit(paths, tar.addfile) != expected_hash:
            raise ValueError("a file changed while it was being uploaded; build again")


def is_archive(path: Path) -> bool:
    """Whether Docker's ADD would unpack it."""
    if not path.is_file():
        return False
    try:
        with tarfile.open(path) as tar:
            return tar.next() is not None
    except (tarfile.TarError, EOFError):
        return path.name.endswith((".tar.zst", ".tzst"))


class _Hashing:
    def __init__(self, file: IO[bytes], update: Callable[[bytes], None]) -> None:
        self._file = file
        self._update = update

    def read(self, size: int = -1) -> bytes:
        self._update(data := self._file.read(size))
        return data


def _visit(paths: Mapping[str, Path], add: Callable[[tarfile.TarInfo, _Hashing | None], None]) -> str:
    """Returns the hash of what `add` was given and has read."""
    digest = hashlib.sha256(_HASH_PREFIX)
    for name, path in paths.items():
        entry = _entry(name, path)
        digest.update(json.dumps([name, entry.type[0], entry.mode, entry.size, entry.linkname]).encode())
        if entry.isfile():
            with path.open("rb") as file:
                add(entry, _Hashing(file, digest.update))
        else:
            add(entry, None)
    return digest.hexdigest()


def _entry(name: str, path: Path) -> tarfile.TarInfo:
    entry, status = tarfile.TarInfo(name), path.lstat()
    entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    if stat.S_ISLNK(status.st_mode):
        entry.type, entry.mode = tarfile.SYMTYPE, 0o777
        entry.linkname = os.readlink(path)  # noqa: PTH115 (a Path would tidy the target)
    elif stat.S_ISDIR(status.st_mode):
        entry.type = tarfile.DIRTYPE
    else:
        entry.size = status.st_size
    return entry
