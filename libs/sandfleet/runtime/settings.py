"""Settings that services share. Each is a flag and a SANDFLEET_* variable; the flag wins."""

import ipaddress
import re
import secrets
import socket
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import SHARDING_NAME_PATTERN, SYSTEM_NAMESPACE

_NAMESPACE = r"\s*[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\s*"


def split_address(address: str) -> tuple[str, int]:
    """An empty host stands for every address, IPv4 and IPv6."""
    host, colon, port = address.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise ValueError(
            "must be host:port, such as 127.0.0.1:8080 or [::1]:8080, or :8080 for every address"
        )
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    """Only an address can be: a name may resolve to anything."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _address(address: str) -> str:
    split_address(address)
    return address


def _with_host(address: str) -> str:
    if not split_address(address)[0]:
        raise ValueError("must name a host")
    return address


def _signing_keys(keys: SecretStr) -> SecretStr:
    Keyring(keys.get_secret_value())
    return keys


Domain = Annotated[str, Field(pattern=r"^[A-Za-z0-9.-]+(:[0-9]+)?$")]
Address = Annotated[str, AfterValidator(_address)]
RemoteAddress = Annotated[str, AfterValidator(_with_host)]
SigningKeys = Annotated[
    SecretStr,
    AfterValidator(_signing_keys),
    Field(description="id:secret pairs, comma-separated, the same for every service. The first signs."),
]
ConnectorServer = Annotated[
    RemoteAddress | None,
    Field(description="The connector-server's --proxy-listen, as HOST:PORT, for members with a connector."),
]


class ProcessSettings(BaseSettings):
    """The flags of every long-running program, with or without NATS."""

    model_config = SettingsConfigDict(
        env_prefix="SANDFLEET_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
    )

    health_address: Address = "127.0.0.1:0"
    """Where to serve /healthz, /readyz and /metrics. Port 0 takes a free one, which the log names."""
    instance: str = f"{socket.gethostname()}-{secrets.token_hex(3)}"
    """This replica's unique name. If it is the same after a restart, leadership resumes at once."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level to log: debug, info, warning or error."""


class Settings(ProcessSettings):
    """The flags of every service."""

    nats_url: SecretStr | None = None
    """NATS servers, comma-separated, with any user and password. By default $NATS_URL, else this machine."""
    nats_ca_file: str | None = None
    """The authorities to trust for NATS, which must then speak TLS. By default $NATS_CA."""
    nats_cert_file: str | None = None
    """A client certificate for NATS. By default $NATS_CERT."""
    nats_key_file: str | None = None
    """The private key of the client certificate for NATS. By default $NATS_KEY."""
    nats_credentials_file: str | None = None
    """A file with which to log in to NATS: a .creds file or an NKey seed. By default $NATS_CREDS."""


class KubeSettings(Settings):
    """The flags of a service that talks to the hub."""

    kubeconfig: str | None = None
    """The hub's kubeconfig. By default $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    context: str | None = None
    """The kubeconfig's context. By default its current one."""
    system_namespace: str = SYSTEM_NAMESPACE
    """The hub's namespace for Sandfleet's own objects, such as its Leases and Secrets."""
    watched_namespaces: str = Field(default="", pattern=rf"^({_NAMESPACE}(,{_NAMESPACE})*)?$")
    """The hub's namespaces that are served, comma-separated, the same for all services. By default all."""
    lease_seconds: int = Field(default=10, ge=2, le=300)
    """How long after a leader falls silent a standby takes over."""
    stale_seconds: float = Field(default=15, ge=1, le=15)
    """A cache is stale after this long without a heartbeat from the watcher."""
    stream_replicas: int = Field(default=1, ge=1, le=5)
    """Copies of each stream that this service owns. More than 1 needs a NATS cluster."""

    @property
    def hub_namespaces(self) -> list[str]:
        """Empty for all."""
        return sorted(set(re.findall(r"[^\s,]+", self.watched_namespaces)))


class ShardSettings(KubeSettings):
    """For a service that can be split by namespace."""

    sharding_config: str | None = Field(default=None, pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")
    """The name of a ShardingConfig in the system namespace. Until it exists, there is one shard."""
    shard_ordinal: int | None = Field(default=None, ge=0, validate_default=True)
    """This replica's number, from 0, by which --sharding-config assigns it to a shard."""

    @field_validator("shard_ordinal")
    @classmethod
    def _goes_with_a_config(cls, ordinal: int | None, info: ValidationInfo) -> int | None:
        if "sharding_config" in info.data and (ordinal is None) != (info.data["sharding_config"] is None):
            raise ValueError("give both this and --sharding-config, or neither")
        return ordinal


class ClusterShardSettings(KubeSettings):
    """For a service that can be split by member cluster."""

    sharding_name: str = Field(default="", pattern=SHARDING_NAME_PATTERN)
    """Serve only the members with this spec.shardingName.
    A replica without a name serves the hub and the remaining members."""
