"""Opens entries through their folder's descriptor, so that no link is followed and no path is too long."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

OPEN_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
OWN_UID = os.geteuid()
OWN_GIDS = {os.getegid(), *os.getgroups()}
_FILE_CAPABILITIES = 0b1011  # CHOWN, DAC_OVERRIDE and FOWNER
# The node sets these, for its own purposes.
_NODE_XATTRS = ("security.selinux", "security.ima", "security.evm", "security.SMACK64", "system.nfs4_acl")


def _is_privileged() -> bool:
    """Root may have lost its capabilities, and is then a user like any other."""
    with open("/proc/self/status", "rb") as status:
        effective = next(int(line.split()[1], 16) for line in status if line.startswith(b"CapEff:"))
    return effective & _FILE_CAPABILITIES == _FILE_CAPABILITIES


IS_PRIVILEGED = _is_privileged()


def can_own(uid: int) -> bool:
    """Whether we can set the attributes of this user's entries."""
    return IS_PRIVILEGED or uid == OWN_UID


def can_make(folder: int, uid: int, gid: int) -> bool:
    """Whether we can give a new entry of this folder that user and group."""
    if IS_PRIVILEGED or (uid == OWN_UID and gid in OWN_GIDS):
        return True
    above = os.fstat(folder)
    return uid == OWN_UID and gid == above.st_gid and bool(above.st_mode & stat.S_ISGID)


def can_replace(folder: int, status: os.stat_result) -> bool:
    """Whether we can remove this entry of the folder, and make another."""
    above = os.fstat(folder)
    if can_own(above.st_uid):
        return True
    is_guarded = above.st_mode & stat.S_ISVTX and status.st_uid != OWN_UID
    return not is_guarded and os.access(".", os.W_OK, dir_fd=folder)


def can_edit(folder: int | None, name: str, status: os.stat_result) -> bool:
    """Whether it is a file into which we can write."""
    is_writable = can_own(status.st_uid) or os.access(name, os.W_OK, dir_fd=folder)
    return stat.S_ISREG(status.st_mode) and is_writable


def lacks(status: os.stat_result, rights: int) -> bool:
    """Whether we own it, and have to give ourselves these rights."""
    return status.st_mode & rights != rights and status.st_uid == OWN_UID and not IS_PRIVILEGED


@contextmanager
def opened(parent: int | None, name: str, status: os.stat_result, flags: int, rights: int) -> Iterator[int]:
    """An entry of ours has these rights for its owner meanwhile."""
    mode, is_granted = stat.S_IMODE(status.st_mode), lacks(status, rights)
    try:
        if is_granted:
            os.chmod(name, mode | rights, dir_fd=parent)
        number = os.open(name, flags, dir_fd=parent)
        try:
            yield number
        finally:
            os.close(number)
    finally:
        if is_granted:
            os.chmod(name, mode, dir_fd=parent)


def by_path(folder: int, name: str) -> str:
    """For the calls that take no folder's descriptor."""
    return f"/proc/self/fd/{folder}/{name}"


def read_xattrs(entry: int | str) -> dict[str, bytes]:
    follow = isinstance(entry, int)
    try:
        names = os.listxattr(entry, follow_symlinks=follow)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    return {
        name: os.getxattr(entry, name, follow_symlinks=follow)
        for name in names
        if not name.startswith(_NODE_XATTRS)
    }
