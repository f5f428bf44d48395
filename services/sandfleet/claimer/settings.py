import re

from pydantic import Field, field_validator

from sandfleet.messages.requests import MAX_LIFETIME_SECONDS
from sandfleet.resources.models import NAMESPACE_PATTERN
from sandfleet.runtime.settings import KubeSettings, SigningKeys


class ClaimerSettings(KubeSettings):
    signing_keys: SigningKeys
    gateway_url: str = Field(default="http://127.0.0.1:8080", pattern=r"^https?://\S+$")
    """The gateway as callers reach it. Each sandbox's url starts with this."""
    lock_concurrency: int = Field(default=16, ge=1, le=512)
    """Lock writes in flight at once, in each cluster."""
    creates_per_second: float = Field(default=50, ge=0.01, le=10_000)
    """Sandboxes that this claimer starts for createOnNoStock. A second's worth may go at once."""
    max_waiting: int = Field(default=10_000, ge=1)
    """Claims that may wait on this claimer, past which the answer is overloaded."""
    max_waiting_megabytes: int = Field(default=256, ge=1)
    """The same limit, for the size of their requests."""
    owner_share: float = Field(default=0.5, gt=0, le=1)
    """The part of those two limits that one owner may use."""
    redelivery_seconds: float = Field(default=10, ge=1)
    """How long after a claimer falls silent its claims go to another."""
    stream_megabytes: int = Field(default=256, ge=1)
    """The size of each of its streams. A full queue refuses claims; results and records drop their oldest."""
    default_namespaces: str = "*"
    """Where an owner without a SandboxOwner may claim, comma-separated. * is any text; a lone - is none."""
    default_max_sandboxes: int | None = Field(default=None, ge=0)
    """How many sandboxes such an owner may hold. No limit by default."""
    default_max_lifetime_seconds: int | None = Field(default=None, ge=1, le=MAX_LIFETIME_SECONDS)
    """How long after its claim such an owner's sandbox is deleted at the latest. No limit by default."""

    @field_validator("default_namespaces")
    @classmethod
    def _are_namespaces(cls, text: str) -> str:
        patterns = [pattern.strip() for pattern in text.split(",")]
        if not all(re.fullmatch(NAMESPACE_PATTERN, pattern) for pattern in patterns):
            raise ValueError("must be namespaces, comma-separated, such as default,team-*")
        return ",".join(patterns)
