"""Random trees of files, random edits of them, and a description by which two trees can be compared."""

import hashlib
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

NAMES = ["a", "b", "c", "d", "é", "two\nlines", " ", "-rf", ".wh.a", "..."]
NAMES += ["n" * 255, os.fsdecode(b"\xff\xfe")]
MODES = [0o644, 0o600, 0o755, 0o4755, 0o2755, 0o1777, 0o444, 0o500, 0o100, 0o000]
TIMES = [0, -(10**15), 1_234_567_890_123_456_789, 2**33 * 10**9 + 1]


def entries(root):
    return sorted(Path(above, name) for above, folders, files in os.walk(root) for name in folders + files)


def _is_folder(path):
    return stat.S_ISDIR(path.lstat().st_mode)


def _remove(path):
    if os.path.lexists(path):
        shutil.rmtree(path) if _is_folder(path) else path.unlink()


def edit(root, random, count):
    """The same seed gives the same edits of the same tree. All stays open to its owner."""
    for _ in range(count):
        found = entries(root)
        folders = [root, *filter(_is_folder, found)]
        files = [path for path in found if stat.S_ISREG(path.lstat().st_mode)]
        new = random.choice(folders) / random.choice(NAMES)
        action = random.choice(
            ["file", "file", "folder", "folder", "other", "move", "remove", "rewrite", "link"]
        )
        if action in ("file", "folder", "other"):
            _remove(new)
            {"file": _write, "folder": lambda path, _: path.mkdir(), "other": _make_other}[action](
                new, random
            )
        elif action == "move" and found:
            with suppress(OSError):  # Into itself, or onto another kind.
                random.choice(found).rename(new)
        elif action == "remove" and found:
            _remove(random.choice(found))
        elif action == "rewrite" and files:  # The size and the mtime stay as they were.
            status = (path := random.choice(files)).stat()
            with path.open("r+b") as file:
                file.write(random.randbytes(min(status.st_size, 8)))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        elif action == "link" and files and not os.path.lexists(new):
            os.link(random.choice(files), new)


def _write(path, random):
    with path.open("wb") as file:
        for _ in range(random.choice([0, 1, 1, 1, 2])):
            file.seek(random.choice([0, 0, 0, 2**20]), os.SEEK_CUR)
            file.write(random.randbytes(random.choice([1, 100, 5000, 300_000])))
        file.truncate(file.tell() + random.choice([0, 0, 0, 2**20]))


def _make_other(path, random):
    if random.random() < 0.3:
        os.mkfifo(path)
    else:
        path.symlink_to(random.choice(["/etc/passwd", "..", "nowhere", *NAMES]))


def edit_attributes(root, random, *, owners):
    """Last, since it locks the owner out of some."""
    for path in reversed(entries(root)):
        mode = path.lstat().st_mode
        if random.random() < 0.7 or not mode & stat.S_IWUSR:
            continue
        if owners:
            os.lchown(path, random.choice([0, 1000, 4242]), random.choice([0, 77]))
        if stat.S_ISREG(mode) or stat.S_ISDIR(mode):
            for name in os.listxattr(path):
                if name.startswith("user."):
                    os.removexattr(path, name)
            if random.random() < 0.5:
                os.setxattr(
                    path, f"user.{random.choice(NAMES[:6])}", random.randbytes(random.choice([0, 99]))
                )
        if not stat.S_ISLNK(mode):
            path.chmod(random.choice(MODES))
        os.utime(path, ns=(0, random.choice(TIMES)), follow_symlinks=False)


def give_attributes(root):
    """As an image's are, they are the same in each copy."""
    for path in (root, *entries(root)):
        if not path.is_symlink() and (path.is_file() or path.is_dir()):
            os.setxattr(path, "user.image", b"yes")
        os.utime(path, ns=(10**18, 10**18), follow_symlinks=False)


def describe(root):
    """All that a snapshot keeps. It opens up what it may not read, and closes it again."""
    described, first_names = {}, {}

    def visit(path):
        status, name = path.lstat(), str(path.relative_to(root))
        is_plain = stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)
        facts = {
            "mode": oct(status.st_mode),
            "owner": (status.st_uid, status.st_gid),
            "time": status.st_mtime_ns,
        }
        if is_locked := is_plain and os.geteuid() != 0 and status.st_mode & 0o500 != 0o500:
            path.chmod(0o700)
        if is_plain:
            facts["xattrs"] = {each: os.getxattr(path, each) for each in os.listxattr(path)}
        if stat.S_ISDIR(status.st_mode):
            for each in sorted(path.iterdir()):
                visit(each)
        elif stat.S_ISLNK(status.st_mode):
            facts["target"] = path.readlink()
        elif is_plain:
            facts["content"] = hashlib.md5(path.read_bytes()).hexdigest()
            facts["sparse"] = status.st_blocks * 512 < status.st_size - 2**19
            facts["same as"] = first_names.setdefault(status.st_ino, name)
        if is_locked:
            path.chmod(stat.S_IMODE(status.st_mode))
        described[name] = facts

    visit(root)
    return described
