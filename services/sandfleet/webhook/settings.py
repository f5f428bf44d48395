from typing import Annotated

from pydantic import Field

from sandfleet.messages.requests import ObjectName
from sandfleet.runtime.settings import Address, KubeSettings

SecretKey = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{0,253}$")]


class WebhookSettings(KubeSettings):
    listen: Address = "127.0.0.1:10250"
    """Where to serve HTTPS to the hub's API server."""
    webhook_url: str = Field(
        default="", pattern=r"^(https://([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?)?$"
    )
    """The https://HOST:PORT at which the API server reaches this service, if it runs without the chart.
    The service then makes its own MutatingWebhookConfiguration."""
    certificate_seconds: float = Field(default=4 * 3600, ge=1, le=30 * 86400)
    """How long a replica uses a certificate before it makes the next."""
    virtual_storage_class: ObjectName = "liqo"
    """The same as the reflector's. A Pod with a volume of any other class is not sent to a member."""
    proxy_image: str = Field(default="", pattern=r"^[!-~]*$")
    """Sandfleet's image, for the shard-proxy. Without it, a Pod that asks for the proxy is refused."""
    proxy_nats_secret: ObjectName = "shard-proxy"
    """The Secret beside an operator's Pod whose key nats-url has the proxy's NATS URL."""
    proxy_nats_ca_key: SecretKey = ""
    """That Secret's key for the CA certificate of NATS."""
    proxy_nats_credentials_key: SecretKey = ""
    """That Secret's key for a .creds file."""
