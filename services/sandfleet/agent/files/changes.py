"""Changes to the file system. They block, so they run in a thread.

As in E2B, they are made with the agent's own rights, and the user becomes the owner of what is new.
"""

import errno
import os
import shutil
import stat
from contextlib import suppress
from io import BufferedWriter
from pathlib import Path

from sandfleet.agent.failures import Failure, invalid
from sandfleet.agent.users import User


def make_folders(path: Path, user: User) -> None:
    for folder in (*reversed(path.parents), path):
        if folder.is_dir():
            continue
        try:
            folder.mkdir(0o755)
        except FileExistsError:
            if not folder.is_dir():  # Another call may have just made it.
                raise invalid(f"{folder} exists and is not a directory") from None
        else:
            user.take(folder)


def make_new_folder(path: Path, user: User) -> None:
    if path.is_dir():
        raise Failure("already_exists", f"directory {path} already exists")
    make_folders(path, user)


def move(source: Path, destination: Path, user: User) -> None:
    source.lstat()  # So that no folder is made for a source that is missing.
    make_folders(destination.parent, user)
    try:
        source.rename(destination)
    except OSError as error:
        if error.errno != errno.EXDEV or destination.is_dir():
            raise
        shutil.move(source, destination, copy_function=_copy_with_owner)


def remove(path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()


def open_for_writing(path: Path, user: User) -> BufferedWriter:
    """In place, so that an existing file keeps its mode, owner and links."""
    make_folders(path.parent, user)
    flags = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK  # Opening a named pipe must not wait for its reader.
    try:
        number, is_new = os.open(path, flags | os.O_EXCL, 0o644), True
    except FileExistsError:
        number, is_new = os.open(path, flags | os.O_TRUNC, 0o644), False
    try:
        require_regular(number, path)
        if is_new:
            user.take(number)
    except BaseException:
        os.close(number)
        raise
    return os.fdopen(number, "wb")


def require_regular(file: int, path: Path) -> None:
    mode = os.fstat(file).st_mode
    if not stat.S_ISREG(mode):
        raise invalid(f"{path} is {'a directory' if stat.S_ISDIR(mode) else 'not a regular file'}")


def _copy_with_owner(source: str, destination: str) -> None:
    shutil.copy2(source, destination)
    owner = Path(source).stat()
    with suppress(PermissionError):
        os.chown(destination, owner.st_uid, owner.st_gid)
