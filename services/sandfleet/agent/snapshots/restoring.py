"""Applies one tree's records. Each names one entry of a folder that is open, so none can lead elsewhere."""

import errno
import os
import stat
from contextlib import ExitStack, suppress

from sandfleet.agent.snapshots import records
from sandfleet.agent.snapshots.access import (
    IS_PRIVILEGED,
    OPEN_FOLDER,
    by_path,
    can_edit,
    can_make,
    can_own,
    can_replace,
    lacks,
    opened,
    read_xattrs,
)
from sandfleet.agent.snapshots.errors import Refusal, at_path, damaged, shown
from sandfleet.agent.snapshots.layout import MEMORY, Layout, Tree
from sandfleet.agent.snapshots.records import Attributes

CREATE_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
EDIT_FILE = os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW
FOLDERS = (records.FOLDER, records.PATCHED_FOLDER, records.UNCHANGED_FOLDER)
NODE_TYPES = (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK)


class TreeRestorer:
    def __init__(self, tree: Tree, layout: Layout, source: records.Reader) -> None:
        self._tree = tree
        self._layout = layout
        self._source = source
        self._root = tree.path.rstrip("/")

    def restore(self) -> None:
        kind, _ = self._source.record()
        try:
            path, status = self._tree.path, os.stat(self._tree.path)
            if kind in FOLDERS:
                self._fill_folder(kind, None, path, self._root, status, 0)
            elif kind == records.FILE:
                self._fill_file(_open_to_edit(None, path, status), path, self._source.attributes())
            else:
                raise damaged("a tree begins with neither a folder nor a file")
        except OSError as error:
            raise at_path("restore", self._tree.path, error) from None

    def _fill_folder(
        self, kind: int, parent: int | None, name: str, path: str, status: os.stat_result, depth: int
    ) -> None:
        if depth > records.MAX_DEPTH:
            raise damaged(f"it is over {records.MAX_DEPTH} folders deep")
        attributes = None if kind == records.UNCHANGED_FOLDER else self._source.attributes()
        with opened(parent, name, status, OPEN_FOLDER, stat.S_IRWXU) as folder:
            unnamed = set(os.listdir(folder)) if kind == records.FOLDER else set()
            while (record := self._source.record())[0] != records.END:
                self._restore_entry(folder, *record, path, depth)
                unnamed.discard(record[1])
            for each in unnamed:
                try:
                    self._remove(folder, each, f"{path}/{each}")
                except OSError as error:
                    raise at_path("delete", f"{path}/{each}", error) from None
            if self._tree.kind == MEMORY and not depth:  # /dev/shm itself is the node's.
                return
            if attributes:
                _set_attributes(folder, attributes)
            elif can_own(status.st_uid):  # Replacing an entry has moved its mtime.
                os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
        # `opened` may have put the old mode back.
        if attributes and lacks(status, stat.S_IRWXU):
            os.chmod(name, stat.S_IMODE(attributes.mode), dir_fd=parent)

    def _restore_entry(self, folder: int, kind: int, name: str, above: str, depth: int) -> None:
        path = self._checked(above, name)
        try:
            if kind == records.FILE:
                self._restore_file(folder, name, path)
            elif kind in FOLDERS:
                status = self._folder_at(folder, name, path, may_create=kind != records.UNCHANGED_FOLDER)
                self._fill_folder(kind, folder, name, path, status, depth + 1)
            elif kind == records.KEPT:
                if not _status(folder, name):
                    raise _not_in_image(path)
            elif kind == records.DELETED:
                self._remove(folder, name, path)
            elif kind == records.SYMLINK:
                self._restore_symlink(folder, name, path)
            elif kind == records.HARD_LINK:
                self._restore_hard_link(folder, name, path)
            elif kind == records.NODE:
                self._restore_node(folder, name, path)
            else:
                raise damaged(f"{shown(path)} has a record of an unknown kind")
        except OSError as error:
            raise at_path("restore", path, error) from None
        except OverflowError:
            raise damaged(f"{shown(path)} has a number that is out of range") from None

    def _checked(self, above: str, name: str) -> str:
        if name in ("", ".", "..") or "/" in name:
            raise damaged(f"{shown(name)} is not the name of an entry")
        if self._layout.leaves_out(path := f"{above}/{name}", name):
            raise Refusal(f"the snapshot has {shown(path)}, which here is a mount or the agent's own")
        return path

    def _folder_at(self, parent: int, name: str, path: str, *, may_create: bool) -> os.stat_result:
        if (status := _status(parent, name)) and stat.S_ISDIR(status.st_mode):
            return status
        if not may_create:
            raise _not_in_image(path)
        if status:
            self._make_room(parent, name, path)
        os.mkdir(name, stat.S_IRWXU, dir_fd=parent)
        return os.lstat(name, dir_fd=parent)

    def _restore_file(self, folder: int, name: str, path: str) -> None:
        attributes = self._source.attributes()
        try:
            file = os.open(name, CREATE_FILE, 0o600, dir_fd=folder)
        except FileExistsError:
            file = self._replace_file(folder, name, path, attributes)
        self._fill_file(file, path, attributes)

    def _fill_file(self, file: int, path: str, attributes: Attributes) -> None:
        """Closes the file."""
        source = self._source
        try:
            end = 0
            while True:
                start, length = source.pair()
                if start < end:
                    raise damaged(f"the parts of {shown(path)} overlap")
                if not length:
                    break
                end = start + length
                while start < end:
                    data = source.data(end - start)
                    while data:
                        written = os.pwrite(file, data, start)
                        start, data = start + written, data[written:]
            if start > end:
                os.ftruncate(file, start)
            _set_attributes(file, attributes)
        finally:
            os.close(file)

    def _replace_file(self, folder: int, name: str, path: str, wanted: Attributes) -> int:
        """An agent that is not root may be able to edit a file that it could not make."""
        status = os.lstat(name, dir_fd=folder)
        has_owner = (status.st_uid, status.st_gid) == (wanted.uid, wanted.gid)
        keeps_owner = has_owner and status.st_nlink == 1 and not can_make(folder, wanted.uid, wanted.gid)
        if can_edit(folder, name, status) and (keeps_owner or not can_replace(folder, status)):
            return _open_to_edit(folder, name, status)
        self._make_room(folder, name, path)
        return os.open(name, CREATE_FILE, 0o600, dir_fd=folder)

    def _restore_symlink(self, folder: int, name: str, path: str) -> None:
        attributes, target = self._source.attributes(), self._source.text()
        status = _status(folder, name)
        # Such as /lib, without which no program could start meanwhile.
        if not (status and stat.S_ISLNK(status.st_mode) and os.readlink(name, dir_fd=folder) == target):
            self._make_room(folder, name, path)
            os.symlink(target, name, dir_fd=folder)
        _set_attributes(by_path(folder, name), attributes)

    def _restore_node(self, folder: int, name: str, path: str) -> None:
        attributes, device = self._source.attributes(), self._source.pair()
        if stat.S_IFMT(attributes.mode) not in NODE_TYPES:
            raise damaged(f"{shown(path)} is neither a FIFO nor a device")
        self._make_room(folder, name, path)
        os.mknod(name, stat.S_IFMT(attributes.mode) | 0o600, os.makedev(*device), dir_fd=folder)
        _set_attributes(by_path(folder, name), attributes)

    def _restore_hard_link(self, folder: int, name: str, path: str) -> None:
        *steps, last = self._source.text().split("/", records.MAX_DEPTH)
        self._make_room(folder, name, path)
        with ExitStack() as folders:
            above, parent = self._root, os.open(self._tree.path, OPEN_FOLDER)
            folders.callback(os.close, parent)
            for step in steps:
                above, status = self._checked(above, step), os.lstat(step, dir_fd=parent)
                if not stat.S_ISDIR(status.st_mode):
                    raise damaged(f"the hard link {shown(path)} leads through something that is no folder")
                parent = folders.enter_context(opened(parent, step, status, OPEN_FOLDER, stat.S_IRWXU))
            self._checked(above, last)
            os.link(last, name, src_dir_fd=parent, dst_dir_fd=folder, follow_symlinks=False)

    def _make_room(self, folder: int, name: str, path: str) -> None:
        if (status := _status(folder, name)) and stat.S_ISSOCK(status.st_mode):
            os.unlink(name, dir_fd=folder)
        elif status and not self._remove(folder, name, path):
            raise OSError(errno.EBUSY, "a mount, a socket or the agent's own state is in the way")

    def _remove(self, folder: int, name: str, path: str) -> bool:
        """It spares what no snapshot holds, and the folders that lead there. True if nothing is left."""
        if self._layout.leaves_out(path, name):
            return False
        if not (status := _status(folder, name)):
            return True
        if self._layout.is_transient(folder, name, status.st_mode):
            return False
        if not stat.S_ISDIR(status.st_mode):
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)
            return True
        with opened(folder, name, status, OPEN_FOLDER, stat.S_IRWXU) as inner:
            removed = [self._remove(inner, each, f"{path}/{each}") for each in os.listdir(inner)]
        if all(removed):
            os.rmdir(name, dir_fd=folder)
        return all(removed)


def _status(folder: int, name: str) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        return None


def _open_to_edit(folder: int | None, name: str, status: os.stat_result) -> int:
    if lacks(status, stat.S_IWUSR):
        os.chmod(name, 0o600, dir_fd=folder)
    return os.open(name, EDIT_FILE, dir_fd=folder)


def _set_attributes(entry: int | str, wanted: Attributes) -> None:
    """Those that differ, as far as we have the right. A new owner clears setuid, so it is first."""
    follow = isinstance(entry, int)
    status, mode = os.stat(entry, follow_symlinks=follow), stat.S_IMODE(wanted.mode)
    is_ours = can_own(status.st_uid)  # A folder such as /tmp is not, for an agent that is not root.
    if is_given := is_ours and (status.st_uid, status.st_gid) != (wanted.uid, wanted.gid):
        mode &= ~_give_owner(entry, wanted)
    has_new_xattrs = _set_xattrs(entry, wanted.xattrs, is_ours)
    if not is_ours:
        return
    has_other_mode = is_given or has_new_xattrs or mode != stat.S_IMODE(status.st_mode)
    if has_other_mode and not stat.S_ISLNK(status.st_mode):
        os.chmod(entry, mode)
    os.utime(entry, ns=wanted.times, follow_symlinks=follow)


def _give_owner(entry: int | str, wanted: Attributes) -> int:
    """An agent that is not root keeps what it cannot give away. Returns the bits that would then be wrong."""
    follow = isinstance(entry, int)
    if IS_PRIVILEGED:
        os.chown(entry, wanted.uid, wanted.gid, follow_symlinks=follow)
        return 0
    wrong = 0 if can_own(wanted.uid) else stat.S_ISUID
    try:
        os.chown(entry, -1, wanted.gid, follow_symlinks=follow)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL):  # The latter is for a group that is not mapped.
            raise
        wrong |= stat.S_ISGID
    return wrong


def _set_xattrs(entry: int | str, wanted: dict[str, bytes], is_ours: bool) -> bool:
    """Whether any differed."""
    if (present := read_xattrs(entry)) == wanted:
        return False
    follow = isinstance(entry, int)
    settable = "" if IS_PRIVILEGED else ("user.", "system.") if is_ours else "user."
    for name in present.keys() - wanted.keys():
        if name.startswith(settable):
            os.removexattr(entry, name, follow_symlinks=follow)
    # An ACL may take away our right to set the others.
    for name, value in sorted(wanted.items() - present.items(), reverse=True):
        if name.startswith(settable):
            os.setxattr(entry, name, value, follow_symlinks=follow)
    return True


def _not_in_image(path: str) -> Refusal:
    return Refusal(f"the snapshot builds on {shown(path)}, which this sandbox lacks; is its image another?")
