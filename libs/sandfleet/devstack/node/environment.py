"""A container's environment variables, and the `$(NAME)` references to them."""

import base64
import re
from collections.abc import Mapping

from sandfleet.devstack.addresses import LOOPBACK
from sandfleet.kube import Json, Kube, KubeError, Resource
from sandfleet.kube.resource import CONFIG_MAPS, SECRETS


class ConfigError(Exception):
    """The environment cannot be built yet. The message holds names, never values."""


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As Kubernetes does: `$$` is one `$`, and a reference to an unknown name stays as it is."""

    def replacement(match: re.Match[str]) -> str:
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", replacement, text)


def field_value(pod: Json, ip: str, path: str) -> str:
    """The API server has already refused any path that the downward API lacks."""
    if path in ("status.podIP", "status.podIPs"):
        return ip
    if path in ("status.hostIP", "status.hostIPs"):
        return LOOPBACK
    if keyed := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
        return str(pod["metadata"].get(keyed[1], {}).get(keyed[2], ""))
    section, _, name = path.partition(".")
    return str(pod.get(section, {}).get(name, ""))


async def container_variables(kube: Kube, pod: Json, container: Json, ip: str) -> dict[str, str]:
    namespace = pod["metadata"]["namespace"]
    variables = {"POD_IP": ip}
    for source in container.get("envFrom", ()):
        for kind, resource in (("configMapRef", CONFIG_MAPS), ("secretRef", SECRETS)):
            if kind in source:
                data = await _data(kube, resource, namespace, source[kind])
                variables |= {source.get("prefix", "") + key: value for key, value in data.items()}
    for entry in container.get("env", ()):
        name, source = entry["name"], entry.get("valueFrom", {})
        if not source:
            variables[name] = expand(entry.get("value", ""), variables)
        elif "fieldRef" in source:
            variables[name] = field_value(pod, ip, source["fieldRef"]["fieldPath"])
        elif reference := source.get("secretKeyRef") or source.get("configMapKeyRef"):
            resource = SECRETS if "secretKeyRef" in source else CONFIG_MAPS
            data = await _data(kube, resource, namespace, reference)
            if reference["key"] in data:
                variables[name] = data[reference["key"]]
            elif not reference.get("optional"):
                raise ConfigError(f"{resource}/{reference.get('name')} has no key {reference['key']}")
        else:
            raise ConfigError(f"{name}: the process node does not support {', '.join(source)}")
    return variables


async def referenced(kube: Kube, resource: Resource, namespace: str, reference: Json) -> Json:
    """Empty if it is optional and missing."""
    name = reference.get("name", "")
    try:
        found = await kube.get(resource, namespace, name) if name else None
    except KubeError as error:
        raise ConfigError(f"cannot read {resource}/{name}: {error}") from error
    if not found and not reference.get("optional"):
        raise ConfigError(f"{resource}/{name} not found")
    return found or {}


async def _data(kube: Kube, resource: Resource, namespace: str, reference: Json) -> dict[str, str]:
    data: dict[str, str] = (await referenced(kube, resource, namespace, reference)).get("data", {})
    if resource == SECRETS:
        return {key: base64.b64decode(value).decode(errors="surrogateescape") for key, value in data.items()}
    return data
