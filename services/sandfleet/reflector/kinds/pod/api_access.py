"""How a pod in a member reaches the hub's API server as its own ServiceAccount. Pure."""

import ipaddress
from collections.abc import Iterator
from typing import Any

from sandfleet.kube import Json
from sandfleet.reflector.fields import annotations_of
from sandfleet.reflector.kinds.config_map import ROOT_CA
from sandfleet.resources.fleet.offloading import digest, with_suffix

SUPPORT_ANNOTATION = "liqo.io/api-server-support"
NAMESPACE_ANNOTATION = "sandfleet.io/hub-namespace"
DISABLED, REMOTE = "disabled", "remote"
# The volume that Kubernetes' admission adds to each pod.
_AUTOMOUNTED = "kube-api-access-"


def support_of(pod: Json) -> str:
    """Empty for access to the hub."""
    asked = annotations_of(pod).get(SUPPORT_ANNOTATION, "").strip().lower()
    return asked if asked in (DISABLED, REMOTE) else ""


def token_secret_name(pod_name: str) -> str:
    return with_suffix(pod_name, "-token", 253)


def wanted_tokens(spec: Json) -> dict[str, Json]:
    """Each projected token's request, by its key in the pod's Secret."""
    return {
        _token_key(volume, source["serviceAccountToken"]): source["serviceAccountToken"]
        for volume in spec.get("volumes", ())
        for source in volume.get("projected", {}).get("sources") or ()
        if "serviceAccountToken" in source
    }


def point_at_hub(spec: Json, pod_name: str, host: str, port: int) -> None:
    def from_secret(volume: Json, token: Json) -> Json:
        item = {"key": _token_key(volume, token), "path": token["path"]}
        return {"secret": {"name": token_secret_name(pod_name), "items": [item]}}

    for volume in spec.get("volumes", ()):
        if sources := volume.get("projected", {}).get("sources"):
            volume["projected"]["sources"] = [
                from_secret(volume, source["serviceAccountToken"])
                if "serviceAccountToken" in source
                else source
                for source in sources
            ]
            if volume["name"].startswith(_AUTOMOUNTED):
                _name_hub_namespace(sources)
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    variables = {
        "SERVICE_HOST": host,
        "SERVICE_PORT": port,
        "SERVICE_PORT_HTTPS": port,
        "PORT": url,
        "PORT_443_TCP": url,
        "PORT_443_TCP_ADDR": host,
        "PORT_443_TCP_PORT": port,
        "PORT_443_TCP_PROTO": "tcp",
    }
    ours = [{"name": f"KUBERNETES_{name}", "value": str(value)} for name, value in variables.items()]
    for container in containers_of(spec):
        own = container.get("env", [])
        taken = {variable["name"] for variable in own}
        container["env"] = [variable for variable in ours if variable["name"] not in taken] + own
    if _is_address(host):
        alias = {"ip": host, "hostnames": ["kubernetes.default", "kubernetes.default.svc"]}
        spec["hostAliases"] = [*spec.get("hostAliases", ()), alias]


def without_token_secret(spec: Json, pod_name: str) -> Json:
    """A copy's spec, less what `point_at_hub` has put in, which is not the hub's Secret of that name."""

    def own_sources(volume: Json) -> list[Json]:
        sources = volume["projected"].get("sources") or ()
        return [each for each in sources if each.get("secret", {}).get("name") != token_secret_name(pod_name)]

    volumes = [
        {"projected": {"sources": own_sources(volume)}} if "projected" in volume else volume
        for volume in spec.get("volumes", ())
    ]
    return spec | {"volumes": volumes}


def remove_tokens(spec: Json) -> None:
    for volume in spec.get("volumes", ()):
        if sources := volume.get("projected", {}).get("sources"):
            volume["projected"]["sources"] = [
                source for source in sources if "serviceAccountToken" not in source
            ]


def leave_to_member(spec: Json) -> None:
    """Its admission then mounts the token of its own ServiceAccount."""
    automounted = {
        volume["name"] for volume in spec.get("volumes", ()) if volume["name"].startswith(_AUTOMOUNTED)
    }
    spec["automountServiceAccountToken"] = bool(automounted)
    for holder, field in [(spec, "volumes"), *((each, "volumeMounts") for each in containers_of(spec))]:
        holder[field] = [entry for entry in holder.get(field, ()) if entry["name"] not in automounted]


def rename_root_ca(part: Any, name: str) -> None:
    """Wherever a volume or a variable refers to it."""
    for field, value in part.items() if isinstance(part, dict) else enumerate(part):
        if field in ("configMap", "configMapRef", "configMapKeyRef") and isinstance(value, dict):
            if value.get("name") == ROOT_CA:
                value["name"] = name
        elif isinstance(value, dict | list):
            rename_root_ca(value, name)


def containers_of(spec: Json) -> Iterator[Json]:
    yield from spec.get("initContainers", ())
    yield from spec["containers"]


def _name_hub_namespace(sources: list[Json]) -> None:
    """Clients take their namespace from the file beside the token."""
    for source in sources:
        for item in source.get("downwardAPI", {}).get("items", ()):
            if item.get("fieldRef", {}).get("fieldPath") == "metadata.namespace":
                item["fieldRef"]["fieldPath"] = f"metadata.annotations['{NAMESPACE_ANNOTATION}']"


def _token_key(volume: Json, token: Json) -> str:
    return f"{volume['name']}-{digest(token['path'], 6)}"


def _is_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False
