"""What a template with `agent.criu` must grant. Pure.

What only the image or the node can tell, the agent finds out as it starts, by a dump and a restore.
"""

from collections.abc import Iterator

from sandfleet.envd.pod import CRIU_DIRECTORY
from sandfleet.kube import Json

VOLUME = "sandfleet-criu"
ADDED_CAPABILITIES = ("SYS_ADMIN", "SYS_PTRACE", "SYS_RESOURCE", "SYS_TIME")
# Runtimes grant these unless the template drops them.
USUAL_CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETPCAP", "SETUID")
_COPIED_FOR_EACH_POD = {"configMap", "secret", "projected", "downwardAPI", "emptyDir"}


def uses_criu(agent: Json | None) -> bool:
    return bool(agent and agent.get("criu"))


def unmet_needs(spec: Json, container: Json, *, injected: bool) -> Iterator[str]:
    """Of a Pod's spec and its agent's container. Both are schemaless, and so may hold anything."""
    own = _mapping(container.get("securityContext"))
    security = _mapping(spec.get("securityContext")) | own
    if injected:
        yield "an image that starts the agent itself, in place of spec.runtimes"
    if spec.get("hostUsers") is not False:
        yield "hostUsers: false, so that its capabilities do not count on the node"
    if security.get("runAsUser") != 0:
        yield "runAsUser: 0"
    if _mapping(security.get("seccompProfile")).get("type") != "Unconfined":
        yield "seccompProfile: {type: Unconfined}"
    if missing := _missing_capabilities(_mapping(own.get("capabilities"))):
        yield f"the capabilities {', '.join(missing)}"
    if spec.get("shareProcessNamespace"):
        yield "no shareProcessNamespace"
    if container.get("tty"):
        yield "no tty"
    if container.get("livenessProbe"):
        yield "no livenessProbe, since nothing answers during a dump"
    if own.get("readOnlyRootFilesystem"):
        yield "no readOnlyRootFilesystem, which SYS_ADMIN could undo"
    if not _has_disk_for_memory(_mapping(_mapping(container.get("resources")).get("limits"))):
        yield "an ephemeral-storage limit above its memory limit, since a dump could get its Pod evicted"
    volumes = {str(volume.get("name")): volume for volume in map(_mapping, _list(spec.get("volumes")))}
    mounts = [*map(_mapping, _list(container.get("volumeMounts")))]
    for mount in mounts:
        volume = volumes.get(str(mount.get("name")), {})
        is_read_only = any(_mapping(each).get("readOnly") for each in (mount, *volume.values()))
        if is_read_only and _COPIED_FOR_EACH_POD.isdisjoint(volume):
            yield f"no read-only mount of {mount.get('name')}, which SYS_ADMIN could make writable"
    if not isinstance(container.get("volumeMounts") or [], list):
        yield "a list as volumeMounts"
    if VOLUME in volumes or any(mount.get("mountPath") == CRIU_DIRECTORY for mount in mounts):
        yield f"the volume name {VOLUME} and the path {CRIU_DIRECTORY} for itself"


def _has_disk_for_memory(limits: Json) -> bool:
    if "ephemeral-storage" not in limits:
        return True
    # Slow to import, and needed only by these pools.
    from sandfleet.resources.quantities import thousandths

    try:
        return thousandths(str(limits["ephemeral-storage"])) > thousandths(str(limits.get("memory")))
    except ValueError:
        return False


def _missing_capabilities(capabilities: Json) -> list[str]:
    added, dropped = ({str(each).upper() for each in _list(capabilities.get(key))} for key in ("add", "drop"))
    needed = (*ADDED_CAPABILITIES, *USUAL_CAPABILITIES)
    by_default = () if "ALL" in dropped else needed if "ALL" in added else USUAL_CAPABILITIES
    return [name for name in needed if name in dropped or name not in (*added, *by_default)]


def _mapping(value: object) -> Json:
    return {key: each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
