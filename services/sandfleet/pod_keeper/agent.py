"""What the agent's container is told: its Pod, its address, and whose init to believe. Pure."""

from collections.abc import Sequence

import orjson

from sandfleet.envd import pod
from sandfleet.envd.preparation import PREPARATION_VARIABLE
from sandfleet.envd.snapshots import Scope
from sandfleet.envd.user_namespace import BY_USER_NAMESPACE, CONFINED_BY_VARIABLE
from sandfleet.kube import Json
from sandfleet.pod_keeper import user_namespaces
from sandfleet.resources.sandboxes import criu
from sandfleet.resources.sandboxes.templates import Template, agent_container

CRIU_VOLUME = {"name": criu.VOLUME, "emptyDir": {}}


def containers_with_agent(template: Template, public_keys: str) -> list[Json]:
    assert template.agent is not None
    chosen = agent_container(template.pod, template.agent)
    assert chosen is not None
    containers: list[Json] = template.pod["spec"]["containers"]
    return [each if each is not chosen else _told(each, public_keys, template) for each in containers]


def _told(container: Json, public_keys: str, template: Template) -> Json:
    """Of two variables with one name the later counts, so a template may choose the first ones alone."""
    spec = template.pod["spec"]
    env = [
        _from_field(pod.HOST_VARIABLE, "status.podIP"),
        *(container.get("env") or ()),
        {"name": pod.SNAPSHOT_SCOPE_VARIABLE, "value": _snapshot_scope(container, spec)},
        _from_field(pod.POD_UID_VARIABLE, "metadata.uid"),
        {"name": pod.PUBLIC_KEYS_VARIABLE, "value": public_keys},
    ]
    if user_namespaces.asks_for_one(spec):
        env.insert(0, {"name": CONFINED_BY_VARIABLE, "value": BY_USER_NAMESPACE})
    if paths := _writable_paths(container, [volume["metadata"]["name"] for volume in template.volumes]):
        env.insert(0, {"name": pod.VOLUMES_VARIABLE, "value": ":".join(paths)})
    if template.preparation is not None:
        env.append({"name": PREPARATION_VARIABLE, "value": _as_value(template.preparation)})
    if spec.get("hostNetwork"):
        env.append({"name": pod.OWN_LOOPBACK_VARIABLE, "value": "false"})
    if criu.uses_criu(template.agent):
        env.append({"name": pod.CRIU_VARIABLE, "value": "true"})
        mount = {"name": criu.VOLUME, "mountPath": pod.CRIU_DIRECTORY}
        container = container | {"volumeMounts": [*(container.get("volumeMounts") or ()), mount]}
    return container | {"env": env}


def _snapshot_scope(container: Json, spec: Json) -> str:
    """Volumes that end with the Pod count as its files. The API server judges malformed ones."""
    volumes = spec.get("volumes")
    scratch = [
        volume.get("name")
        for volume in (volumes if isinstance(volumes, list) else ())
        # Kubernetes takes one with no source for an emptyDir.
        if isinstance(volume, dict) and (volume.keys() & {"emptyDir", "ephemeral"} or len(volume) == 1)
    ]
    paths = ["/" + path.strip("/") for path in _writable_paths(container, scratch)]
    is_shared = spec.get("hostPID") or spec.get("shareProcessNamespace")
    scope = Scope(
        image="/", scratch={path: path for path in paths}, processes="container" if is_shared else "all"
    )
    return _as_value(scope)


def _as_value(fields: object) -> str:
    return orjson.dumps(fields).decode().replace("$", "$$")  # Or Kubernetes would expand `$(NAME)`.


def _writable_paths(container: Json, names: Sequence[object]) -> list[str]:
    """Where it can write to these volumes. The API server judges malformed mounts."""
    mounts = container.get("volumeMounts")
    return [
        str(mount.get("mountPath"))
        for mount in (mounts if isinstance(mounts, list) else ())
        if isinstance(mount, dict) and mount.get("name") in names and not mount.get("readOnly")
    ]


def _from_field(name: str, path: str) -> Json:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
