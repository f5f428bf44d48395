"""A Node's columns."""

from sandfleet.kube import Json
from sandfleet.resources import conditions
from sandfleet.search.tables.column import AGE, NAME, NONE, UNKNOWN, WIDE, Column, at, listed, text

_ROLE_PREFIX = "node-role.kubernetes.io/"
_ROLE_LABEL = "kubernetes.io/role"


def _status(node: Json, _: float) -> str:
    ready = conditions.find(at(node, "status", {}), "Ready")
    health = "Unknown" if not ready else "Ready" if ready.get("status") == "True" else "NotReady"
    return f"{health},SchedulingDisabled" if at(node, "spec.unschedulable") else health


def _roles(node: Json, _: float) -> str:
    labels = at(node, "metadata.labels", {})
    roles = {key.removeprefix(_ROLE_PREFIX) for key in labels if key.startswith(_ROLE_PREFIX)}
    return listed(sorted(filter(None, roles | {labels.get(_ROLE_LABEL)})))


def _address(name: str, type_: str) -> Column:
    def read(node: Json, _: float) -> object:
        return next((a["address"] for a in at(node, "status.addresses", []) if a["type"] == type_), NONE)

    return Column(name, read, WIDE)


NODE = (
    NAME,
    Column("Status", _status),
    Column("Roles", _roles),
    AGE,
    text("Version", "status.nodeInfo.kubeletVersion"),
    _address("Internal-IP", "InternalIP"),
    _address("External-IP", "ExternalIP"),
    text("OS-Image", "status.nodeInfo.osImage", UNKNOWN, WIDE),
    text("Kernel-Version", "status.nodeInfo.kernelVersion", UNKNOWN, WIDE),
    text("Container-Runtime", "status.nodeInfo.containerRuntimeVersion", UNKNOWN, WIDE),
)
