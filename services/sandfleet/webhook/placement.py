"""The toleration and the node affinity of a Pod in an offloaded namespace. Pure."""

from sandfleet.kube import Json
from sandfleet.resources.fleet.offloading import (
    NODE_PREFIX,
    NODE_TYPE,
    NODE_TYPE_LABEL,
    TAINT,
    Offloading,
    namespace_label,
)
from sandfleet.webhook.admission import Refusal

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TOLERATION = {"key": TAINT["key"], "operator": "Exists", "effect": TAINT["effect"]}
_IN_HUB = {"key": NODE_TYPE_LABEL, "operator": "NotIn", "values": [NODE_TYPE]}
_IN_A_MEMBER = {"key": NODE_TYPE_LABEL, "operator": "In", "values": [NODE_TYPE]}


def placement(spec: Json, offloading: Offloading | None, *, needs_hub: bool = False) -> Json:
    """The fields of a Pod's spec that must change. There are none for a spec that has had them."""
    if not offloading or offloading.deleting or not offloading.takes_pods:
        return {}
    # The reflector keeps that label on the Nodes, so a Pod that waits follows later changes of the members.
    takes_namespace = {"key": namespace_label(offloading.key.namespace), "operator": "Exists"}
    allowed: list[list[Json]] = [[_IN_A_MEMBER, takes_namespace]]
    if not offloading.is_remote_only:
        allowed.append([_IN_HUB])
    elif (node := spec.get("nodeName")) and not node.startswith(NODE_PREFIX):
        raise Refusal(f"its nodeName is in the hub, but the namespace's strategy is Remote: {node}")
    affinity = spec.get("affinity") or {}
    of_nodes = affinity.get("nodeAffinity") or {}
    own = (of_nodes.get(REQUIRED) or {}).get("nodeSelectorTerms")
    if own:
        terms = [narrowed for term in own for narrowed in _narrowed(term, allowed)]
    else:
        terms = [{"matchExpressions": each} for each in allowed]
    tolerations = spec.get("tolerations") or []
    fields = {"affinity": affinity | {"nodeAffinity": of_nodes | {REQUIRED: {"nodeSelectorTerms": terms}}}}
    if TOLERATION not in tolerations and (offloading.is_remote_only or not needs_hub):
        fields["tolerations"] = [*tolerations, TOLERATION]
    return {name: value for name, value in fields.items() if value != spec.get(name)}


def _narrowed(term: Json, allowed: list[list[Json]]) -> list[Json]:
    """Terms for the Nodes that match both this term and one of the alternatives."""
    own = term.get("matchExpressions") or []
    lacking = [[each for each in alternative if each not in own] for alternative in allowed]
    matches_nothing = not own and not term.get("matchFields")
    if matches_nothing or not all(lacking):
        return [term]
    return [term | {"matchExpressions": [*own, *more]} for more in lacking]
