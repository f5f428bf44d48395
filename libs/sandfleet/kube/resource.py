"""Names for kinds of Kubernetes objects and for single objects."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

Json = dict[str, Any]

HUB = "hub"


class Key(NamedTuple):
    """One object of a known resource. The namespace is empty for a cluster-scoped one."""

    cluster: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return "/".join(part for part in self if part)

    @classmethod
    def of(cls, cluster: str, obj: Json) -> "Key":
        return cls(cluster, obj["metadata"].get("namespace", ""), obj["metadata"]["name"])


@dataclass(frozen=True, slots=True)
class Resource:
    """A collection in the Kubernetes API. The group is empty for the core group."""

    group: str
    version: str
    plural: str

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        collection = _collection_path(self.group, self.version, namespace, self.plural)
        return "/".join([collection, *(quote(part, safe="") for part in (name, subresource) if part)])


@lru_cache(maxsize=1024)
def _collection_path(group: str, version: str, namespace: str, plural: str) -> str:
    parts = ["apis", group, version] if group else ["api", version]
    if namespace:
        parts += ["namespaces", namespace]
    return "/" + "/".join(quote(part, safe="") for part in (*parts, plural) if part)


PODS = Resource("", "v1", "pods")
VOLUME_CLAIMS = Resource("", "v1", "persistentvolumeclaims")
VOLUMES = Resource("", "v1", "persistentvolumes")
STORAGE_CLASSES = Resource("storage.k8s.io", "v1", "storageclasses")
SERVICES = Resource("", "v1", "services")
SERVICE_CIDRS = Resource("networking.k8s.io", "v1", "servicecidrs")
ENDPOINT_SLICES = Resource("discovery.k8s.io", "v1", "endpointslices")
INGRESSES = Resource("networking.k8s.io", "v1", "ingresses")
NETWORK_POLICIES = Resource("networking.k8s.io", "v1", "networkpolicies")
DEPLOYMENTS = Resource("apps", "v1", "deployments")
SECRETS = Resource("", "v1", "secrets")
CONFIG_MAPS = Resource("", "v1", "configmaps")
SERVICE_ACCOUNTS = Resource("", "v1", "serviceaccounts")
NODES = Resource("", "v1", "nodes")
EVENTS = Resource("", "v1", "events")
NAMESPACES = Resource("", "v1", "namespaces")
LEASES = Resource("coordination.k8s.io", "v1", "leases")
CRDS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions")
TOKEN_REVIEWS = Resource("authentication.k8s.io", "v1", "tokenreviews")
ACCESS_REVIEWS = Resource("authorization.k8s.io", "v1", "subjectaccessreviews")
RULES_REVIEWS = Resource("authorization.k8s.io", "v1", "selfsubjectrulesreviews")
ROLES = Resource("rbac.authorization.k8s.io", "v1", "roles")
CLUSTER_ROLES = Resource("rbac.authorization.k8s.io", "v1", "clusterroles")
ADMISSION_POLICIES = Resource("admissionregistration.k8s.io", "v1", "validatingadmissionpolicies")
ADMISSION_POLICY_BINDINGS = Resource(ADMISSION_POLICIES.group, "v1", "validatingadmissionpolicybindings")
WEBHOOK_CONFIGURATIONS = Resource(ADMISSION_POLICIES.group, "v1", "mutatingwebhookconfigurations")
ROLE_BINDINGS = Resource("rbac.authorization.k8s.io", "v1", "rolebindings")

FINAL_PHASES = ("Succeeded", "Failed")
"""Of a Pod, and of a Sandbox."""
