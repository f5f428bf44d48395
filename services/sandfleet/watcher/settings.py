from pydantic import Field, field_validator

from sandfleet.kube import Resource
from sandfleet.runtime.settings import ClusterShardSettings


def parse_resources(text: str) -> list[Resource]:
    resources = []
    for entry in filter(None, map(str.strip, text.split(","))):
        parts = entry.split("/")
        if len(parts) not in (2, 3) or not all(parts):
            raise ValueError(f"{entry!r} must be like v1/configmaps or apps/v1/deployments")
        resources.append(Resource(*parts) if len(parts) == 3 else Resource("", *parts))
    return resources


class WatcherSettings(ClusterShardSettings):
    also_watch: str = ""
    """Resources of the hub to publish though no service asks, such as v1/configmaps,apps/v1/deployments."""
    tombstone_seconds: float = Field(default=600, ge=1)
    """How long the message that an object was deleted stays in the stream."""
    event_hours: int = Field(default=24, ge=1)
    """How long SANDFLEET_EVENTS keeps an event."""
    event_megabytes: int = Field(default=256, ge=1)
    """The size past which SANDFLEET_EVENTS drops its oldest events."""

    @field_validator("also_watch")
    @classmethod
    def _lists_resources(cls, text: str) -> str:
        parse_resources(text)
        return text
