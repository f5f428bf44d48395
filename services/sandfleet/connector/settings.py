from pathlib import Path

from pydantic import Field

from sandfleet.runtime.settings import ProcessSettings, RemoteAddress


class ConnectorSettings(ProcessSettings):
    hub: RemoteAddress
    """The host and port at which this member reaches the hub's connector-servers."""
    credentials_dir: Path
    """The folder with the connector's tls.crt and tls.key, and the hub's certificates in ca.crt.
    When they change, the connector replaces its links."""
    api_server: bool = False
    """Whether the hub may reach this member's API server through the connector."""
    api_relay_dir: Path | None = None
    """With this, the connector makes the hub's API calls under its own account. The folder has the tls.crt
    and tls.key that it shows to the hub's services, and the hash of their token in token.sha256."""
    hub_id: str | None = None
    """The UID of the hub's kube-system. The connector does not start in the cluster that has it."""
    kubeconfig: str | None = None
    """The member's kubeconfig. By default $KUBECONFIG, else the pod's account, else ~/.kube/config."""
    context: str | None = None
    """The kubeconfig's context. By default its current one."""
    links: int = Field(default=2, ge=1, le=8)
    """How many links to the hub the connector keeps."""
    drain_seconds: float = Field(default=3600, ge=0, le=86400)
    """How long after SIGTERM connections to sandboxes, and kubectl's sessions, may go on."""
    drain_delay_seconds: float = Field(default=5, ge=0, le=3600)
    """How long after SIGTERM the connector stays in any case, for the calls that are under way."""
