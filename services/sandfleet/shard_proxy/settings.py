from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from sandfleet.messages.requests import ObjectName
from sandfleet.runtime.settings import Address, Settings, is_loopback, split_address


def _on_loopback(address: str) -> str:
    host, port = split_address(address)
    if not is_loopback(host):
        raise ValueError("must be a loopback address, since any caller acts with the pod's credentials")
    if not port:
        raise ValueError("needs a fixed port, so that the operator finds the proxy again after a restart")
    return address


class ProxySettings(Settings):
    listen: Annotated[Address, AfterValidator(_on_loopback)] = "127.0.0.1:5443"
    """Where the operator finds its API server. Loopback only."""
    state_dir: Path
    """The folder for the proxy's spec and the operator's kubeconfig.
    It must last as long as the operator, across restarts of the proxy."""
    kubeconfig: str | None = None
    """The real API server. By default $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    context: str | None = None
    """The kubeconfig's context. By default its current one."""
    namespace: ObjectName
    """The namespace of the proxy's Pod, its ShardingConfig and the operator's lock."""
    pod_name: ObjectName | None = None
    """The name of the proxy's Pod."""
    pod_uid: str | None = None
    """The UID of the proxy's Pod."""
    sharding_config: ObjectName | None = None
    """The ShardingConfig that the proxy belongs to, if it runs outside a Pod."""
    shard_ordinal: int | None = Field(default=None, ge=0)
    """The proxy's number in place of a StatefulSet's ordinal, if it runs outside a Pod."""
    max_open: int = Field(default=1000, ge=1)
    """How many requests and watches may be in progress. Further requests get 429.
    Requests for the operator's lock may take 16 more."""
    idle_seconds: float = Field(default=3900, gt=0, allow_inf_nan=False)
    """How long an answer may stall before it is cut off. A quiet watch can last an hour."""

    @field_validator("pod_uid")
    @classmethod
    def _comes_with_the_name(cls, uid: str | None, info: ValidationInfo) -> str | None:
        if "pod_name" in info.data and bool(uid) != bool(info.data["pod_name"]):
            raise ValueError("give it and --pod-name together")
        return uid

    @field_validator("sharding_config")
    @classmethod
    def _stands_for_a_pod(cls, config: str | None, info: ValidationInfo) -> str | None:
        if "pod_name" in info.data and bool(config) == bool(info.data["pod_name"]):
            raise ValueError("give either it or --pod-name")
        return config

    @field_validator("shard_ordinal")
    @classmethod
    def _comes_with_the_config(cls, ordinal: int | None, info: ValidationInfo) -> int | None:
        if "sharding_config" in info.data and (ordinal is None) != (info.data["sharding_config"] is None):
            raise ValueError("give it and --sharding-config together")
        return ordinal

    @property
    def replica(self) -> str:
        return self.pod_name or f"{self.sharding_config}-{self.shard_ordinal}"

    @property
    def url(self) -> str:
        host, port = split_address(self.listen)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
