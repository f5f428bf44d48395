"""A network namespace that takes the place of the machine's, as the sandboxes' way out."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from sandfleet.devstack.processes import Process
from sandfleet.devstack.state import write_private


@dataclass(frozen=True, kw_only=True)
class Uplink:
    holder: Process
    """A process in the namespaces that `unshare --map-root-user --net` has made."""
    resolver: str
    """The address of that network's name server."""
    authorities: str
    """The file of the certificate authorities that its servers have."""


def write_uplink(directory: Path, uplink: Uplink | None) -> None:
    write_private(_path(directory), json.dumps(uplink and asdict(uplink)))


def read_uplink(directory: Path) -> Uplink | None:
    """Raises OSError once its holder has ended, so that no Pod gets the machine's network in its place."""
    if not _path(directory).exists() or not (fields := json.loads(_path(directory).read_text())):
        return None
    uplink = Uplink(**fields | {"holder": Process(**fields["holder"])})
    if not uplink.holder.alive:
        raise OSError(f"the sandboxes' uplink has ended with its process, {uplink.holder.pid}")
    return uplink


def _path(directory: Path) -> Path:
    return directory / "config" / "uplink.json"
