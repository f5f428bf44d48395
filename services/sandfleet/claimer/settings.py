import re

from pydantic import Field, field_validator

from sandfleet.messages.requests import MAX_LIFETIME_SECONDS, MAX_REQUEST_BYTES
from sandfleet.resources.schemas.sandbox_models import NAMESPACE_PATTERN
from sandfleet.runtime.settings import KubeSettings, SigningKeys

MAX_QUEUED_BYTES = MAX_REQUEST_BYTES + 4096  # with its headers
STORED_OVERHEAD_BYTES = 256
WAYS_INTO_QUEUE = 3  # claims.submit, claims.release and api.claim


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
    """The part of those two limits, and of the records, results and events, that one owner may use."""
    max_queued: int = Field(default=2500, ge=1)
    """An owner's requests in the queue, for each way in. Each reserves 0.76 MiB in NATS."""
    redelivery_seconds: float = Field(default=10, ge=1)
    """How long after a claimer falls silent its claims go to another."""
    stream_megabytes: int = Field(default=256, ge=1)
    """The size of the results. Endings get twice this, records four times, and the queue this much extra."""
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

    @property
    def queue_bytes(self) -> int:
        """NATS limits an owner by count alone, so there must be room beyond the most that one can store."""
        one_owner = WAYS_INTO_QUEUE * self.max_queued * (MAX_QUEUED_BYTES + STORED_OVERHEAD_BYTES)
        return one_owner + self.stream_bytes

    @property
    def stream_bytes(self) -> int:
        return self.stream_megabytes << 20

    @property
    def records_bytes(self) -> int:
        return self.stream_megabytes << 22

    @property
    def endings_bytes(self) -> int:
        """An ending is smaller than its claim's record, so one owner's share of those cannot fill this."""
        return self.stream_megabytes << 21
