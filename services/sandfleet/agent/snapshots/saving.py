"""Walks one tree, and writes the records of what changed in it."""

import errno
import os
import stat
from collections.abc import Iterator

from sandfleet.agent.snapshots import records
from sandfleet.agent.snapshots.access import (
    OPEN_FOLDER,
    OWN_UID,
    by_path,
    can_edit,
    can_own,
    can_replace,
    lacks,
    opened,
    read_xattrs,
)
from sandfleet.agent.snapshots.baseline import place
from sandfleet.agent.snapshots.errors import Refusal, at_path, shown
from sandfleet.agent.snapshots.layout import IMAGE, Layout, Tree

OPEN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
READ_FOLDER = stat.S_IRUSR | stat.S_IXUSR
BLOCK_BYTES = 512


class TreeSaver:
    def __init__(
        self,
        tree: Tree,
        layout: Layout,
        out: records.Writer,
        started: int,
        places: set[int] | None,
    ) -> None:
        """`started` and `places` are the baseline. There are no places where folders cannot move."""
        self._tree = tree
        self._layout = layout
        self._out = out
        self._started = started
        self._places = places
        self._root = tree.path.rstrip("/")
        self._unwritten: list[str] = []  # The unchanged folders that lead here and have no record yet.
        self._linked: dict[tuple[int, int], tuple[str, int]] = {}  # A first path, and how many are to come.

    def save(self) -> None:
        tree = self._tree
        try:
            status = os.stat(tree.path)
            if not stat.S_ISDIR(status.st_mode):
                self._save_mounted_file(status)
                return
            self._out.record(records.TREE, tree.name)
            with opened(None, tree.path, status, OPEN_FOLDER, READ_FOLDER) as folder:
                if tree.layer:
                    self._save_layer(folder, None, tree.layer, "", self._root, status, 0)
                else:
                    self._save_folder(folder, "", self._root, status, tree.kind != IMAGE, 0)
        except OSError as error:
            raise at_path("read", tree.path, error) from None

    def _save_mounted_file(self, status: os.stat_result) -> None:
        """A volume's `subPath` may be one file. If we cannot write to it, it is another container's."""
        path = self._tree.path
        if can_edit(None, path, status):
            self._out.record(records.TREE, self._tree.name)
            with opened(None, path, status, OPEN_FILE, stat.S_IRUSR) as file:
                self._save_file(file, "", path, status)

    def _save_folder(
        self, folder: int, name: str, path: str, status: os.stat_result, is_whole: bool, depth: int
    ) -> None:
        """With `is_whole`, nothing in it is taken for the image's."""
        is_listed = is_whole or status.st_ctime_ns >= self._started
        if is_listed:
            self._begin(records.FOLDER, name, status, folder)
        else:
            self._unwritten.append(name)
            if not depth:
                self._write_folders_above()
        with os.scandir(folder) as entries:
            for entry in entries:
                if not self._save_entry(folder, entry.name, path, is_whole, depth) and is_listed:
                    self._out.record(records.KEPT, entry.name)
        if self._unwritten:
            self._unwritten.pop()
        else:
            self._out.record(records.END)

    def _save_layer(
        self,
        folder: int,
        layer_parent: int | None,
        layer_name: str,
        name: str,
        path: str,
        status: os.stat_result,
        depth: int,
    ) -> None:
        """An overlay's upper folder names all that changed, so the rest is not looked at."""
        layer = os.open(layer_name, OPEN_FOLDER, dir_fd=layer_parent)
        try:
            if read_xattrs(layer).get("user.overlay.opaque") == b"y":
                self._save_folder(folder, name, path, status, True, depth)
                return
            self._begin(records.PATCHED_FOLDER, name, status, folder)
            with os.scandir(layer) as entries:
                for entry in entries:
                    self._save_entry(folder, entry.name, path, True, depth, layer)
            self._out.record(records.END)
        finally:
            os.close(layer)

    def _save_entry(
        self, folder: int, name: str, above: str, is_whole: bool, depth: int, layer: int | None = None
    ) -> bool:
        """False if it got no record because a fresh sandbox has it."""
        path = f"{above}/{name}"
        if self._layout.leaves_out(path, name):
            return True
        try:
            try:
                status = os.lstat(name, dir_fd=folder)
            except FileNotFoundError:
                if layer is not None:
                    self._out.record(records.DELETED, name)
                return True
            # What another user left in a volume before the start, as an init container does, is in a fresh
            # sandbox too. In the image, a folder is whole only if it may have moved.
            is_in_fresh_volume = self._tree.kind != IMAGE and not can_own(status.st_uid)
            is_changed = status.st_ctime_ns >= self._started or (is_whole and not is_in_fresh_volume)
            if stat.S_ISDIR(status.st_mode):
                is_others = not is_changed and status.st_uid != OWN_UID
                if is_others and not os.access(name, os.R_OK | os.X_OK, dir_fd=folder):
                    return False
                return self._enter(folder, name, path, status, is_whole, depth + 1, layer)
            if not is_changed:
                return stat.S_ISSOCK(status.st_mode)
            if self._layout.is_transient(folder, name, status.st_mode):
                return True
            if not (can_own(status.st_uid) or can_replace(folder, status) or can_edit(folder, name, status)):
                raise Refusal(
                    f"{shown(path)} belongs to user {status.st_uid}, and has changed or moved in a folder "
                    "where the agent may not put it back"
                )
            self._save_other(folder, name, path, status)
        except OSError as error:
            raise at_path("read", path, error) from None
        return True

    def _enter(
        self,
        parent: int,
        name: str,
        path: str,
        status: os.stat_result,
        is_whole: bool,
        depth: int,
        layer: int | None,
    ) -> bool:
        if depth > records.MAX_DEPTH:
            raise Refusal(f"{shown(path)} is over {records.MAX_DEPTH} folders deep")
        is_whole = is_whole or self._may_have_moved(parent, path, status)
        with opened(parent, name, status, OPEN_FOLDER, READ_FOLDER) as folder:
            if layer is not None:
                self._save_layer(folder, layer, name, name, path, status, depth)
            else:
                self._save_folder(folder, name, path, status, is_whole, depth)
        return is_whole or status.st_ctime_ns >= self._started

    def _may_have_moved(self, parent: int, path: str, status: os.stat_result) -> bool:
        if self._places is None or status.st_ctime_ns < self._started:
            return False
        if place(path, status.st_ino) in self._places:
            return False
        return os.fstat(parent).st_uid == OWN_UID or os.access(".", os.W_OK, dir_fd=parent)

    def _save_other(self, folder: int, name: str, path: str, status: os.stat_result) -> None:
        if status.st_nlink > 1 and (first := self._earlier_path(path, status)):
            self._write_folders_above()
            self._out.record(records.HARD_LINK, name)
            self._out.text(first)
        elif stat.S_ISLNK(status.st_mode):
            self._begin(records.SYMLINK, name, status, by_path(folder, name))
            self._out.text(os.readlink(name, dir_fd=folder))
        elif not stat.S_ISREG(status.st_mode):
            self._begin(records.NODE, name, status, by_path(folder, name))
            self._out.pair(os.major(status.st_rdev), os.minor(status.st_rdev))
        elif lacks(status, stat.S_IRUSR):
            with opened(folder, name, status, OPEN_FILE, stat.S_IRUSR) as file:
                self._save_file(file, name, path, status)
        else:
            file = os.open(name, OPEN_FILE, dir_fd=folder)
            try:
                self._save_file(file, name, path, status)
            finally:
                os.close(file)

    def _earlier_path(self, path: str, status: os.stat_result) -> str | None:
        key, own = (status.st_dev, status.st_ino), path[len(self._root) + 1 :]
        first, left = self._linked.pop(key, (own, status.st_nlink))
        if left > 1:
            self._linked[key] = first, left - 1
        return None if first == own else first

    def _save_file(self, file: int, name: str, path: str, status: os.stat_result) -> None:
        out, size = self._out, status.st_size
        self._begin(records.FILE, name, status, file)
        is_dense = 0 < size <= status.st_blocks * BLOCK_BYTES and size <= records.CHUNK_BYTES
        for start, end in ((0, size),) if is_dense else _extents(file, size):
            out.pair(start, end - start)
            while start < end:
                if not (data := os.pread(file, min(end - start, records.CHUNK_BYTES), start)):
                    raise _changed(path)
                out.data(data)
                start += len(data)
        out.pair(size, 0)
        # Process 1 and other containers are not stopped. A log that has only grown is saved as it was.
        now = os.fstat(file)
        if now.st_ino != status.st_ino or (now.st_mtime_ns != status.st_mtime_ns and now.st_size <= size):
            raise _changed(path)

    def _begin(self, kind: int, name: str, status: os.stat_result, entry: int | str) -> None:
        xattrs = read_xattrs(entry)
        if xattrs and sum(len(key) + len(value) for key, value in xattrs.items()) > records.MAX_XATTR_BYTES:
            raise OSError(errno.E2BIG, f"it has over {records.MAX_XATTR_BYTES} bytes of extended attributes")
        if self._unwritten:
            self._write_folders_above()
        self._out.record(kind, name)
        self._out.attributes(status, xattrs)

    def _write_folders_above(self) -> None:
        for name in self._unwritten:
            self._out.record(records.UNCHANGED_FOLDER, name)
        self._unwritten.clear()


def _extents(file: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(file, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # The rest is a hole.
                return
            raise
        if start >= size:
            return
        end = min(os.lseek(file, start, os.SEEK_HOLE), size)
        yield start, end


def _changed(path: str) -> Refusal:
    return Refusal(f"{shown(path)} was changed while it was read, by a process that the agent cannot stop")
