from zoneinfo import ZoneInfo

from pydantic import Field, field_validator

from sandfleet.resources.sandboxes.autoscaling import DEFAULT_MAX_WARM_SANDBOXES
from sandfleet.runtime.settings import KubeSettings


class PoolAutoscalerSettings(KubeSettings):
    default_max_warm_sandboxes: int = Field(default=DEFAULT_MAX_WARM_SANDBOXES, ge=0)
    """How many warm sandboxes an owner's pools may have in all, unless its SandboxOwner says."""
    max_announced: int = Field(default=10_000, ge=0)
    """How many sandboxes one owner may have announced for the same time."""
    announcement_lead_seconds: float = Field(default=600, ge=0)
    """How long before an announcement is due its warming begins, at the least."""
    time_zone: str = "UTC"
    """The time zone of cron policies that name none."""

    @field_validator("time_zone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError("must be an IANA time zone, such as Europe/Berlin") from None
        return name
