"""What the firewall keeps across a restart."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from sandfleet.egress.wire import Configuration
from sandfleet.firewall.addresses import number_of

RESOLV_CONF = Path("/etc/resolv.conf")


class Saved(TypedDict):
    configuration: Configuration
    stamp: dict[str, int]
    revision: int


class Resolvers(NamedTuple):
    addresses: tuple[str, ...]
    search_domains: tuple[str, ...]


class State:
    def __init__(self, directory: Path) -> None:
        self._configuration = directory / "configuration.json"
        self._resolv_conf = directory / "resolv.conf"

    def load(self) -> Saved | None:
        try:
            saved: Saved = json.loads(self._configuration.read_bytes())
        except FileNotFoundError:
            return None
        return saved

    @contextmanager
    def saving(self, saved: Saved) -> Iterator[None]:
        """A full volume is found out before the block, and a failed block leaves what was saved."""
        with _replacing(self._configuration, json.dumps(saved).encode()):
            yield

    def resolvers(self) -> Resolvers:
        """As at the Pod's start. Its containers share resolv.conf, so the sandbox's root can change that."""
        if not self._resolv_conf.exists():
            with _replacing(self._resolv_conf, RESOLV_CONF.read_bytes() if RESOLV_CONF.exists() else b""):
                pass
        return parse_resolv_conf(self._resolv_conf.read_text(errors="replace"))


def parse_resolv_conf(text: str) -> Resolvers:
    addresses: list[str] = []
    search_domains: list[str] = []
    for line in text.splitlines():
        match line.split():
            case ["nameserver", address, *_]:
                with suppress(ValueError):
                    number_of(address)
                    addresses.append(address)
            case ["search" | "domain", *domains]:
                search_domains = [name for domain in domains if (name := domain.lower().strip("."))]
    return Resolvers(tuple(addresses), tuple(search_domains))


@contextmanager
def _replacing(path: Path, content: bytes) -> Iterator[None]:
    staged = path.with_suffix(".new")
    try:
        with open(staged, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
        yield
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
