"""Removes a folder of any depth, with no recursion and two open files."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

_OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def remove_tree(root: Path, *, force: bool = False) -> None:
    """Follows no link. With `force`, a folder that its owner may not change is opened up first."""
    # For each folder above the open one: its identity, and its subfolders that are left, ours last.
    above: list[tuple[os.stat_result, list[str]]] = []
    folder = _enter(str(root), None, force)
    try:
        left = _remove_files(folder)
        while left or above:
            if left:
                try:
                    child = _enter(left[-1], folder, force)
                except FileNotFoundError:
                    left.pop()
                    continue
                above.append((os.fstat(folder), left))
                folder = _instead_of(folder, child)
                left = _remove_files(folder)
            else:
                parent, left = above.pop()
                folder = _instead_of(folder, os.open("..", _OPEN_FOLDER, dir_fd=folder))
                if not os.path.samestat(parent, os.fstat(folder)):
                    raise OSError(errno.EBUSY, "A folder was moved while it was being removed", str(root))
                os.rmdir(left.pop(), dir_fd=folder)
    finally:
        os.close(folder)
    root.rmdir()


def _enter(name: str, parent: int | None, force: bool) -> int:
    if force:
        mode = os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode
        if stat.S_ISDIR(mode) and mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(name, stat.S_IRWXU, dir_fd=parent)
    return os.open(name, _OPEN_FOLDER, dir_fd=parent)


def _instead_of(old: int, new: int) -> int:
    os.close(old)
    return new


def _remove_files(folder: int) -> list[str]:
    """Returns the subfolders."""
    with os.scandir(folder) as entries:
        found = [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
    for name in (name for name, is_folder in found if not is_folder):
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
    return [name for name, is_folder in found if is_folder]
