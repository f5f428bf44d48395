"""The accounts that calls act as, and their home directories."""

import base64
import os
import pwd
import shlex
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from aiohttp import web

from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.settings import VARIABLE_PREFIX
from sandfleet.agent.system.trust import TRUST
from sandfleet.envd.pod import AS_ROOT_VARIABLE, HOME_VARIABLE

SDK_USER = "user"
SDK_HOME = "/home/user"
MAX_PATH_BYTES = 4095
FALLBACK_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SEARCH_PATHS = ("PATH", "NODE_PATH")


@dataclass(frozen=True)
class User:
    name: str
    uid: int
    gid: int
    home: Path
    launcher: tuple[str, ...] = ()
    """A command that runs another as this user, where the agent cannot change its id."""
    search_paths: tuple[tuple[str, str], ...] = ()
    """Variables that it gets in place of the container's."""
    workdir: Path | None = None
    """What an empty path stands for. As in E2B, a relative one still starts at the home."""
    variables: tuple[tuple[str, str], ...] = ()
    """Those of the pool's preparation."""

    @property
    def is_agent(self) -> bool:
        return self.uid == os.geteuid()

    def resolve(self, path: str) -> Path:
        if "\0" in path:
            raise invalid("a path must hold no NUL character")
        if len(os.fsencode(path)) > MAX_PATH_BYTES:
            raise invalid(f"a path may have at most {MAX_PATH_BYTES} bytes")
        if not path and self.workdir:
            return self.workdir
        relative = "." + path[1:] if path == "~" or path.startswith("~/") else path
        return Path("/" + os.path.normpath(self.home / relative).lstrip("/"))

    def start_directory(self, path: str) -> Path:
        """For a command or a context. System accounts have homes that do not exist."""
        if not path:
            return next((each for each in (self.workdir, self.home) if each and each.is_dir()), Path("/"))
        if not (directory := self.resolve(path)).is_dir():
            # Pydantic AI's harness looks for these words.
            problem = "is not a directory" if directory.exists() else "does not exist"
            raise invalid(f"cwd {directory} {problem}")
        return directory

    def environment(self) -> dict[str, str]:
        own = {"HOME": str(self.home), "USER": self.name, "LOGNAME": self.name}
        chosen = dict((*self.variables, *self.search_paths))
        environment = {"PATH": FALLBACK_PATH, **container_environment(), **own, **chosen}
        return environment | TRUST.variables(environment) if TRUST else environment

    def take_ownership(self, created: Path | int) -> None:
        if not self.is_agent:
            os.chown(created, self.uid, self.gid, follow_symlinks=isinstance(created, int))


def container_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(VARIABLE_PREFIX)}


class Users:
    """Looks up the account that a request names, or else the default one."""

    def __init__(self, default_name: str | None, *, withholds_sudo: bool = False) -> None:
        self._withholds_sudo = withholds_sudo
        self._agent = _agent_account()
        self.set_defaults(default_name, "", {})

    def set_defaults(self, name: str | None, workdir: str, variables: Mapping[str, str]) -> None:
        """The folder and the variables hold for every user. A relative folder is in the default's home."""
        self._agent = replace(self._agent, workdir=None, search_paths=())
        try:
            default = self._account(name or SDK_USER)
        except Failure:
            if name:
                raise
            default = self._agent
        folder = default.resolve(workdir) if workdir else None
        self.default = replace(default, workdir=folder, variables=tuple(variables.items()))
        if self._withholds_sudo and not default.is_agent:
            # Or the default user could install an `ls`, and wait for root to run it.
            closed = _search_paths_closed_to(default, {**os.environ, **variables})
            self._agent = replace(self._agent, search_paths=closed)

    def named(self, name: str) -> User:
        """Older SDKs say `user` when they mean the default, so that name works in every image."""
        try:
            account = self._account(name) if name else self.default
        except Failure:
            if name == SDK_USER:
                return self.default
            raise
        return replace(account, workdir=self.default.workdir, variables=self.default.variables)

    def of_call(self, request: web.Request) -> User:
        scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "basic":
            return self.default
        try:
            name = base64.b64decode(encoded, validate=True).decode().partition(":")[0]
        except ValueError:
            raise invalid("Authorization must be Basic, with a user's name in base64") from None
        return self.named(name)

    def _account(self, name: str) -> User:
        if name == self._agent.name:
            return self._agent
        try:
            account = pwd.getpwnam(name)
        except (KeyError, ValueError):
            raise Failure("unauthenticated", f"the sandbox has no user {name!r}") from None
        if account.pw_uid == 0 and (launcher := os.environ.get(AS_ROOT_VARIABLE)):
            return User(
                name, self._agent.uid, self._agent.gid, Path(account.pw_dir), (*shlex.split(launcher),)
            )
        if account.pw_uid == self._agent.uid != 0:  # Another name for the same account.
            return self._agent
        if self._agent.uid != 0:
            raise Failure("permission_denied", f"the agent is not root, so it cannot act as {name!r}")
        return User(name, account.pw_uid, account.pw_gid, Path(account.pw_dir))


def _search_paths_closed_to(user: User, variables: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    closed = {
        name: ":".join(each for each in variables[name].split(":") if not _can_fill(user, Path(each)))
        for name in SEARCH_PATHS
        if name in variables
    }
    # An empty PATH would stand for the working folder.
    return tuple((closed | {"PATH": closed.get("PATH") or FALLBACK_PATH}).items())


def _can_fill(user: User, folder: Path) -> bool:
    """Whether the user could put a file there, if need be by replacing a folder above it."""
    real = Path(os.path.realpath(folder))
    for each in {folder, *folder.parents, real, *real.parents}:
        with suppress(OSError):
            found = each.stat()
            by_others = stat.S_IWOTH | (stat.S_IWGRP if found.st_gid == user.gid else 0)
            if found.st_uid == user.uid or found.st_mode & by_others:
                return True
    return not folder.is_absolute()


def _agent_account() -> User:
    uid = os.geteuid()
    try:
        account = pwd.getpwuid(uid)
        name, home = account.pw_name, account.pw_dir
    except KeyError:  # A Pod may run as any number.
        name, home = SDK_USER if uid else "root", "/"
    home = os.environ.get(HOME_VARIABLE) or os.environ.get("HOME") or home
    # A container runtime gives such a number / for its home, where it cannot write.
    if home == "/" and uid != 0 and os.access(SDK_HOME, os.W_OK):
        home = SDK_HOME
    return User(name, uid, os.getegid(), Path(home).absolute())
