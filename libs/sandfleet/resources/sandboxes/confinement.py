"""The fields that confine a Pod. Pure."""

from collections.abc import Iterator

from sandfleet.kube import Json

# Those of a Pod's spec that confine it or keep it on certain nodes, with their types.
POD_FIELDS = {
    **dict.fromkeys(("runtimeClassName", "serviceAccountName", "nodeName", "dnsPolicy"), "string"),
    **dict.fromkeys(("securityContext", "resources", "nodeSelector", "affinity"), "object"),
    **dict.fromkeys(("hostUsers", "automountServiceAccountToken", "enableServiceLinks"), "boolean"),
    "activeDeadlineSeconds": "integer",
}
# A Pod is confined without these, so one that is misplaced does no harm, but taking one out confines it.
_OPENINGS = ("hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace", "serviceAccount")


def changes_confinement(new: object, old: object) -> bool:
    """Whether two pod templates, valid or not, confine a Pod differently, in either direction."""
    specs = [_field(pod, "spec") for pod in (new, old)]
    if _settings(specs[0]) != _settings(specs[1]):
        return True
    now, before = (dict(_mount_modes(spec)) for spec in specs)
    return any(now[mount] != before[mount] for mount in now.keys() & before.keys())


def gated_fields(spec: Json) -> dict[str, object]:
    """Returns the confining fields of a Pod's spec that a cluster drops if a feature gate is off."""
    fields: dict[str, object] = {}
    if runtime_class := spec.get("runtimeClassName"):
        fields["spec.runtimeClassName"] = runtime_class
    if spec.get("hostUsers") is False:
        fields["spec.hostUsers"] = False
    if _field(spec.get("securityContext"), "supplementalGroupsPolicy") == "Strict":
        fields["spec.securityContext.supplementalGroupsPolicy"] = "Strict"
    if isinstance(limits := _field(spec.get("resources"), "limits"), dict):
        fields |= {f"spec.resources.limits.{name}": limit for name, limit in limits.items()}
    for mount, (_, recursive) in _mount_modes(spec):
        if recursive == "Enabled":
            fields[f"recursiveReadOnly of {mount}"] = recursive
    return fields


def lost_fields(asked: Json, stored: Json) -> list[str]:
    kept = gated_fields(stored)
    return [name for name, value in gated_fields(asked).items() if kept.get(name) != value]


def dropped_fields(asked: Json, stored: Json) -> list[str]:
    """For a template, whose values an API server may write in another way, as `1` for `1000m`."""
    kept = gated_fields(stored)
    return [name for name in gated_fields(asked) if name not in kept]


def _settings(spec: object) -> dict[str, object]:
    found = {name: _field(spec, name) for name in (*POD_FIELDS, *_OPENINGS)}
    for container in _entries(spec, "initContainers", "containers"):
        found[f"securityContext of {container.get('name')}"] = container.get("securityContext")
        found[f"limits of {container.get('name')}"] = _field(container.get("resources"), "limits")
    for volume in _entries(spec, "volumes"):
        found[f"hostPath of {volume.get('name')}"] = volume.get("hostPath")
    return {name: value for name, value in found.items() if value not in (None, "", {})}


def _mount_modes(spec: object) -> Iterator[tuple[str, tuple[bool, object]]]:
    for container in _entries(spec, "initContainers", "containers"):
        for mount in _entries(container, "volumeMounts"):
            mode = (bool(mount.get("readOnly")), mount.get("recursiveReadOnly"))
            yield f"{mount.get('mountPath')} in {container.get('name')}", mode


def _field(holder: object, name: str) -> object:
    return holder.get(name) if isinstance(holder, dict) else None


def _entries(holder: object, *lists: str) -> Iterator[Json]:
    for name in lists:
        if isinstance(entries := _field(holder, name), list):
            yield from (entry for entry in entries if isinstance(entry, dict))
