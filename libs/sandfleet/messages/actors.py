"""Who did something, and how a service shows that it asks for the holder of an API key."""

import hmac
from enum import StrEnum

from pydantic import ConfigDict

from sandfleet.messages.base import Model

VOUCHER_HEADER = "Sandfleet-Actor"
_KEY_ID_CHARS = 16


class ActorKind(StrEnum):
    OWNER = "owner"
    KEY = "key"
    ADMINISTRATOR = "administrator"
    KUBECTL = "kubectl"
    TIMER = "timer"
    TRAFFIC = "traffic"
    SANDFLEET = "sandfleet"
    UNKNOWN = "unknown"


class Actor(Model):
    """Who did something."""

    model_config = ConfigDict(frozen=True)

    kind: str
    """owner, key, administrator, kubectl, timer, traffic, sandfleet or unknown."""
    name: str | None = None
    """Which key, timer or SandboxClaim."""

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" if self.name else self.kind


OWNER = Actor(kind=ActorKind.OWNER)
ADMINISTRATOR = Actor(kind=ActorKind.ADMINISTRATOR)
KUBECTL = Actor(kind=ActorKind.KUBECTL)
TRAFFIC = Actor(kind=ActorKind.TRAFFIC)
SANDFLEET = Actor(kind=ActorKind.SANDFLEET)
UNKNOWN = Actor(kind=ActorKind.UNKNOWN)
LIFETIME_TIMER = Actor(kind=ActorKind.TIMER, name="lifetime")
PAUSE_TIMER = Actor(kind=ActorKind.TIMER, name="pause")
IDLE_TIMER = Actor(kind=ActorKind.TIMER, name="idle")


def key_id(key_hash: str) -> str:
    return key_hash[:_KEY_ID_CHARS]


def voucher_for(key_hash: str, owner: str) -> str:
    """The header's value, which only those can make who hold the key or may read its hash."""
    proof = hmac.digest(key_hash.encode(), f"actor\0{owner}".encode(), "sha256")[:20].hex()
    return f"{key_id(key_hash)}.{proof}"
