"""The ids under which commands have been started, so that none is started twice.

An id that a user chose may come again at any time, so it is kept in files for the sandbox's life. An id that
a client made up comes again only while that client retries, and a sandbox may see millions. Only the latest
of those are kept, and the *epoch* that comes with one shows whether it can have been forgotten.
"""

import errno
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from sandfleet.agent.http.errors import Failure, invalid

MAX_CHOSEN_IDS = 65536
KEPT_GENERATED_IDS = 8192
DIGEST_BYTES = 8
RECORD_BYTES = 2 * DIGEST_BYTES  # Of the id, and then of its command.
_ID = re.compile(r"(?![0-9]+$)[A-Za-z0-9][A-Za-z0-9._:-]{0,127}")
_EPOCH = re.compile(r"([0-9a-f]+)-([0-9]{1,18})")
_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # Commands can put anything at these paths.


def digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=DIGEST_BYTES).digest()


def check_id(command_id: str) -> None:
    if not _ID.fullmatch(command_id):
        raise invalid(
            "id must be up to 128 letters, digits and . _ : - that start with a letter or digit, "
            "and are not all digits"
        )


def lasting_folder(home: Path, volumes: Sequence[Path]) -> Path:
    """Where chosen ids outlast a pause: in the home, unless only another folder is on a volume."""
    is_home_best = not volumes or any(map(home.is_relative_to, volumes))
    return (home if is_home_best else volumes[0]) / ".sandfleet"


def cannot_repeat(message: str) -> Failure:
    return Failure("data_loss", message, status=410)


def _find(records: bytes | bytearray, command_id: str) -> bytes | None:
    place = records.find(digest(command_id.encode()))
    return None if place < 0 else bytes(records[place + DIGEST_BYTES : place + RECORD_BYTES])


def _ensure_folder(folder: Path) -> None:
    """It may lie in a repository, so git is told to ignore it. Whoever owns its parent can remove it."""
    with suppress(FileExistsError):
        folder.mkdir()
        (folder / ".gitignore").write_text("*\n")
        parent = folder.parent.stat()
        with suppress(OSError):  # Only root can give it away, and only root needs to.
            os.chown(folder, parent.st_uid, parent.st_gid, follow_symlinks=False)


class GeneratedIds:
    """An epoch is this run of the agent, and how many such ids it had seen by then."""

    def __init__(self, boot: str, kept: int = KEPT_GENERATED_IDS) -> None:
        self._boot = boot
        self._kept = kept
        self._records = bytearray()
        self._forgotten = 0

    @property
    def epoch(self) -> str:
        return f"{self._boot}-{self._forgotten + len(self._records) // RECORD_BYTES}"

    def find(self, command_id: str) -> bytes | None:
        """The digest of the command that was started under this id."""
        return _find(self._records, command_id)

    def check_remembers(self, epoch: str) -> None:
        """That a command which was first sent in `epoch`, and which `find` does not know, never started."""
        if not (parts := _EPOCH.fullmatch(epoch)):
            raise invalid("epoch must be one that the agent gave")
        if parts[1] != self._boot:
            raise cannot_repeat("the agent has restarted, and cannot tell whether the command ran")
        if int(parts[2]) < self._forgotten:
            raise cannot_repeat(
                f"{self._kept} commands have started since, and the agent cannot tell whether this one ran"
            )

    @contextmanager
    def recording(self, command_id: str, command_digest: bytes) -> Iterator[None]:
        yield
        self._records += digest(command_id.encode()) + command_digest
        if len(self._records) > self._kept * RECORD_BYTES:
            del self._records[:RECORD_BYTES]
            self._forgotten += 1


class ChosenIds:
    """Each is written to all of the files that take it, and any one of them is enough."""

    def __init__(self, paths: Sequence[Path], limit: int = MAX_CHOSEN_IDS) -> None:
        self._paths = paths
        self._limit = limit
        self._records = bytearray()
        for path in paths:
            with (
                suppress(FileNotFoundError, NotADirectoryError, PermissionError),
                os.fdopen(os.open(path, os.O_RDONLY | _OPEN_FLAGS), "rb") as file,
            ):
                self._merge(file.read(limit * RECORD_BYTES) or b"")

    def find(self, command_id: str) -> bytes | None:
        """The digest of the command that was started under this id."""
        return _find(self._records, command_id)

    @contextmanager
    def recording(self, command_id: str, command_digest: bytes) -> Iterator[None]:
        """Writes first, since the agent may die at any moment. If the block fails, the id is free again."""
        if len(self._records) >= self._limit * RECORD_BYTES:
            message = f"the sandbox has had {self._limit} commands with an id, which is the limit"
            raise Failure("resource_exhausted", message)
        record, problems = digest(command_id.encode()) + command_digest, []
        with ExitStack() as files, ExitStack() as on_failure:
            for path in self._paths:
                try:
                    _ensure_folder(path.parent)
                    file = os.open(path, os.O_WRONLY | os.O_CREAT | _OPEN_FLAGS, 0o644)
                    files.callback(os.close, file)
                    size = os.fstat(file).st_size
                    # A file that was deleted, or whose disk was full, lacks earlier ids too.
                    start = size if size == len(self._records) else 0
                    missing = self._records[start:] + record
                    if os.pwrite(file, missing, start) < len(missing):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    on_failure.callback(os.ftruncate, file, len(self._records))
                except OSError as error:
                    problems.append(f"{path.parent}: {error.strerror}")
            if len(problems) == len(self._paths):
                raise Failure("resource_exhausted", f"the id cannot be recorded ({'; '.join(problems)})")
            yield
            on_failure.pop_all()
        self._records += record

    def _merge(self, records: bytes) -> None:
        if records in self._records:
            return
        known = bytes(self._records)
        place = 0  # Both are in the same order, so a search seldom goes far.
        for start in range(0, len(records), RECORD_BYTES):
            record = records[start : start + RECORD_BYTES]
            if (found := known.find(record, place)) >= 0:
                place = found
            else:
                self._records += record
