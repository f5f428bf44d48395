"""Changes to the file system. They block, so they run in a thread.

As in E2B, they are made with the agent's own rights, and the user becomes the owner of what is new.
"""

import errno
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from sandfleet.agent.files.drafts import MOVE, draft_in
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.system.users import User
from sandfleet.bounded.trees import remove_tree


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
            user.take_ownership(folder)


def make_new_folder(path: Path, user: User) -> None:
    if path.is_dir():
        raise Failure("already_exists", f"directory {path} already exists")
    if path.exists():  # Pydantic AI's harness picks its exception by these words.
        raise invalid(f"{path} already exists and is not a directory")
    make_folders(path, user)


def move(source: Path, destination: Path, user: User) -> None:
    source.lstat()  # So that no folder is made for a source that is missing.
    make_folders(destination.parent, user)
    try:
        source.rename(destination)
    except OSError as error:
        if error.errno != errno.EXDEV or destination.is_dir():
            raise
        _move_to_another_file_system(source, destination)


def remove(path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISDIR(path.lstat().st_mode):
            remove_tree(path)
        else:
            path.unlink()


def _move_to_another_file_system(source: Path, destination: Path) -> None:
    """Neither changes until the copy is whole."""
    if not os.access(source.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "", str(source))
    draft = draft_in(destination.parent, MOVE)
    try:
        _copy(source, draft)
        draft.rename(destination)
    except BaseException:
        with suppress(OSError):
            remove_tree(draft, force=True) if draft.is_dir() and not draft.is_symlink() else draft.unlink()
        raise
    remove(source)


def _copy(source: Path, destination: Path) -> None:
    # Each is visited twice, since a folder's mode and times can be set only once it is filled.
    left = [(str(source), str(destination), False)]
    while left:
        old, new, is_filled = left.pop()
        status = os.lstat(old)
        if is_filled:
            with suppress(PermissionError):
                os.chown(new, status.st_uid, status.st_gid, follow_symlinks=False)
            shutil.copystat(old, new, follow_symlinks=False)
            continue
        left.append((old, new, True))
        if stat.S_ISDIR(status.st_mode):
            Path(new).mkdir(0o700)
            with os.scandir(old) as children:
                left += [(child.path, f"{new}/{child.name}", False) for child in children]
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            shutil.copyfile(old, new, follow_symlinks=False)
        else:
            raise invalid(f"{old} is not a regular file, so it cannot move to another file system")
