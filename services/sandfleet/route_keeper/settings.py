from pydantic import Field

from sandfleet.runtime.settings import ShardSettings


class RouteKeeperSettings(ShardSettings):
    repair_seconds: float = Field(default=60, ge=1)
    """How often the route stream is checked for others' changes, and if it has any, read and repaired."""
