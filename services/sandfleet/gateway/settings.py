from pydantic import Field

from sandfleet.runtime.settings import Address, ConnectorServer, Settings, SigningKeys


class GatewaySettings(Settings):
    signing_keys: SigningKeys
    connector_server: ConnectorServer = None
    listen: Address = "127.0.0.1:8080"
    """Where to take traffic for sandboxes."""
    max_open: int = Field(default=10_000, ge=1)
    """How many requests and WebSockets may be in progress. Further requests get 503."""
    max_open_per_sandbox: int = Field(default=1000, ge=1)
    """How many requests and WebSockets to one sandbox may be in progress. Further requests get 429.
    Requests without the sandbox's token are counted separately."""
    max_held: int = Field(default=2500, ge=1)
    """How many requests may wait for their sandboxes to be resumed. Further ones get 503."""
    wake_seconds: float = Field(default=80, gt=0, le=3600)
    """How long a request waits for its sandbox to be resumed, before it gets 504 with the cause.
    Sandfleet's client gives up after 90 s."""
    idle_seconds: float = Field(default=3600, gt=0)
    """How long a response may stall before it is cut off."""
    drain_seconds: float = Field(default=3600, ge=0, le=86400)
    """How long after SIGTERM open requests and WebSockets may go on. The gateway ends with the last."""
    drain_delay_seconds: float = Field(default=5, ge=0, le=3600)
    """How long after SIGTERM the gateway still takes new work, until load balancers see it as unready."""
