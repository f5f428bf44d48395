"""What a template with `spec.firewall` must not have, since its code could then get past the rules. Pure."""

from collections.abc import Iterator

from sandfleet.egress import pod
from sandfleet.kube import Json
from sandfleet.messages.labels import quoted

# The first changes the rules. Either marks a packet as the firewall's own, and the second sends past them.
DROPPED_CAPABILITIES = ("NET_ADMIN", "NET_RAW")
SIDECAR_SECURITY = {
    # Kubernetes gives a capability to no user but root.
    "runAsUser": 0,
    "runAsGroup": 0,
    "runAsNonRoot": False,
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# These reach into the node's kernel or its files, unless the Pod has a user namespace of its own.
_NODE_CAPABILITIES = ("BPF", "DAC_READ_SEARCH", "PERFMON", "SYS_ADMIN", "SYS_MODULE", "SYS_RAWIO")
_SHARED_NAMESPACES = ("hostNetwork", "hostPID", "shareProcessNamespace")
_VOLUMES = (pod.STATE_VOLUME, pod.TRUST_VOLUME)


def unmet_needs(spec: Json, claim_names: list[str]) -> Iterator[str]:
    """Of a Pod's spec, which is schemaless and so may hold anything."""
    if malformed := _malformed(spec, "initContainers", "containers", "volumes"):
        yield f"a list of objects as {malformed}"
        return
    yield from (f"no {name}" for name in _SHARED_NAMESPACES if spec.get(name))
    taken = [*claim_names, *(volume.get("name") for volume in spec.get("volumes") or ())]
    yield from (f"the volume name {name} for itself" for name in _VOLUMES if name in taken)
    for container in (*(spec.get("initContainers") or ()), *spec["containers"]):
        for need in _unmet_by_container(container, has_own_users=spec.get("hostUsers") is False):
            yield f"{need} in the container {quoted(str(container.get('name')))}"


def _unmet_by_container(container: Json, *, has_own_users: bool) -> Iterator[str]:
    if malformed := _malformed(container, "env", "volumeMounts", "volumeDevices"):
        yield f"a list of objects as {malformed}"
        return
    if container.get("name") == pod.CONTAINER:
        yield "another name"
    for mount in (*(container.get("volumeMounts") or ()), *(container.get("volumeDevices") or ())):
        if mount.get("name") in _VOLUMES:
            yield f"no mount of {mount['name']}"
        elif f"{mount.get('mountPath')}/".startswith(f"{pod.TRUST_DIRECTORY}/"):
            yield f"no mount at {pod.TRUST_DIRECTORY}"
    security = container.get("securityContext") or {}
    capabilities = (security.get("capabilities") or {}) if isinstance(security, dict) else None
    if not isinstance(capabilities, dict) or not all(
        isinstance(capabilities.get(key) or [], list) for key in ("add", "drop")
    ):
        yield "a well-formed securityContext"
        return
    if security.get("privileged"):
        yield "no privileged"
    added = {str(name).strip().upper().removeprefix("CAP_") for name in capabilities.get("add") or ()}
    yield from (f"no capability {name}" for name in ("ALL", *DROPPED_CAPABILITIES) if name in added)
    if not has_own_users:
        yield from (f"hostUsers: false for {name}" for name in _NODE_CAPABILITIES if name in added)


def _malformed(holder: Json, *lists: str) -> str | None:
    for name in lists:
        entries = holder.get(name) or []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            return name
    return None
