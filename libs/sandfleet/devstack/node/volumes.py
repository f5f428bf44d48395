"""The directories on this machine that stand for a pod's volumes."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandfleet.devstack.node.config_files import write_files
from sandfleet.devstack.node.environment import ConfigError, expand
from sandfleet.kube import Json, Kube, KubeError
from sandfleet.kube.resource import VOLUME_CLAIMS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mount:
    source: Path
    """Where the files are on this machine."""
    path: Path
    """Where the container wants them."""
    read_only: bool = False


class PodVolumes:
    def __init__(
        self, kube: Kube, pod: Json, *, persistent: Path, scratch: Path, placed: Mapping[str, Path]
    ) -> None:
        """Claimed volumes are directories of `persistent`. An emptyDir is `placed`, or one of `scratch`."""
        self._kube = kube
        self._metadata: Json = pod["metadata"]
        self._volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", ())}
        self._persistent = persistent
        self._scratch = scratch
        self._placed = placed
        self._bound: dict[str, str] = {}  # Kept, so that a container can restart without the API server.

    async def mounts(self, container: Json, variables: Mapping[str, str]) -> list[Mount]:
        """Outer ones first. Their sources exist. Volumes of other kinds are left out."""
        mounts = []
        for wanted in container.get("volumeMounts", ()):
            volume = self._volumes[wanted["name"]]
            if directory := await self._directory(volume):
                path = mount_path(wanted["mountPath"])
                sub_path = wanted.get("subPath") or expand(wanted.get("subPathExpr", ""), variables)
                read_only = (
                    wanted.get("readOnly")
                    or volume.get("persistentVolumeClaim", {}).get("readOnly")
                    or volume.keys() & {"configMap", "secret"}
                )
                mounts.append(Mount(make_source(directory, sub_path), path, bool(read_only)))
        return sorted(mounts, key=lambda mount: mount.path)

    async def _directory(self, volume: Json) -> Path | None:
        name: str = volume["name"]
        if "emptyDir" in volume:
            return self._placed.get(name, self._scratch / name)
        if "configMap" in volume or "secret" in volume:
            await write_files(self._kube, self._metadata["namespace"], volume, self._scratch / name)
            return self._scratch / name
        if "persistentVolumeClaim" in volume:
            return self._persistent / await self._bound_volume(volume["persistentVolumeClaim"]["claimName"])
        if "ephemeral" in volume:
            return self._persistent / await self._bound_volume(f"{self._metadata['name']}-{name}")
        return None

    async def _bound_volume(self, claim_name: str) -> str:
        if claim_name not in self._bound:
            try:
                claim = await self._kube.get(VOLUME_CLAIMS, self._metadata["namespace"], claim_name)
            except KubeError as error:
                raise ConfigError(f"cannot read {VOLUME_CLAIMS}/{claim_name}: {error}") from error
            # The scheduler goes by the volume's name too, which is set a moment before the phase.
            if not claim or not claim["spec"].get("volumeName"):
                raise ConfigError(f"{VOLUME_CLAIMS}/{claim_name} {'is not bound' if claim else 'not found'}")
            self._bound[claim_name] = claim["spec"]["volumeName"]
        return self._bound[claim_name]


def mount_path(text: str) -> Path:
    path = Path("/", text.lstrip("/"))
    if ".." in path.parts or not path.name:
        raise ConfigError(f"the mountPath {text} must be below / and have no '..'")
    return path


def make_source(volume: Path, sub_path: str) -> Path:
    volume.mkdir(parents=True, exist_ok=True)
    source = _real(volume / sub_path)  # An earlier container may have left a link there.
    if ".." in Path(sub_path).parts or not source.is_relative_to(_real(volume)):
        raise ConfigError("a subPath must stay inside its volume and have no '..'")
    if not source.exists():
        source.mkdir(parents=True)
    return source


def locate(path: Path, mounts: Sequence[Mount]) -> Path | None:
    """Where a container's path is on this machine, if it is in one of these mounts."""
    for mount in reversed(mounts):
        if path.is_relative_to(mount.path):
            return mount.source / path.relative_to(mount.path)
    return None


def link_into(home: Path, mounts: Sequence[Mount]) -> None:
    """Replaces another container's link, but never a pod's own files."""
    allowed = [_real(home), *(mount.source for mount in mounts)]
    for mount in mounts:
        parent = _real(home / mount.path.parent.relative_to("/"))
        link = parent / mount.path.name
        try:
            if not any(parent.is_relative_to(directory) for directory in allowed):
                raise OSError("a link on the way leads elsewhere")
            parent.mkdir(parents=True, exist_ok=True)
            if link.is_symlink():
                if link.readlink() == mount.source:
                    continue  # Another container may be using it.
                link.unlink()
            link.symlink_to(mount.source)
        except OSError as error:
            log.warning("Cannot link the volume at %s into %s: %s", mount.path, home, error)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, it does not raise on a loop of links.
