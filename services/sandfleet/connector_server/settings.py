from pydantic import Field

from sandfleet.resources.fleet.connector import LINK_PORT, PROXY_PORT
from sandfleet.runtime.settings import Address, KubeSettings, SigningKeys


class ServerSettings(KubeSettings):
    signing_keys: SigningKeys
    listen: Address = f"127.0.0.1:{LINK_PORT}"
    """Where to take the links of members' connectors."""
    proxy_listen: Address = f"127.0.0.1:{PROXY_PORT}"
    """Where to take the calls of the hub's services, and of the other replicas."""
    max_links_per_member: int = Field(default=16, ge=1, le=256)
    """How many links one member may have to this replica. Further ones are closed."""
    max_streams_per_member: int = Field(default=4000, ge=1)
    """How many connections into one member this replica carries. Further ones get 429."""
    drain_seconds: float = Field(default=3600, ge=0, le=86400)
    """How long after SIGTERM connections to sandboxes, and kubectl's sessions, may go on."""
    drain_delay_seconds: float = Field(default=5, ge=0, le=3600)
    """How long after SIGTERM the server still takes new calls, until its links have been replaced."""
