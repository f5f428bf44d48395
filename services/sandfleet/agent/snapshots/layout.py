"""Which of the sandbox's folders a snapshot covers, and what it leaves out of them."""

import os
import re
import stat
from collections import namedtuple

# A tree ends at other mounts. It has a `name` that is the same in every sandbox of a pool, and one of these
# kinds. An overlay's `layer` is its upper folder.
Tree = namedtuple("Tree", ("name", "path", "kind", "layer"))
IMAGE, OVERLAY, SCRATCH, VOLUME, MEMORY = "image", "overlay", "scratch", "volume", "memory"

Mount = namedtuple("Mount", ("source", "path", "type", "options"))
# Where containerd and CRI-O keep the folders that an image declares with VOLUME.
_IMAGE_VOLUME = r"/containers/[0-9a-f]{64}/volumes/[^/]+$|-containers/[0-9a-f]{64}/userdata/mounts/"
_NEVER_SAVED = ("/proc/", "/sys/", "/dev/")


def read_mounts() -> list[Mount]:
    def unescaped(field: bytes) -> str:
        return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field))

    with open("/proc/self/mountinfo", "rb") as file:
        rows = [line.rstrip(b"\n").split(b" ") for line in file]
    return [
        Mount(*(unescaped(field) if b"\\" in field else os.fsdecode(field) for field in fields))
        for fields in ((row[3], row[4], row[-3], row[-1]) for row in rows)
    ]


class Layout:
    def __init__(self, trees: list[Tree], ignored: list[str], own_names: str, csi_directory: str) -> None:
        """`own_names` is a pattern for the agent's own files, in whatever folder."""
        mounts = read_mounts()
        declared = [
            Tree(mount.path, mount.path, SCRATCH, "")
            for mount in mounts
            if "containers/" in mount.source and re.search(_IMAGE_VOLUME, mount.source)
        ]
        is_container = any(tree.kind == IMAGE and tree.path == "/" for tree in trees)
        trees = [tree._replace(path=os.path.realpath(tree.path)) for tree in trees]
        trees += declared if is_container else ()
        self._csi_prefix = f"{csi_directory}/"
        self._own_names = re.compile(own_names)
        csi_path = os.path.realpath(csi_directory)
        self.trees = {
            tree.name: tree
            for tree in trees
            if tree.kind == MEMORY or (tree.path != csi_path and not f"{tree.path}/".startswith(_NEVER_SAVED))
        }
        self._left_out = {
            csi_path,
            *(prefix.rstrip("/") for prefix in _NEVER_SAVED),
            *(mount.path for mount in mounts),
            *(tree.path for tree in trees),
            *(f"{tree.path}/lost+found" for tree in trees if tree.kind in (SCRATCH, VOLUME)),
            *(os.path.join(os.path.realpath(parent), name) for parent, name in map(os.path.split, ignored)),
        }

    def leaves_out(self, path: str, name: str) -> bool:
        return path in self._left_out or self.is_own_name(name)

    def is_own_name(self, name: str) -> bool:
        return bool(self._own_names.fullmatch(name))

    def is_transient(self, folder: int, name: str, mode: int) -> bool:
        """Whether it belongs to a running process or to a claim: a socket, or a link to a CSI mount."""
        if stat.S_ISLNK(mode):
            return os.readlink(name, dir_fd=folder).startswith(self._csi_prefix)
        return stat.S_ISSOCK(mode)
