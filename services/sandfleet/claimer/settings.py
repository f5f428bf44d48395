from pydantic import Field

from sandfleet.runtime.settings import KubeSettings, SigningKeys


class ClaimerSettings(KubeSettings):
    signing_keys: SigningKeys
    gateway_url: str = Field(default="http://127.0.0.1:8080", pattern=r"^https?://\S+$")
    """The gateway as callers reach it. Each sandbox's url starts with this."""
    lock_concurrency: int = Field(default=16, ge=1, le=512)
    """Lock writes in flight at once."""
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
