from functools import cached_property

from pydantic import Field

from sandfleet.reflector.policy import Policy
from sandfleet.runtime.settings import RemoteAddress, ShardSettings

# Cloud controllers keep their state in these, which means nothing in another cluster.
CLUSTER_SPECIFIC_ANNOTATIONS = (
    "cloud.google.com/neg",
    "cloud.google.com/neg-status",
    "kubernetes.digitalocean.com/load-balancer-id",
    *(f"ingress.kubernetes.io/{key}" for key in ("backends", "forwarding-rule", "target-proxy", "url-map")),
    *(f"metallb.universe.tf/{key}" for key in ("address-pool", "ip-allocated-from-pool", "loadBalancerIPs")),
    "loadbalancer.openstack.org/load-balancer-id",
)


class CommonSettings(ShardSettings):
    hub_id: str = Field(default="", pattern=r"^([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?$")
    """The id that marks copies as this hub's. By default the UID of the hub's namespace kube-system."""
    hub_address: RemoteAddress | None = None
    """The host:port at which Pods in members reach the hub's API server.
    By default the address that the reflector uses."""
    labels_not_reflected: str = ""
    """The keys of labels that are not copied, comma-separated."""
    annotations_not_reflected: str = ",".join(CLUSTER_SPECIFIC_ANNOTATIONS)
    """The keys of annotations that are not copied, comma-separated."""
    virtual_storage_class: str = Field(default="liqo", pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")
    """The hub's StorageClass for volumes that live in a member."""
    has_kubelet_api: bool = True
    """Whether kubelet-api is deployed. If not, an address that it has left in a virtual Node is removed."""
    token_renewal_share: float = Field(default=0.8, gt=0, le=0.9)
    """The fraction of its life after which an offloaded Pod's token is renewed."""
    probe_seconds: float = Field(default=5, ge=0.1, le=30)
    """How often each member's health and capacity are looked at."""
    resync_seconds: float = Field(default=36_000, ge=1)
    """How often every object is compared with its copy though nothing has changed."""

    @cached_property
    def dropped_labels(self) -> frozenset[str]:
        return frozenset(map(str.strip, self.labels_not_reflected.split(",")))

    @cached_property
    def dropped_annotations(self) -> frozenset[str]:
        return frozenset(map(str.strip, self.annotations_not_reflected.split(",")))

    def workers_of(self, kind: str) -> int:
        return int(getattr(self, f"{kind}_reflection_workers"))

    def policy_of(self, kind: str) -> Policy | None:
        return getattr(self, f"{kind}_reflection_type", None)
