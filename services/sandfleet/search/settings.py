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
