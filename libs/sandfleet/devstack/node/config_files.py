"""The files of a configMap or secret volume. They are written when a container starts."""

import base64
from pathlib import Path

from sandfleet.devstack.node.environment import ConfigError, referenced
from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import CONFIG_MAPS, SECRETS


async def write_files(kube: Kube, namespace: str, volume: Json, directory: Path) -> None:
    resource, source = (
        (SECRETS, volume["secret"]) if "secret" in volume else (CONFIG_MAPS, volume["configMap"])
    )
    name = source.get("secretName") or source.get("name", "")
    found = await referenced(kube, resource, namespace, source | {"name": name})
    text = {} if resource == SECRETS else found.get("data", {})
    encoded = found.get("data" if resource == SECRETS else "binaryData", {})
    contents = {key: value.encode() for key, value in text.items()}
    contents |= {key: base64.b64decode(value) for key, value in encoded.items()}
    # The API server has already refused any path that leads out of the volume.
    for item in source.get("items") or [{"key": key, "path": key} for key in contents]:
        if item["key"] in contents:
            file = directory / item["path"]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True)
            file.write_bytes(contents[item["key"]])
            file.chmod(item.get("mode", source["defaultMode"]))
        elif not source.get("optional"):
            raise ConfigError(f"{resource}/{name} has no key {item['key']}")
