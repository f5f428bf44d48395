"""What a stack keeps in its directory, so that any later process can stop and start its parts."""

import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from sandfleet.bounded.trees import remove_tree
from sandfleet.devstack.addresses import LOOPBACK, slot_ports
from sandfleet.devstack.errors import StackError

DEFAULT_DIRECTORY = Path(".sandfleet")
STATE_FILE = "sandfleet-stack.json"
# All that a stack puts beside its state file, and so all that it ever removes.
SUBDIRECTORIES = ("bin", "clusters", "config", "inventory", "logs", "nats", "pids", "snapshots")
OWN_ENTRIES = (*SUBDIRECTORIES, "env", "kubeconfig", "postgres", "postgres.stopped", "postgres.partial")
LOCK_POLL_SECONDS = 0.05
HUB = "hub"
POOLS = ("base", "code-interpreter-v1")


@dataclass(frozen=True, kw_only=True)
class StackOptions:
    fresh: bool = False
    """Delete what an earlier stack left in the directory, instead of carrying on with it."""
    node: Literal["process", "simulated"] | None = None
    """None for the earlier stack's, or else the process node."""
    members: int | None = None
    """None for as many as the earlier stack had."""
    connectors: Sequence[str] = ()
    """The members that the hub reaches through a connector."""
    postgres: bool = False
    """Keep the inventory in a PostgreSQL server of the stack's own, instead of an SQLite file."""
    pools: Sequence[str] = ()
    """Of `POOLS`, those to apply if they are absent."""
    services: Sequence[str] | None = None
    """Those to start; None for all. The others can be started later."""
    console: bool = False
    """Whether all services include the console."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Further environment variables for every service."""
    host_ports: Sequence[int] = ()
    """The TCP ports of this machine's loopback that sandboxes may reach."""
    nats_url: str | None = None
    """A NATS server to use instead of starting one. Every service then connects with this URL."""
    owner_pid: int | None = None
    """The stack stops by itself when this process ends."""


@dataclass(kw_only=True)
class State:
    """The content of a stack's state file."""

    slot: int
    node: str
    clusters: list[str]
    settings: dict[str, str]
    external_nats_url: str | None
    owner: str | None
    is_up: bool = False
    programs: dict[str, str] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)
    """The Python module of each service that can be started."""
    nats_passwords: dict[str, str] = field(default_factory=dict)
    admin_tokens: dict[str, str] = field(default_factory=dict)
    signing_keys: str = ""
    postgres_password: str | None = None
    """None if the stack has no PostgreSQL."""
    hub_resources: str = ""
    """What cluster-synchro indexes in the hub."""
    connectors: list[str] = field(default_factory=list)
    """The members that are behind one."""
    has_console: bool = False
    ports: dict[str, int] = field(default_factory=dict)

    @property
    def has_run(self) -> bool:
        """Of a saved state: whether the stack was ever ready, which is when its secrets are first saved."""
        return bool(self.admin_tokens)

    def port(self, purpose: str) -> int:
        """The same port every time. The first call for a purpose assigns it, so save the state after."""
        if purpose not in self.ports:
            # No other stack's gateway has had the last, so no sandbox's page has had the console's origin.
            *others, last = slot_ports(self.slot)
            unassigned = [last] if purpose == "console/traffic" else others[1 + len(self.ports) :]
            if not unassigned:
                raise StackError(f"no port is left for {purpose}: the stack has used all {len(self.ports)}")
            self.ports[purpose] = unassigned[0]
        return self.ports[purpose]

    def address(self, purpose: str) -> str:
        return f"{LOOPBACK}:{self.port(purpose)}"

    def save(self, directory: Path) -> None:
        write_private(directory / STATE_FILE, json.dumps(asdict(self), indent=2))

    @classmethod
    def load(cls, directory: Path) -> "State | None":
        try:
            return cls(**json.loads((directory / STATE_FILE).read_text()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None


def write_private(path: Path, text: str) -> None:
    """Replace a file in one step, readable by its owner alone."""
    draft = path.with_name(f".{path.name}.new")
    with open(draft, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
    draft.replace(path)


def refuse_foreign_files(directory: Path) -> None:
    if (directory / STATE_FILE).exists():
        return
    if taken := [name for name in OWN_ENTRIES if os.path.lexists(directory / name)]:
        raise StackError(
            f"{directory} is not a stack's directory, and a stack would overwrite its {', '.join(taken)}. "
            "Choose another directory."
        )


def reset_directory(directory: Path) -> None:
    for name in OWN_ENTRIES:
        remove(directory / name)
    make_subdirectories(directory)


def make_subdirectories(directory: Path) -> None:
    for name in SUBDIRECTORIES:
        (directory / name).mkdir(mode=0o700, exist_ok=True)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        remove_tree(path, force=True)
    else:
        path.unlink(missing_ok=True)


def link_program(directory: Path, state: State, name: str) -> None:
    """Puts it on the stack's PATH."""
    (link := directory / "bin" / name).unlink(missing_ok=True)
    link.symlink_to(state.programs[name])


def read_env(directory: Path) -> dict[str, str]:
    words = shlex.split((directory / "env").read_text())
    return dict(word.split("=", 1) for word in words if word != "export")


@contextmanager
def locked(directory: Path, *, seconds: float, busy: str) -> Iterator[None]:
    """Exclude other processes and threads that lock this directory, or fail with the message `busy`."""
    import fcntl  # Late, so that a system without it gets as far as being told that it needs Linux.

    deadline = time.monotonic() + seconds
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise StackError(busy) from None
                time.sleep(LOCK_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)
