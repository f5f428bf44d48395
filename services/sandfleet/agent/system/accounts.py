"""Adds accounts by writing the files in /etc, since an image may lack useradd."""

import grp
import itertools
import os
import pwd
import re
import shutil
from contextlib import suppress
from pathlib import Path

from sandfleet.agent.http.errors import invalid

FIRST_ID = 1000
MAX_ID = 65535  # A Pod's user namespace maps no more.
BASH = Path("/bin/bash")
SKELETON = Path("/etc/skel")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")


def find_account(user: str) -> pwd.struct_passwd | None:
    """By its name or its number."""
    with suppress(KeyError, ValueError, OverflowError):
        return pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    return None


def find_group(group: str) -> int | None:
    with suppress(KeyError, ValueError):
        return int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    return None


def add_account(user: str, group: str = "") -> None:
    """Each is a name or a number. An agent that is not root can only give its own account another name."""
    for each in filter(None, (user, group)):
        if not (int(each) <= MAX_ID if each.isdecimal() else _NAME.fullmatch(each)):
            raise invalid(f"{each!r} is neither the name of a user or group, nor a number up to {MAX_ID}")
    name, is_root = f"user{user}" if user.isdecimal() else user, os.geteuid() == 0
    uid = os.geteuid() if not is_root else int(user) if user.isdecimal() else _free_id()
    if (gid := find_group(group or name)) is None:
        gid = uid if is_root else os.getegid()
        _append("/etc/group", f"{group or name}:x:{gid}:")
    home = Path("/home", name) if is_root else Path.home()
    if not home.exists():
        _make_home(home, uid, gid)
    _append("/etc/passwd", f"{name}:x:{uid}:{gid}::{home}:{BASH if BASH.exists() else '/bin/sh'}")
    if is_root and Path("/etc/shadow").exists():  # sudo and su refuse an account that it lacks.
        _append("/etc/shadow", f"{name}:*:::::::")


def _free_id() -> int:
    taken = {each.pw_uid for each in pwd.getpwall()} | {each.gr_gid for each in grp.getgrall()}
    return next(number for number in itertools.count(FIRST_ID) if number not in taken)


def _make_home(home: Path, uid: int, gid: int) -> None:
    if SKELETON.is_dir():
        shutil.copytree(SKELETON, home, symlinks=True)
    home.mkdir(0o755, parents=True, exist_ok=True)
    for each in (home, *home.rglob("*")):
        os.chown(each, uid, gid, follow_symlinks=False)


def _append(file: str, line: str) -> None:
    path = Path(file)
    path.parent.mkdir(exist_ok=True)
    is_open_ended = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a") as opened:
        opened.write("\n" * is_open_ended + f"{line}\n")
