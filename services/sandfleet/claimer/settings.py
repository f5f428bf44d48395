import re

from pydantic import Field, field_validator

from sandfleet.messages.requests import MAX_LIFETIME_SECONDS, MAX_REQUEST_BYTES
from sandfleet.resources.names import NAMESPACE_PATTERN
from sandfleet.runtime.settings import ConnectorServer, Domain, ShardSettings, SigningKeys

MAX_QUEUED_BYTES = MAX_REQUEST_BYTES + 4096  # with its headers
STORED_OVERHEAD_BYTES = 256
WAYS_INTO_QUEUE = 3  # claims.submit, claims.release and api.claim


class ClaimerSettings(ShardSettings):
    signing_keys: SigningKeys
    connector_server: ConnectorServer = None
    gateway_url: str = Field(default="http://127.0.0.1:8080", pattern=r"^https?://\S+$")
    """The gateway as callers reach it. Each sandbox's url starts with this."""
    domain: Domain | None = None
    """The domain of previews, as for e2b-api. Without one, a sandbox has no previewDomain."""
    lock_concurrency: int = Field(default=16, ge=1, le=512)
    """How many sandboxes this claimer may be locking at once, in each cluster."""
    creates_per_second: float = Field(default=50, ge=0.01, le=10_000)
    """How many sandboxes this claimer may create each second for createOnNoStock.
    A whole second's allowance may be used at once."""
    max_waiting: int = Field(default=10_000, ge=1)
    """How many claims may wait on this claimer. Further claims fail with overloaded."""
    max_waiting_megabytes: int = Field(default=256, ge=1)
    """The most that the waiting claims' requests may take in all. Further claims fail with overloaded."""
    owner_share: float = Field(default=0.5, gt=0, le=1)
    """The fraction that one owner may use of --max-waiting, --max-waiting-megabytes,
    and the streams of records, results, reports, events and audit events."""
    max_queued: int = Field(default=2500, ge=1)
    """How many requests one owner may queue on each of api.claim, claims.submit and claims.release.
    NATS reserves 0.76 MiB for each unit of this limit."""
    redelivery_seconds: float = Field(default=10, ge=1)
    """How long after a claimer falls silent its claims go to another."""
    stream_megabytes: int = Field(default=256, ge=1)
    """The size of the stream of results. The stream of ended sandboxes gets twice this size, and that of
    records four times. The queue gets this much on top of what --max-queued reserves."""
    audit_hours: int = Field(default=720, ge=1, le=100 * 365 * 24)
    """How long SANDFLEET_AUDIT keeps an audit event. A lower value deletes the older events at once."""
    audit_megabytes: int = Field(default=512, ge=1)
    """The size of SANDFLEET_AUDIT. An owner that has used its share of it loses its own oldest events."""
    report_hours: int = Field(default=168, ge=1, le=100 * 365 * 24)
    """How long a batch's report keeps each claim. A lower value deletes the older claims at once."""
    report_megabytes: int = Field(default=256, ge=1)
    """The size of the stream of reports. A claim in a batch takes about 1 KiB there."""
    default_namespaces: str = "*"
    """The namespaces in which an owner may claim, unless its SandboxOwner says. They are comma-separated.
    * stands for any text, and a lone - for no namespace."""
    default_max_sandboxes: int | None = Field(default=None, ge=0)
    """How many sandboxes an owner may hold, unless its SandboxOwner says. By default no limit."""
    default_max_lifetime_seconds: int | None = Field(default=None, ge=1, le=MAX_LIFETIME_SECONDS)
    """How long after its claim a sandbox may exist, unless its owner's SandboxOwner says.
    By default no limit."""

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
