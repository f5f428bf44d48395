from pydantic import Field

from sandfleet.runtime.settings import Address, Domain, KubeSettings


class E2bApiSettings(KubeSettings):
    listen: Address = "127.0.0.1:3000"
    """Where to serve the API."""
    domain: Domain = "localhost:8080"
    """The domain of previews. Each host <port>-<id>.<domain> must lead to the gateway."""
    gateway_url: str | None = Field(default=None, pattern=r"^https?://\S+$")
    """The gateway's URL, for reading sandboxes' metrics. By default the claimer's --gateway-url."""
    public_url: str | None = Field(default=None, pattern=r"^https?://[^\s?#]+$")
    """This API's URL, for uploads. By default from a request's Host and X-Forwarded-* headers."""
    image_metadata_key: str | None = None
    """A key of a create's metadata whose value is the image to run, if the owner may use that image."""
    create_seconds: float = Field(default=50, ge=1, le=55)
    """How long a create or a resume may wait. The SDKs give up after 60 s."""
    max_open: int = Field(default=2000, ge=2)
    """How many requests may be in progress. Further requests get 503. One owner may have half of them."""
