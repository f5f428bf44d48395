"""What the firewall sidecar sees of the machine.

It shares the sandbox's network and nothing else. It is root of the user namespace that owns that network,
and the other containers are in user namespaces below that one, which have no power over it.
"""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandfleet.devstack.host_ports import HOST_ADDRESS
from sandfleet.devstack.node.sandbox import network
from sandfleet.devstack.node.sandbox.machine import Machine
from sandfleet.devstack.node.volumes import Mount
from sandfleet.devstack.node.workspace import Host, Launch, Workspace
from sandfleet.egress import pod as sidecar
from sandfleet.kube import Json

COMMAND = [sys.executable, "-P", "-m", "sandfleet.firewall"]
# The sidecar's Python may have come with authorities of its own, which lack any that the machine adds.
AUTHORITIES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts")
NO_NETWORK = "only a sandbox with an agent has a network of its own here, so add spec.agent"


def is_firewall(container: Json) -> bool:
    return bool(container["name"] == sidecar.CONTAINER)


def has_firewall(pod: Json) -> bool:
    return any(map(is_firewall, pod["spec"].get("initContainers", ())))


class RefusedFirewall(Workspace):
    """For a Pod on the machine's network."""

    async def start(self) -> None:
        raise OSError(
            f"the local stack cannot run this Pod's firewall: {self._host.no_firewall or NO_NETWORK}"
        )


class FirewallWorkspace(Workspace):
    def __init__(self, host: Host, pod: Json, machine: Machine) -> None:
        super().__init__(host, pod, host.firewalls)
        self._machine = machine
        self.volumes = {
            sidecar.STATE_VOLUME: self.memory(host, pod),
            sidecar.TRUST_VOLUME: self._root / "trust",
        }

    @staticmethod
    def memory(host: Host, pod: Json) -> Path:
        """Where the state is. Its files are to be seen only inside the Pod's namespaces."""
        return Path(host.firewalls, pod["metadata"]["uid"], "state")

    async def start(self) -> None:
        await self._machine.start()

    async def until_lost(self) -> None:
        await self._machine.until_lost()

    def note_started(self) -> None:
        self._machine.is_confined = True

    def link(self, mounts: Sequence[Mount]) -> None:
        """It is told where its volumes are."""

    def prepare(
        self, command: list[str], variables: Mapping[str, str], working_dir: str, mounts: Sequence[Mount] = ()
    ) -> Launch:
        self.volumes[sidecar.TRUST_VOLUME].mkdir(parents=True, exist_ok=True)
        ours = {
            sidecar.STATE_DIRECTORY_VARIABLE: str(self.volumes[sidecar.STATE_VOLUME]),
            sidecar.TRUST_DIRECTORY_VARIABLE: str(self.volumes[sidecar.TRUST_VOLUME]),
            sidecar.LISTENER_VARIABLE: network.FIREWALL_LISTENER_NAME,
            sidecar.OUTSIDE_VARIABLE: HOST_ADDRESS,
        }
        if libraries := list(filter(None, (os.environ.get("LD_LIBRARY_PATH"), self._host.nftables))):
            ours["LD_LIBRARY_PATH"] = os.pathsep.join(libraries)
        uplink = self._machine.uplink
        choices = [uplink.authorities] if uplink else [os.environ.get("SSL_CERT_FILE", ""), *AUTHORITIES]
        if authorities := next(filter(os.path.isfile, choices), None):
            # A copy, since the jail may hide the file.
            ours["SSL_CERT_FILE"] = str(shutil.copyfile(authorities, self._root / "authorities.pem"))
        return super().prepare(command, {**variables, **ours}, "")

    def _own_mounts(self, mounts: Sequence[Mount]) -> list[Mount]:
        libraries = Path(self._host.nftables)
        is_hidden = any(map(libraries.is_relative_to, self._host.hidden))
        return [
            *super()._own_mounts(mounts),
            *([Mount(libraries, libraries, read_only=True)] if is_hidden else []),
        ]

    def _jail(self, directory: Path, working_dir: Path | None, mounts: Sequence[Mount]) -> list[str]:
        assert self._machine.namespaces
        jail = [*self._machine.namespaces.enter, *super()._jail(directory, working_dir, mounts)]
        for path in filter(os.path.exists, NETWORK_FILES):
            (own := self._root / Path(path).name).write_text(self._machine.pod_files[path])
            jail += ["--ro-bind", str(own), os.path.realpath(path)]
        return [*jail, "--cap-drop", "ALL", "--cap-add", "CAP_NET_ADMIN"]
