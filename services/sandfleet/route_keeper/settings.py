from pydantic import Field

from sandfleet.runtime.settings import ShardSettings


class RouteKeeperSettings(ShardSettings):
    repair_seconds: float = Field(default=60, ge=1)
    """How often the whole route stream is read and compared with the Sandboxes."""
