import ipaddress
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from sandfleet.runtime.settings import Address, KubeSettings, split_address


class KubeletApiSettings(KubeSettings):
    listen: Address = "127.0.0.1:10250"
    """Where to serve HTTPS to the hub's API server."""
    advertise_ip: str = Field(default="", validate_default=True)
    """The IP address at which the hub's API server reaches this replica. By default that of --listen."""
    address_type: Literal["Hostname", "InternalDNS", "InternalIP", "ExternalIP"] = "Hostname"
    """The type under which virtual Nodes list that address.
    It must be among the API server's --kubelet-preferred-address-types."""
    client_ca_file: str | None = None
    """The authorities that may sign the API server's --kubelet-client-certificate, in PEM.
    By default the hub's own client authority."""
    caller_names: str = ""
    """If given, a client certificate must also have one of these common names, comma-separated."""
    serving_certificate: Literal["self-signed", "csr"] = "self-signed"
    """With csr, the hub signs it. An API server that has --kubelet-certificate-authority needs that."""
    max_open: int = Field(default=512, ge=1)
    """How many streams may be open. Further ones get status 429."""
    max_open_per_namespace: int = Field(default=256, ge=1)
    """How many of those may lead to the Pods of one namespace."""
    idle_seconds: float = Field(default=14_400, ge=1)
    """A stream that carries nothing for this long is closed."""

    @field_validator("listen")
    @classmethod
    def _has_a_port(cls, listen: str) -> str:
        if not split_address(listen)[1]:
            raise ValueError("needs a port other than 0, since virtual Nodes name it")
        return listen

    @field_validator("advertise_ip")
    @classmethod
    def _is_one_address(cls, given: str, info: ValidationInfo) -> str:
        if "listen" not in info.data:
            return given
        try:
            address = ipaddress.ip_address(given or split_address(info.data["listen"])[0])
        except ValueError:
            address = None
        if not address or address.is_unspecified:
            raise ValueError("must be one IP address, unless --listen names one")
        return str(address)

    @property
    def allowed_names(self) -> frozenset[str]:
        return frozenset(filter(None, map(str.strip, self.caller_names.split(","))))
