"""The spec of a pod's copy, and the tolerations that its source needs. Pure."""

import copy
import re
from typing import Any

from sandfleet.kube import Json
from sandfleet.reflector.fields import annotations_of
from sandfleet.reflector.kinds.config_map import root_ca_copy
from sandfleet.reflector.kinds.pod import api_access
from sandfleet.reflector.policy import is_set
from sandfleet.resources.fleet.offloading import HUB_ONLY_FIELDS, TAINT

EVICT_ANNOTATION = "sandfleet.io/evict-on-outage"
PRESET_ANNOTATION = "liqo.io/anti-affinity-preset"
PRESET_LABELS_ANNOTATION = "liqo.io/anti-affinity-labels"
OUTAGE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_COPIED = (
    "containers",
    "initContainers",
    "volumes",
    "restartPolicy",
    "securityContext",
    "imagePullSecrets",
    "dnsPolicy",
    "dnsConfig",
    "hostname",
    "subdomain",
    "setHostnameAsFQDN",
    "hostAliases",
    "hostUsers",
    "runtimeClassName",
    "readinessGates",
    "enableServiceLinks",
    "shareProcessNamespace",
    "activeDeadlineSeconds",
    "terminationGracePeriodSeconds",
    "topologySpreadConstraints",
    "resources",
    "os",
)


def dropped_fields(pod: Json) -> list[str]:
    """Their loss narrows what the pod can reach, so it is announced."""
    return [f"spec.{field}" for field in HUB_ONLY_FIELDS if pod["spec"].get(field)]


def unsent_changes(pod: Json, present: Json) -> list[str]:
    """The edits that a running copy does not get."""
    unsent = ["its ephemeral containers"] if pod["spec"].get("ephemeralContainers") else []
    given = {each["name"]: each.get("resources", {}) for each in api_access.containers_of(present["spec"])}
    for container in api_access.containers_of(pod["spec"]):
        asked, has = container.get("resources", {}), given.get(container["name"], {})
        if any(asked.get(part, {}).items() - has.get(part, {}).items() for part in ("requests", "limits")):
            unsent.append(f"the resources that {container['name']} asks for")
    return unsent


def spec_for(pod: Json, placement: Json, hub_id: str, hub_address: tuple[str, int] | None) -> Json:
    """Without `hub_address` it gets no tokens of the hub."""
    source, name, support = pod["spec"], pod["metadata"]["name"], api_access.support_of(pod)
    spec = copy.deepcopy({field: source[field] for field in _COPIED if field in source})
    spec["automountServiceAccountToken"] = False
    spec["volumes"] = [_volume(name, volume) for volume in spec.get("volumes", ())]
    own = [each for each in source.get("tolerations", ()) if not _is_for_virtual_node(each)]
    spec["tolerations"] = own + placement.get("tolerations", [])
    spec["nodeSelector"] = placement.get("nodeSelector")
    spec["affinity"] = {"nodeAffinity": placement.get("nodeAffinity"), "podAntiAffinity": _anti_affinity(pod)}
    _drop_merged_keys([spec["affinity"], spec.get("topologySpreadConstraints")])
    for container in api_access.containers_of(spec):
        container.get("resources", {}).pop("claims", None)  # They name the pod's resourceClaims.
    if support == api_access.REMOTE:
        api_access.leave_to_member(spec)
        return spec | {"serviceAccountName": source.get("serviceAccountName")}
    api_access.rename_root_ca(spec, root_ca_copy(hub_id))
    if hub_address and not support:
        api_access.point_at_hub(spec, name, *hub_address)
    else:
        api_access.remove_tokens(spec)
    return spec


def changeable_fields(pod: Json, present: Json) -> Json:
    """Containers are matched by name, since the member's admission may have added some."""
    images = {container["name"]: container["image"] for container in api_access.containers_of(pod["spec"])}
    fields = {
        f"spec/{group}/{index}/image": images[container["name"]]
        for group in ("initContainers", "containers")
        for index, container in enumerate(present["spec"].get(group, ()))
        if container["name"] in images
    }
    # It can only be brought forward.
    deadline = pod["spec"].get("activeDeadlineSeconds")
    if deadline and deadline < present["spec"].get("activeDeadlineSeconds", deadline + 1):
        fields["spec/activeDeadlineSeconds"] = deadline
    return fields


def outlasting_tolerations(pod: Json) -> list[Json]:
    """The hub would otherwise evict it five minutes into an outage of the member, or of the reflector."""
    tolerations: list[Json] = pod["spec"].get("tolerations", [])
    if is_set(annotations_of(pod), EVICT_ANNOTATION):
        return tolerations

    def covers(toleration: Json, taint: str) -> bool:
        return toleration.get("key") in (taint, None) and toleration.get("effect") in ("NoExecute", None)

    unbounded = [
        {field: value for field, value in each.items() if field != "tolerationSeconds"}
        if any(covers(each, taint) for taint in OUTAGE_TAINTS)
        else each
        for each in tolerations
    ]
    missing = [taint for taint in OUTAGE_TAINTS if not any(covers(each, taint) for each in tolerations)]
    return unbounded + [{"key": taint, "operator": "Exists", "effect": "NoExecute"} for taint in missing]


def _is_for_virtual_node(toleration: Json) -> bool:
    """In the member, a pod on a lost node is evicted as usual."""
    is_outlasting = toleration.get("key") in OUTAGE_TAINTS and "tolerationSeconds" not in toleration
    return toleration.get("key") == TAINT["key"] or is_outlasting


def _drop_merged_keys(part: Any) -> None:
    """The hub has merged matchLabelKeys into the selector. The member would again, and refuse the double."""
    if isinstance(part, dict) and "matchLabelKeys" in part:
        merged = {each["key"] for each in part.get("labelSelector", {}).get("matchExpressions", ())}
        part["matchLabelKeys"] = [key for key in part["matchLabelKeys"] if key not in merged]
    elif isinstance(part, dict | list):
        for each in part.values() if isinstance(part, dict) else part:
            _drop_merged_keys(each)


def _volume(pod_name: str, volume: Json) -> Json:
    if "ephemeral" not in volume:
        return volume
    # The hub has made its claim, which is reflected like any other.
    return {"name": volume["name"], "persistentVolumeClaim": {"claimName": f"{pod_name}-{volume['name']}"}}


def _anti_affinity(pod: Json) -> Json | None:
    preset, labels = annotations_of(pod).get(PRESET_ANNOTATION), pod["metadata"].get("labels", {})
    if preset == "propagate":
        own: Json | None = pod["spec"].get("affinity", {}).get("podAntiAffinity")
        return copy.deepcopy(own)
    keys = re.findall(r"[^|,\s]+", annotations_of(pod).get(PRESET_LABELS_ANNOTATION, "")) or labels
    term = {
        "labelSelector": {"matchLabels": {key: labels[key] for key in keys if key in labels}},
        "topologyKey": "kubernetes.io/hostname",
    }
    if preset == "hard":
        return {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    if preset == "soft":
        return {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]}
    return None
