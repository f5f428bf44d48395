"""What the SDKs are told about a file. Everything here blocks, so it runs in a thread."""

import errno
import grp
import os
import pwd
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sandfleet.agent.http.errors import Failure, invalid, valid_text
from sandfleet.agent.http.json_fields import Json

METADATA_PREFIX = "user.e2b."
MAX_LISTED = 100_000
MAX_LISTED_CHARS = 32 * 2**20
_TYPES = {stat.S_IFDIR: "FILE_TYPE_DIRECTORY", stat.S_IFLNK: "FILE_TYPE_SYMLINK"}
_EPOCH = datetime.fromtimestamp(0, UTC)


def entry(path: Path) -> Json:
    try:
        own = target = path.lstat()
    except NotADirectoryError:
        raise FileNotFoundError(errno.ENOENT, "", str(path)) from None
    link: Json = {}
    if stat.S_ISLNK(own.st_mode):
        link = {"isSymlink": True, "symlinkTarget": valid_text(_link_target(path))}
        with suppress(OSError):
            target = path.stat()
    return {
        "name": valid_text(path.name),
        "path": valid_text(str(path)),
        "type": _TYPES.get(stat.S_IFMT(target.st_mode), "FILE_TYPE_FILE"),
        "size": str(own.st_size),
        "mode": target.st_mode & 0o777,
        "permissions": stat.filemode(own.st_mode),
        "owner": _name(pwd.getpwuid, own.st_uid),
        "group": _name(grp.getgrgid, own.st_gid),
        "modifiedTime": _timestamp(own.st_mtime_ns),
        "metadata": read_metadata(path),
        **link,
    }


def entry_if_present(path: Path) -> Json | None:
    try:
        return entry(path)
    except OSError:
        return None


def require_directory(path: Path) -> None:
    if not stat.S_ISDIR(path.stat().st_mode):
        raise invalid(f"{path} is not a directory")


def require_regular(file: int, path: Path) -> None:
    mode = os.fstat(file).st_mode
    if not stat.S_ISREG(mode):
        raise invalid(f"{path} is {'a directory' if stat.S_ISDIR(mode) else 'not a regular file'}")


def paths_below(root: Path, depth: int) -> list[str]:
    """Sorted, with each folder before what it holds. Links below the root are not followed."""
    require_directory(root)
    found: list[str] = []
    folders, chars = [(str(root), depth)], 0
    while folders:
        folder, levels = folders.pop()
        try:
            with os.scandir(folder) as children:
                for child in children:
                    found.append(child.path)
                    if len(found) > MAX_LISTED:
                        raise Failure("resource_exhausted", f"{root} has over {MAX_LISTED} entries to list")
                    if (chars := chars + len(child.path)) > MAX_LISTED_CHARS:
                        raise Failure("resource_exhausted", f"the paths below {root} are over 32 MiB in all")
                    if levels > 1 and child.is_dir(follow_symlinks=False):
                        folders.append((child.path, levels - 1))
        except (FileNotFoundError, PermissionError):
            if levels == depth:
                raise
    found.sort(key=lambda path: path.replace("/", "\0"))
    return found


def read_metadata(file: Path | int) -> dict[str, str]:
    try:
        return {
            valid_text(name.removeprefix(METADATA_PREFIX)): os.getxattr(file, name).decode(errors="replace")
            for name in os.listxattr(file)
            if name.startswith(METADATA_PREFIX)
        }
    except OSError:  # The file system has no extended attributes, or the link leads nowhere.
        return {}


def replace_metadata(file: int, metadata: Mapping[str, str]) -> None:
    try:
        for key, value in metadata.items():
            os.setxattr(file, METADATA_PREFIX + key, os.fsencode(value))
        for key in read_metadata(file).keys() - metadata.keys():
            os.removexattr(file, METADATA_PREFIX + key)
    except OSError as error:
        raise invalid(f"the file system cannot keep this metadata: {error.strerror}") from None


def _link_target(path: Path) -> str:
    try:
        return os.path.realpath(path)
    except RecursionError:  # A chain of hundreds of links, which the kernel would not follow either.
        return str(path.readlink())


def _name(look_up: Callable[[int], tuple[object, ...]], number: int) -> str:
    try:
        return valid_text(str(look_up(number)[0]))
    except KeyError:
        return str(number)


def _timestamp(nanoseconds: int) -> str:
    try:
        moment = _EPOCH + timedelta(microseconds=nanoseconds // 1000)
    except OverflowError:
        moment = _EPOCH
    return moment.isoformat().replace("+00:00", "Z")
