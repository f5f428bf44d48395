"""What an agent that is root sets up: the account `user`, a home that is the default user's own, and sudo."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.logs import log_event
from sandfleet.agent.system.accounts import add_account, find_account
from sandfleet.agent.system.trust import TRUST
from sandfleet.agent.system.users import SDK_USER, User
from sandfleet.envd.user_namespace import BY_USER_NAMESPACE, NODE_ADVICE, UNAVAILABLE

UID_MAP = Path("/proc/self/uid_map")
# The first id inside, the first id outside, and their count, where there is no user namespace.
HOST_IDS = ["0", "0", "4294967295"]


def provide_sdk_user() -> None:
    if os.geteuid() == 0 and not find_account(SDK_USER):
        add_account(SDK_USER)


def set_up_user(user: User, sudoers_file: str | None, confined_by: str | None, *other_sudoers: User) -> None:
    """A map of ids alone earns no sudo: it may be that of a node which is itself a container."""
    if sudoers_file and confined_by == BY_USER_NAMESPACE:
        require_user_namespace()
    if not user.is_agent:
        _hand_over_new_home(user)
    uids = {each.uid for each in (user, *other_sudoers) if not each.is_agent}
    if sudoers_file and uids:
        try:
            _set_sudo(Path(sudoers_file), uids, allowed=bool(confined_by))
        except OSError as error:  # The root file system may be read-only.
            log_event("Cannot set sudo up", logging.WARNING, error=str(error))


def require_user_namespace() -> None:
    # A kernel that is built without user namespaces has no such file.
    if not UID_MAP.exists() or UID_MAP.read_text().split() == HOST_IDS:
        raise Failure("internal", f"{UNAVAILABLE}: the node ignored hostUsers: false. {NODE_ADVICE}")


def _hand_over_new_home(user: User) -> None:
    """A new volume is root's. One that holds files may be shared, and keeps its owner."""
    with suppress(OSError):  # It may be missing or read-only, or on a server that does not trust root.
        is_new = user.home.is_mount() and all(entry.name == "lost+found" for entry in user.home.iterdir())
        if is_new and user.home.stat().st_uid == 0:
            os.chown(user.home, user.uid, -1)


def _set_sudo(file: Path, uids: set[int], *, allowed: bool) -> None:
    file.unlink(missing_ok=True)
    if allowed:
        file.parent.mkdir(0o755, exist_ok=True)
        kept = f'Defaults env_keep += "{" ".join(TRUST.defaults)}"\n' if TRUST else ""
        file.write_text(kept + "".join(f"#{uid} ALL=(ALL:ALL) NOPASSWD: ALL\n" for uid in sorted(uids)))
        file.chmod(0o440)
