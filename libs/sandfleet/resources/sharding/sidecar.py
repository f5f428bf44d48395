"""Adds the shard-proxy to pods, for `sandfleet shards inject` and for the webhook."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from sandfleet.kube import Json
from sandfleet.kube.yaml_reading import is_true
from sandfleet.resources.sharding.slices import PROXY_LABEL

NAME = "shard-proxy"
COMMAND = ("python3", "-m", "sandfleet.shard_proxy")
DIRECTORY = "/var/run/shard-proxy"
KUBECONFIG = f"{DIRECTORY}/kubeconfig"
NATS_VOLUME, NATS_DIRECTORY = "shard-proxy-nats", "/etc/shard-proxy-nats"
NATS_URL_KEY = "nats-url"
PORT, HEALTH_PORT = 5443, 5441
USER = 65532
START_SECONDS = 3600

_WORKLOADS = ("StatefulSet", "Deployment", "ReplicaSet", "DaemonSet")
_FLAG = "--kubeconfig"
# With no host, a client that ignores the kubeconfig fails, instead of seeing the whole cluster.
_OPERATOR_ENV = {"KUBECONFIG": KUBECONFIG, "KUBERNETES_SERVICE_HOST": ""}


class InjectionError(Exception):
    def __init__(self, *causes: str) -> None:
        super().__init__("; ".join(causes))
        self.causes = causes


@dataclass(frozen=True, kw_only=True)
class Injection:
    """How the proxy is added."""

    image: str
    nats_secret: str
    nats_secret_key: str
    port: int
    health_port: int
    port_options: tuple[str, str] = ("--port", "--health-port")
    """How the user chooses those two, for an error's advice."""
    nats_files: Mapping[str, str] = field(default_factory=dict)
    """For each setting that names a file, the key in `nats_secret` that holds it."""
    names: Sequence[str] = ()
    """Of the workloads. With none, there must be just one."""
    containers: Sequence[str] = ()
    """The operator's. With none, all."""
    kubeconfig_flag: bool = False


def nats_files(ca_key: str, credentials_key: str) -> dict[str, str]:
    """The `nats_files` of an `Injection`, from keys that may be empty."""
    files = {"SANDFLEET_NATS_CA_FILE": ca_key, "SANDFLEET_NATS_CREDENTIALS_FILE": credentials_key}
    return {setting: key for setting, key in files.items() if key}


def has_proxy(spec: Json) -> bool:
    """Also one that somebody has written by hand, under another name."""
    containers = (*_maps(spec, "initContainers"), *_maps(spec, "containers"))
    commands = [[*_list(each, "command"), *_list(each, "args")] for each in containers]
    return any(COMMAND[-1] in words or ("run", NAME) in pairwise(words) for words in commands)


def inject_into(documents: list[Any], injection: Injection) -> None:
    """Changes the documents, which are of no use after an `InjectionError`."""
    workloads = [obj for obj in _objects(documents) if _is_workload(obj)]
    causes = list(_unclear_choice(workloads, injection.names))
    for workload in workloads:
        if injection.names and _name(workload) not in injection.names:
            continue
        try:
            inject_into_pod(_pod_of(workload), injection)
        except InjectionError as error:
            causes += [f"{_title(workload)}: {cause}" for cause in error.causes]
    if causes:
        raise InjectionError(*causes)


def _objects(documents: list[Any]) -> Iterator[Json]:
    for number, document in enumerate(documents, 1):
        if not isinstance(document, dict):
            raise InjectionError(f"document {number} is not a Kubernetes object")
        yield from _maps(document, "items") if document.get("kind") == "List" else [document]


def _is_workload(obj: Json) -> bool:
    kind, group = obj.get("kind"), str(obj.get("apiVersion")).rpartition("/")[0]
    return (kind, group) == ("Pod", "") or (kind in _WORKLOADS and group.partition(".")[0] == "apps")


def _name(obj: Json) -> str:
    return str(_map(obj, "metadata").get("name"))


def _title(obj: Json) -> str:
    return f"{obj['kind']} {_name(obj)}"


def _pod_of(workload: Json) -> Json:
    return workload if workload["kind"] == "Pod" else _map(_map(workload, "spec"), "template")


def _unclear_choice(workloads: list[Json], names: Sequence[str]) -> Iterator[str]:
    if not workloads:
        yield f"the manifest has no {', '.join(_WORKLOADS)} or Pod"
        return
    found = ", ".join(map(_title, workloads))
    if len(workloads) > 1 and not names:
        yield f"say with --name which is the operator: {found}"
    for name in sorted(set(names) - set(map(_name, workloads))):
        yield f"no workload is named {name}; the manifest has {found}"


def inject_into_pod(pod: Json, injection: Injection) -> None:
    spec, labels = _map(pod, "spec"), _map(_map(pod, "metadata"), "labels")
    wanted = injection.containers
    operators = [each for each in _maps(spec, "containers") if not wanted or each.get("name") in wanted]
    causes = list(_obstacles_in_pod(spec, labels, injection))
    for container in operators:
        causes += [f"container {container.get('name')} {cause}" for cause in _obstacles_in(container)]
    if causes:
        raise InjectionError(*causes)
    labels[PROXY_LABEL] = "true"
    _put(spec, "initContainers", _sidecar(injection, spec))
    _put(spec, "volumes", {"name": NAME, "emptyDir": {"sizeLimit": "8Mi"}})
    if injection.nats_files:
        items = [{"key": key, "path": key} for key in sorted(set(injection.nats_files.values()))]
        _put(
            spec,
            "volumes",
            {"name": NATS_VOLUME, "secret": {"secretName": injection.nats_secret, "items": items}},
        )
    for container in operators:
        for name, value in _OPERATOR_ENV.items():
            _put(container, "env", {"name": name, "value": value})
        _put(container, "volumeMounts", {"name": NAME, "mountPath": DIRECTORY, "readOnly": True})
        if injection.kubeconfig_flag and not _kubeconfig_flags(container):
            container["args"] = [*_list(container, "args"), f"{_FLAG}={KUBECONFIG}"]


def _obstacles_in_pod(spec: Json, labels: Json, injection: Injection) -> Iterator[str]:
    containers, earlier = _maps(spec, "containers"), _maps(spec, "initContainers")
    ours = [each for each in earlier if each.get("name") == NAME and each.get("command") == list(COMMAND)]
    if is_true(spec.get("hostNetwork")):
        yield "it uses hostNetwork, so everything on its node could act with its credentials"
    if not is_true(True if (mounts := spec.get("automountServiceAccountToken")) is None else mounts):
        yield "automountServiceAccountToken is off, so the proxy would have no credentials"
    if labels.get(PROXY_LABEL, "true") != "true":
        yield f"its label {PROXY_LABEL} is {labels[PROXY_LABEL]}"
    if not containers:
        yield "it has no containers"
    for name in injection.containers:
        if all(each.get("name") != name for each in containers):
            yield f"it has no container named {name}"
    if any(each.get("name") == NAME and "emptyDir" not in each for each in _maps(spec, "volumes")):
        yield f"it has another volume named {NAME}"
    options = dict(
        zip((str(injection.port), str(injection.health_port)), injection.port_options, strict=True)
    )
    for container in (each for each in (*earlier, *containers) if each not in ours):
        if container.get("name") == NAME:
            yield f"it has another container named {NAME}"
        for port in (str(each.get("containerPort")) for each in _maps(container, "ports")):
            if port in options:
                yield f"container {container.get('name')} uses port {port}; choose another {options[port]}"


def _obstacles_in(container: Json) -> Iterator[str]:
    for entry in _maps(container, "env"):
        ours = _OPERATOR_ENV.get(str(entry.get("name")))
        if ours is not None and ("valueFrom" in entry or (entry.get("value") or "") != ours):
            yield f"sets {entry['name']}, which would lead it past the proxy"
    if set(_kubeconfig_flags(container)) - {KUBECONFIG, "$(KUBECONFIG)"}:
        yield f"has a {_FLAG} of its own, which would lead it past the proxy"
    for mount in _maps(container, "volumeMounts"):
        if (str(mount.get("mountPath")).rstrip("/") == DIRECTORY) != (mount.get("name") == NAME):
            yield f"mounts {mount.get('name')} at {mount.get('mountPath')}, which clashes with the proxy's"


def _kubeconfig_flags(container: Json) -> list[str]:
    words = [str(word) for word in (*_list(container, "command"), *_list(container, "args"))]
    joined = [word.partition("=")[2] for word in words if word.startswith((f"{_FLAG}=", f"{_FLAG[1:]}="))]
    return joined + [value for flag, value in pairwise(words) if flag in (_FLAG, _FLAG[1:])]


def _sidecar(injection: Injection, spec: Json) -> Json:
    # It names a user only in place of root, since OpenShift refuses any but those that it assigns.
    pod_security = spec.get("securityContext")
    would_be_root = isinstance(pod_security, dict) and str(pod_security.get("runAsUser")) == "0"

    def own(name: str, path: str) -> Json:
        return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}

    def probe(path: str, *, period: int, failures: int) -> Json:
        request = {"path": path, "port": injection.health_port}
        return {
            "httpGet": request,
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    mounts: list[Json] = [{"name": NAME, "mountPath": DIRECTORY}]
    if injection.nats_files:
        mounts.append({"name": NATS_VOLUME, "mountPath": NATS_DIRECTORY, "readOnly": True})
    secret = {"name": injection.nats_secret, "key": injection.nats_secret_key}
    return {
        "name": NAME,
        "image": injection.image,
        "restartPolicy": "Always",
        "command": list(COMMAND),
        "env": [
            own("POD_IP", "status.podIP"),
            own("SANDFLEET_NAMESPACE", "metadata.namespace"),
            own("SANDFLEET_POD_NAME", "metadata.name"),
            own("SANDFLEET_POD_UID", "metadata.uid"),
            {"name": "SANDFLEET_NATS_URL", "valueFrom": {"secretKeyRef": secret}},
            *(
                {"name": name, "value": f"{NATS_DIRECTORY}/{key}"}
                for name, key in injection.nats_files.items()
            ),
            {"name": "SANDFLEET_STATE_DIR", "value": DIRECTORY},
            {"name": "SANDFLEET_LISTEN", "value": f"127.0.0.1:{injection.port}"},
            # The kubelet's probes cannot reach a pod's loopback.
            {"name": "SANDFLEET_HEALTH_ADDRESS", "value": f"[$(POD_IP)]:{injection.health_port}"},
        ],
        "ports": [{"name": "shard-health", "containerPort": injection.health_port}],
        "volumeMounts": mounts,
        # The operator starts only once this passes, which is once there is a spec.
        "startupProbe": probe("/readyz", period=1, failures=START_SECONDS),
        "readinessProbe": probe("/readyz", period=3, failures=3),
        "livenessProbe": probe("/healthz", period=10, failures=6),
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"memory": "512Mi"}},
        "securityContext": {
            "runAsNonRoot": True,
            **({"runAsUser": USER, "runAsGroup": USER} if would_be_root else {}),
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def _put(parent: Json, key: str, entry: Json) -> None:
    """In the place of the entry of that name, or else last."""
    entries = _maps(parent, key)
    place = next((i for i, each in enumerate(entries) if each.get("name") == entry["name"]), len(entries))
    parent[key] = [*entries[:place], entry, *entries[place + 1 :]]


def _map(parent: Json, key: str) -> Json:
    if parent.get(key) is None:
        parent[key] = {}
    if not isinstance(found := parent[key], dict):
        raise InjectionError(f"{key} must be a mapping")
    return found


def _list(parent: Json, key: str) -> list[Any]:
    if not isinstance(found := parent.get(key) or [], list):
        raise InjectionError(f"{key} must be a list")
    return found


def _maps(parent: Json, key: str) -> list[Json]:
    if not all(isinstance(each, dict) for each in _list(parent, key)):
        raise InjectionError(f"each of {key} must be a mapping")
    return _list(parent, key)
