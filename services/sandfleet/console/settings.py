from pydantic import Field

from sandfleet.runtime.settings import Address, KubeSettings


class ConsoleSettings(KubeSettings):
    listen: Address = "127.0.0.1:3100"
    """Where to serve the console."""
    console_url: str | None = Field(default=None, pattern=r"^https?://[A-Za-z0-9.:\[\]-]+/?$")
    """The console's URL, if browsers reach it by a name other than localhost. Other names are refused."""
    gateway_url: str | None = Field(default=None, pattern=r"^https?://\S+$")
    """The gateway's URL, for terminals and files. By default the claimer's --gateway-url."""
    search_url: str | None = Field(default=None, pattern=r"^https://[^\s?#]+$")
    """The search service's URL. Without one, the console has no search."""
    search_cert_file: str | None = None
    """The search service's certificate, and the only one that is trusted. By default the system decides."""
    max_open: int = Field(default=2000, ge=2)
    """How many requests may be in progress. Further requests get 503. One owner may have half of them."""
