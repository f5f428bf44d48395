"""The fields that confine a pod, and that a member drops in silence if a feature gate is off. Pure."""

from sandfleet.kube import Json
from sandfleet.reflector.kinds.api_access import containers_of


def confining_fields(spec: Json) -> dict[str, object]:
    fields: dict[str, object] = {}
    if runtime_class := spec.get("runtimeClassName"):
        fields["spec.runtimeClassName"] = runtime_class
    if spec.get("hostUsers") is False:
        fields["spec.hostUsers"] = False
    if spec.get("securityContext", {}).get("supplementalGroupsPolicy") == "Strict":
        fields["spec.securityContext.supplementalGroupsPolicy"] = "Strict"
    for name, limit in spec.get("resources", {}).get("limits", {}).items():
        fields[f"spec.resources.limits.{name}"] = limit
    for container in containers_of(spec):
        for mount in container.get("volumeMounts", ()):
            if mount.get("recursiveReadOnly") == "Enabled":
                fields[f"recursiveReadOnly of {mount['mountPath']} in {container['name']}"] = "Enabled"
    return fields


def lost_fields(asked: Json, stored: Json) -> list[str]:
    kept = confining_fields(stored)
    return [name for name, value in confining_fields(asked).items() if kept.get(name) != value]
