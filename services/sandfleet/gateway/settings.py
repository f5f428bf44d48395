from pydantic import Field

from sandfleet.runtime.settings import Address, Settings, SigningKeys


class GatewaySettings(Settings):
    signing_keys: SigningKeys
    listen: Address = "127.0.0.1:8080"
    """Where to take traffic for sandboxes."""
    max_open: int = Field(default=10_000, ge=1)
    """How many requests and WebSockets may be in progress. Further requests get 503."""
    max_open_per_sandbox: int = Field(default=1000, ge=1)
    """How many requests and WebSockets to one sandbox may be in progress. Further requests get 429.
    Requests without the sandbox's token are counted separately."""
    idle_seconds: float = Field(default=3600, gt=0)
    """How long a response may stall before it is cut off."""
