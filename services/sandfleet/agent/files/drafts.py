"""New content is written under a draft's name, and takes the file's place only once it is whole.

Everything here blocks, so it runs in a thread.
"""

import errno
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path

from sandfleet.agent.files.entries import METADATA_PREFIX, replace_metadata, require_regular
from sandfleet.agent.system.users import User

CHUNK_BYTES = 128 * 2**10
# The ending tells a watcher what became of the file whose name the draft takes.
NEW, REPLACEMENT, MOVE = "new", "replacement", "move"
DRAFT_PATTERN = rf"\.sandfleet-[0-9a-f]{{12}}\.({NEW}|{REPLACEMENT}|{MOVE})"
_NAME = re.compile(DRAFT_PATTERN)
# As /proc, /sys, a read-only folder and one of another user refuse a new file.
_NO_NEW_FILES = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS)


def draft_in(folder: Path, kind: str) -> Path:
    return folder / f".sandfleet-{secrets.token_hex(6)}.{kind}"


def kind_of_draft(name: str) -> str | None:
    found = _NAME.fullmatch(name)
    return found[1] if found else None


class Draft:
    """The next content of one file, which keeps its mode, owner, attributes and symbolic links.

    Where a renaming is refused or would not keep them, the whole draft is copied into the file instead.
    Other hard links keep the old content, since writing through them could be cut off halfway.
    """

    def __init__(self, path: Path, user: User, metadata: Mapping[str, str]) -> None:
        self._old = _status_if_writable(path)
        self._target = Path(os.path.realpath(path)) if path.is_symlink() else path
        self._user = user
        self._metadata = metadata
        self._is_copied = False
        self._path = draft_in(self._target.parent, REPLACEMENT if self._old else NEW)
        try:
            self._file = self._create()
        except OSError as error:
            if not self._old or error.errno not in _NO_NEW_FILES:
                raise OSError(error.errno, error.strerror, str(path)) from None
            self._path, self._is_copied = draft_in(Path(tempfile.gettempdir()), REPLACEMENT), True
            self._file = self._create()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)

    def finish(self) -> None:
        """Does all that can be refused, and closes the draft."""
        with self._file as file:
            file.flush()
            if not self._old:
                self._user.take_ownership(file.fileno())
            replace_metadata(file.fileno(), self._metadata)
            if self._old and not self._is_copied:
                os.fsync(file.fileno())  # Or a crash of the node could leave neither content.
                try:
                    _copy_attributes(self._target, self._old, file.fileno())
                except OSError:
                    self._is_copied = True

    def commit(self) -> None:
        if not self._is_copied:
            try:
                self._path.replace(self._target)
                return
            except OSError as error:
                if error.errno != errno.EBUSY:  # The file is a mount of its own, as /etc/hosts is.
                    raise
        with self._path.open("rb") as source, os.fdopen(os.open(self._target, os.O_WRONLY), "wb") as file:
            _overwrite(file.fileno(), source, self._metadata)

    def discard(self) -> None:
        """Harmless after `commit`."""
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            self._path.unlink()

    def _create(self) -> BufferedIOBase:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        return os.fdopen(os.open(self._path, flags, 0o600 if self._old else 0o644), "wb")


def _status_if_writable(path: Path) -> os.stat_result | None:
    """None if there is no such file. A renaming would not ask whether the file may be written."""
    try:
        number = os.open(path, os.O_WRONLY | os.O_NONBLOCK)  # A named pipe must not wait for its reader.
    except FileNotFoundError:
        return None
    try:
        require_regular(number, path)
        return os.fstat(number)
    finally:
        os.close(number)


def _copy_attributes(old: Path, status: os.stat_result, new: int) -> None:
    own = os.fstat(new)
    if (own.st_uid, own.st_gid) != (status.st_uid, status.st_gid):
        os.chown(new, status.st_uid, status.st_gid)
    wanted, present = _other_attributes(old), _other_attributes(new)
    for name in present.keys() - wanted.keys():
        os.removexattr(new, name)
    for name, value in wanted.items() - present.items():
        os.setxattr(new, name, value)
    os.fchmod(new, stat.S_IMODE(status.st_mode))


def _other_attributes(file: Path | int) -> dict[str, bytes]:
    """Such as ACLs. Not capabilities, which any write takes from a program."""
    try:
        names = os.listxattr(file)
    except OSError:  # The file system has none.
        return {}
    dropped = (METADATA_PREFIX, "security.capability")
    return {name: os.getxattr(file, name) for name in names if not name.startswith(dropped)}


def _overwrite(file: int, source: BufferedIOBase, metadata: Mapping[str, str]) -> None:
    """What makes the file longer goes first, so that a full disk shows before any old byte is lost."""
    old_size, size = os.fstat(file).st_size, os.fstat(source.fileno()).st_size
    try:
        _copy_range(source, file, old_size, size)
        replace_metadata(file, metadata)
    except BaseException:
        with suppress(OSError):
            os.ftruncate(file, old_size)
        raise
    _copy_range(source, file, 0, min(old_size, size))
    if size < old_size:
        os.ftruncate(file, size)


def _copy_range(source: BufferedIOBase, file: int, start: int, end: int) -> None:
    if start < end:
        os.lseek(file, start, os.SEEK_SET)  # Some files in /proc refuse pwrite.
    while start < end and (chunk := os.pread(source.fileno(), min(CHUNK_BYTES, end - start), start)):
        start += os.write(file, chunk)
