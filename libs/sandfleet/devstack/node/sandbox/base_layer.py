"""The layer that a node's sandboxes share, between the machine's files and their own changes.

A user namespace has no power over the real root's files. So this layer, which the developer owns, holds a
copy of /etc and an empty twin of each system directory that is not the developer's.
"""

import os
import pwd
import shutil
import stat
from contextlib import suppress
from pathlib import Path

from sandfleet.devstack.state import remove

USER = "user"
USER_ID = 1000
USER_HOME = Path("/home/user")
ETC = Path("/etc")
ROOT_HOME = Path("/root")
PROFILES = (".bash_login", ".bash_profile", ".bashrc", ".profile")
# With the number of levels in which a developer who is not root can add files.
OVERLAYS = {Path("/usr"): 4, Path("/var"): 3, Path("/opt"): 1, ROOT_HOME: 1}
MAX_TWINS = 2000


def overlays() -> list[Path]:
    present = (path for path in OVERLAYS if not path.is_symlink() and os.access(path, os.R_OK | os.X_OK))
    return [ETC, *present]


def build(base: Path) -> None:
    remove(base)
    base.mkdir()
    copy_public(ETC, below(base, ETC))
    _write_accounts(below(base, ETC))
    if (apt := base / "etc/apt/apt.conf.d").is_dir():
        (apt / "00sandbox").write_text('APT::Sandbox::User "root";\n')  # It cannot become `_apt`.
    _make_twins(base)
    if ROOT_HOME in overlays():
        _hide_profiles(below(base, ROOT_HOME))


def below(directory: Path, path: Path) -> Path:
    return directory / path.relative_to("/")


def copy_public(source: Path, target: Path) -> None:
    """What every user of the machine may read, less what `target` has already."""
    target.mkdir(exist_ok=True)
    for entry in source.iterdir():
        copy = target / entry.name
        with suppress(OSError):
            mode = entry.lstat().st_mode
            if stat.S_ISDIR(mode) and mode & stat.S_IROTH and not copy.is_symlink():
                copy_public(entry, copy)
            elif os.path.lexists(copy):
                continue
            elif stat.S_ISLNK(mode) or (stat.S_ISREG(mode) and mode & stat.S_IROTH):
                shutil.copy(entry, copy, follow_symlinks=False)


def replace_file(path: Path, text: str, mode: int = 0o644) -> None:
    """Never writes through a link."""
    path.unlink(missing_ok=True)
    path.write_text(text)
    path.chmod(mode)


def with_entries(database: str, entries: list[str]) -> str:
    """/etc/passwd or /etc/group, with these entries in place of any that have their name or number."""
    names = {entry.split(":")[0] for entry in entries}
    rows = (line.split(":") for line in database.splitlines())
    kept = [":".join(row) for row in rows if row[0] not in names and row[2:3] != [str(USER_ID)]]
    return "\n".join([*kept, *entries, ""])


def _write_accounts(etc: Path) -> None:
    names = [USER]
    with suppress(KeyError):  # A pool may name the developer as its agent's user.
        names += {pwd.getpwuid(os.geteuid()).pw_name} - {USER, "root"}
    users = [f"{name}:x:{USER_ID}:{USER_ID}::{USER_HOME}:/bin/bash" for name in names]
    for name, entries in (("passwd", users), ("group", [f"{USER}:x:{USER_ID}:"])):
        replace_file(etc / name, with_entries((ETC / name).read_text(), entries))


def _hide_profiles(home: Path) -> None:
    """Or root's commands, and so a template's steps, would depend on how the developer's shell is set up."""
    home.mkdir(parents=True, exist_ok=True)
    for name in PROFILES:
        if (ROOT_HOME / name).exists():
            replace_file(home / name, "")


def _make_twins(base: Path) -> None:
    """Level by level, so that the limit cuts off the deepest."""
    queue = [(path, OVERLAYS[path]) for path in overlays() if path != ETC]
    for directory, levels in queue:
        with suppress(OSError):
            if directory.stat().st_uid == os.geteuid():
                continue
            inner = [path for path in directory.iterdir() if not path.is_symlink() and path.is_dir()]
            below(base, directory).mkdir()
            if levels > 1:
                queue += [(path, levels - 1) for path in inner][: MAX_TWINS - len(queue)]
