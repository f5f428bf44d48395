from pydantic import Field, SecretStr

from sandfleet.runtime.settings import Address, KubeSettings


class SearchSettings(KubeSettings):
    database_url: SecretStr
    """The inventory's database, which must be the same as cluster-synchro's --database-url."""
    listen: Address = "127.0.0.1:8443"
    """Where to serve HTTPS."""
    tls_cert_file: str
    """The serving certificate and its chain, in PEM. Read again when it changes."""
    tls_key_file: str
    """The certificate's private key, in PEM and not encrypted."""
    max_open: int = Field(default=64, ge=1)
    """How many queries may be in progress. Further ones get status 429."""
    max_watches: int = Field(default=512, ge=1)
    """How many watches may be open, and half as many for one user. Further ones get status 429."""
    watch_stall_seconds: float = Field(default=30, ge=0.1, le=600)
    """A watch is dropped if its caller takes longer than this to make room for the next events."""
    review_seconds: float = Field(default=10, ge=0.1, le=60)
    """How long the hub's yes to a caller is remembered. Open watches are checked twice in that time."""
