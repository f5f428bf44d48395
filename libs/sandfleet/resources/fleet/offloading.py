"""A NamespaceOffloading as the services see it, and the names that go with it. Those of Liqo stay."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from sandfleet.kube import Json
from sandfleet.resources import conditions
from sandfleet.resources.declared import Declared
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.names import SYSTEM_NAMESPACE

KIND = "NamespaceOffloading"
NAME = "offloading"
FINALIZER = "sandfleet.io/remote-namespaces"
NODE_PREFIX = "virtual-"
NODE_TYPE_LABEL = "liqo.io/type"
NODE_TYPE = "virtual-node"
CLUSTER_LABEL = "liqo.io/remote-cluster-id"
TAINT = {"key": "virtual-node.liqo.io/not-allowed", "value": "true", "effect": "NoExecute"}
# On a namespace, with the value true: the webhook places its Pods.
SCHEDULING_LABEL = "liqo.io/scheduling-enabled"
SCHEDULING_ENABLED = "SchedulingEnabled"
SCHEDULING_ADVICE = (
    "the webhook leaves the Pods of {0} alone. "
    f"To change that, run `kubectl label --overwrite namespace {{0}} {SCHEDULING_LABEL}=true`"
)
# A virtual Node has a label with this prefix for each namespace whose Pods it takes.
NAMESPACE_LABEL_PREFIX = "namespace.sandfleet.io/"
# The fields of a Pod's spec that its copy runs without.
HUB_ONLY_FIELDS = ("hostNetwork", "hostPID", "hostIPC", "resourceClaims")
ORIGIN_LABEL = "virtualkubelet.liqo.io/origin"
DESTINATION_LABEL = "virtualkubelet.liqo.io/destination"
ORIGINAL_NAME_ANNOTATION = "liqo.io/original-name"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
# On an offloading: the members in which to delete the mirror that was kept. It is used up.
DELETE_ANNOTATION = "sandfleet.io/delete-mirrors"
# On an offloading: the hub's NetworkPolicies that its pods may run without in members, or * for all.
IGNORE_POLICIES_ANNOTATION = "sandfleet.io/ignore-network-policies"
# The reason of a member's condition Ready, once the member is no longer wanted.
KEPT = "Kept"
SYSTEM_REFUSAL = "is a system namespace, whose Secrets would give a member power over the hub"
# Ends the message of a member that has the remote namespace's name for something else.
FOREIGN = "is not ours, and is left as it is"
MAX_LABEL_CHARS = 63


def digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def with_suffix(name: str, suffix: str, limit: int) -> str:
    """A name that has to be cut short gets a hash of the whole, so that two stay apart."""
    if len(name) + len(suffix) > limit:
        name = f"{name[: limit - len(suffix) - 9].rstrip('.-')}-{digest(name, 8)}"
    return name + suffix


def default_suffix(hub_id: str) -> str:
    return f"-hub-{digest(hub_id, 6)}"


@lru_cache(maxsize=16_384)
def source_by_name(namespace: str) -> str:
    """The hub's namespace that one of a default name mirrors. Any other name stands for itself."""
    return re.sub(r"(-hub-[0-9a-f]{6})+\Z", "", namespace)


def is_system_namespace(name: str, ours: str) -> bool:
    """The default name counts too, since another hub keeps its account there."""
    return name in (ours, SYSTEM_NAMESPACE, "openshift") or name.startswith(("kube-", "openshift-"))


def node_name(member: str) -> str:
    return NODE_PREFIX + member


def namespace_label(namespace: str) -> str:
    return NAMESPACE_LABEL_PREFIX + namespace


def node_labels(member: Member) -> dict[str, str]:
    defaults = {"kubernetes.io/os": "linux"}
    fixed = {
        NODE_TYPE_LABEL: NODE_TYPE,
        CLUSTER_LABEL: member.name,
        "kubernetes.io/role": "agent",
        "kubernetes.io/hostname": with_suffix(node_name(member.name), "", MAX_LABEL_CHARS),
        "node.kubernetes.io/exclude-from-external-load-balancers": "true",
    }
    return defaults | member.labels | fixed


def matches_node_selector(terms: list[Json], name: str, labels: Mapping[str, str]) -> bool:
    """As for a Pod's node affinity: any of the terms, with all its parts. An empty term matches nothing."""

    def matches(term: Json) -> bool:
        parts = [(each, labels) for each in term.get("matchExpressions") or ()]
        parts += [(each, {"metadata.name": name}) for each in term.get("matchFields") or ()]
        return bool(parts) and all(_meets(*part) for part in parts)

    return any(map(matches, terms))


def _meets(requirement: Json, labels: Mapping[str, str]) -> bool:
    value, values = labels.get(requirement["key"]), requirement.get("values") or []
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if requirement["operator"] == "Gt" else difference < 0


def _named_in(obj: Json, annotation: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^,\s]+", obj["metadata"].get("annotations", {}).get(annotation, "")))


@dataclass(slots=True)
class Offloading(Declared):
    """A NamespaceOffloading: the request to mirror one namespace of the hub in members."""

    is_refused: bool = False
    """It is in a system namespace."""
    mirrors_to_delete: frozenset[str] = frozenset()
    ignored_policies: frozenset[str] = frozenset()

    @classmethod
    def read(cls, cluster: str, obj: Json, system_namespace: str = SYSTEM_NAMESPACE) -> Self:
        found = super(Offloading, cls).read(cluster, obj)
        found.is_refused = is_system_namespace(found.key.namespace, system_namespace)
        found.mirrors_to_delete = _named_in(obj, DELETE_ANNOTATION)
        found.ignored_policies = _named_in(obj, IGNORE_POLICIES_ANNOTATION)
        return found

    @property
    def takes_pods(self) -> bool:
        return self.spec.get("podOffloadingStrategy") != "Local"

    @property
    def is_remote_only(self) -> bool:
        return self.spec.get("podOffloadingStrategy") == "Remote"

    def remote_namespace(self, hub_id: str) -> str:
        match self.spec.get("namespaceMappingStrategy"):
            case "EnforceSameName":
                return self.key.namespace
            case "SelectedName":
                return str(self.spec["remoteNamespaceName"])
        return with_suffix(self.key.namespace, default_suffix(hub_id), MAX_LABEL_CHARS)

    def selects(self, member: Member) -> bool:
        terms = self.spec.get("clusterSelector", {}).get("nodeSelectorTerms")
        return not terms or matches_node_selector(terms, node_name(member.name), node_labels(member))

    def wants(self, member: Member) -> bool:
        """A typing error in what a member is open to must not stop what runs there."""
        is_open = self.holds(member.name) if member.open_to_problem else member.is_open_to(self.key.namespace)
        return is_open and not self.deleting and not self.is_refused and self.selects(member)

    def asks_to_delete(self, member: str) -> bool:
        """Whether the mirror in that member is to be deleted once it is no longer wanted."""
        return self.deleting or member in self.mirrors_to_delete

    def condition(self, member: str, type_: str) -> Json:
        return conditions.find({"conditions": self.conditions_by_member.get(member)}, type_)

    @property
    def conditions_by_member(self) -> dict[str, list[Json]]:
        found: dict[str, list[Json]] = self.status.get("remoteNamespacesConditions", {})
        return found

    def holds(self, member: str) -> bool:
        """Whether it may have a namespace there. The status says so before one is made."""
        return bool(self.condition(member, "Ready"))
