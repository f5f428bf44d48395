"""One sandbox's root and network, from the start of its first container to the end of its last."""

import asyncio
import os
import shlex
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from sandfleet.devstack.addresses import LOOPBACK
from sandfleet.devstack.host_ports import HOST_ADDRESS, HOST_NAME, read_host_ports
from sandfleet.devstack.node.sandbox import network
from sandfleet.devstack.node.sandbox.base_layer import ETC, below, copy_public, overlays, replace_file
from sandfleet.devstack.node.sandbox.namespaces import Namespaces, new_namespaces, util_linux
from sandfleet.devstack.state import remove
from sandfleet.devstack.uplink import Uplink, read_uplink
from sandfleet.envd import pod

POD_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
OWN_DIRECTORIES = ("etc", "home/user", "opt", "root", "run/lock", "usr/local/bin", "var/tmp")


@dataclass(frozen=True, kw_only=True)
class MachineSpec:
    directory: Path
    """The Pod's."""
    base: Path
    stack_directory: Path
    hostname: str
    ip: str | None
    """None to share the machine's network."""
    pasta: str
    """Empty for a network with no way out."""
    mount_points: Sequence[Path]
    firewall_state: Path | None
    """None if it has no firewall."""


class Machine:
    def __init__(self, spec: MachineSpec) -> None:
        self._spec = spec
        self._parts = AsyncExitStack()
        self._starting = asyncio.Lock()
        self.root = spec.directory / "root"
        self._work = spec.directory / "overlay-work"
        self.upper_layers = self._work / "uppers"
        """`root` with no overlay on it. It is there only inside the namespaces."""
        self.namespaces: Namespaces | None = None
        self.uplink: Uplink | None = None
        self.pod_files: dict[str, str] = {}
        """What `POD_FILES` held before the sandbox could change them."""
        self.is_confined = False
        """Whether a firewall has started in these namespaces."""

    def variables(self) -> dict[str, str]:
        """For the agent."""
        as_root = shlex.join([util_linux("unshare"), "--map-root-user", "--"])
        variables = {pod.AS_ROOT_VARIABLE: as_root}
        if not self._spec.ip:
            variables[pod.OWN_LOOPBACK_VARIABLE] = "false"
        elif not self._spec.firewall_state:
            variables[pod.LISTENER_VARIABLE] = network.LISTENER_NAME
        return variables

    async def start(self) -> None:
        """Does nothing if it runs."""
        async with self._starting:
            if not self.namespaces or self.namespaces.have_ended:
                await self.stop()
                async with AsyncExitStack() as parts:
                    self.namespaces = await self._start(parts)
                    self._parts = parts.pop_all()

    async def stop(self) -> None:
        self.namespaces, self.is_confined = None, False
        await self._parts.aclose()

    async def until_lost(self) -> None:
        if self.namespaces:
            await self.namespaces.until_ended()

    async def _start(self, parts: AsyncExitStack) -> Namespaces:
        spec, work = self._spec, self._work
        remove(work)  # The kernel would not mount over a volatile overlay's.
        self.uplink = uplink = read_uplink(spec.stack_directory) if spec.ip else None
        self._fill_root()
        addresses = [spec.ip, *network.machine_addresses()] if spec.ip else []
        namespaces = await parts.enter_async_context(
            new_namespaces(
                self.root,
                spec.base,
                work,
                overlays(),
                addresses,
                memory=spec.firewall_state,
                below=uplink.holder.pid if uplink else None,
            )
        )
        if ETC not in namespaces.overlaid:
            await asyncio.to_thread(copy_public, below(spec.base, ETC), self._make_directory(ETC))
        if spec.ip:
            if spec.firewall_state:
                await parts.enter_async_context(network.firewall_listener(namespaces, spec.ip))
                await parts.enter_async_context(network.agent_relay(namespaces, spec.ip))
            else:
                await parts.enter_async_context(network.agent_listener(namespaces, spec.ip))
            ports = read_host_ports(spec.stack_directory)
            await parts.enter_async_context(network.host_ports(namespaces, ports))
            if spec.pasta:
                await parts.enter_async_context(network.way_out(namespaces, spec.pasta, uplink))
        return namespaces

    def _fill_root(self) -> None:
        spec = self._spec
        for name in OWN_DIRECTORIES:
            self._make_directory(Path("/", name))
        # Through an overlay, we could not add to the real root's directories.
        for point in spec.mount_points:
            with suppress(OSError):
                self._make_directory(point.parent)
        etc = self._make_directory(ETC)
        resolvers = "" if self.uplink else _read(ETC / "resolv.conf")
        host = HOST_ADDRESS if spec.ip else LOOPBACK
        own = f"{spec.ip or LOOPBACK} {spec.hostname}\n{host} {HOST_NAME}\n"
        self.pod_files = {
            "/etc/resolv.conf": network.resolver_config(resolvers) if spec.ip else resolvers,
            "/etc/hosts": f"{_read(ETC / 'hosts')}\n{own}",
            "/etc/hostname": f"{spec.hostname}\n",
        }
        for path, text in self.pod_files.items():
            replace_file(etc / Path(path).name, text)

    def _make_directory(self, path: Path) -> Path:
        directory = below(self.root, path)
        if Path(os.path.realpath(directory)) != directory:
            raise OSError(f"the sandbox has replaced its {path} with a link")
        directory.mkdir(parents=True, exist_ok=True)
        return directory


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""
