"""What a sandbox's processes see of the machine, where it differs from what other Pods see."""

import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import orjson

from sandfleet.devstack.node.jail import TMP, WritableRoot, destination
from sandfleet.devstack.node.sandbox.base_layer import USER, USER_HOME, USER_ID, below
from sandfleet.devstack.node.sandbox.firewall import FirewallWorkspace, has_firewall
from sandfleet.devstack.node.sandbox.installs import NODE_FILES, make_environment, node_programs
from sandfleet.devstack.node.sandbox.machine import POD_FILES, Machine, MachineSpec
from sandfleet.devstack.node.volumes import Mount, link_into, locate
from sandfleet.devstack.node.workspace import SYSTEM_PATH, Host, Launch, Workspace
from sandfleet.envd.pod import (
    HOME_VARIABLE,
    OWN_LOOPBACK_VARIABLE,
    POD_UID_VARIABLE,
    SNAPSHOT_SCOPE_VARIABLE,
    VOLUMES_VARIABLE,
)
from sandfleet.envd.snapshots import Scope
from sandfleet.kube import Json
from sandfleet.resources.names import SANDBOX_ID_LABEL

# Root's bubblewrap would leave a sandbox the power to remount the machine's files, or to set its clock.
CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "SETGID", "SETUID")
AS_CONTAINER_ROOT = [
    "--cap-drop",
    "ALL",
    *(word for name in CAPABILITIES for word in ("--cap-add", f"CAP_{name}")),
]
NO_SNAPSHOTS = "this machine gives sandboxes no files of their own; `sandfleet dev up` warns of the cause"


def is_sandbox(pod: Json) -> bool:
    return SANDBOX_ID_LABEL in pod["metadata"].get("labels", ())


def has_own_network(pod: Json) -> bool:
    """Only through an agent can the gateway reach the ports of such a network."""
    names = {entry["name"] for each in pod["spec"]["containers"] for entry in each.get("env", ())}
    return POD_UID_VARIABLE in names and not pod["spec"].get("hostNetwork")


class SandboxWorkspace(Workspace):
    def __init__(self, host: Host, pod: Json, ip: str) -> None:
        super().__init__(host, pod)
        self._installs = self._root / "installs"
        self._has_environment = False
        # A Pod that has already run with another $HOME keeps it, since its files are there.
        self._home_mark = self._root / "at-user-home"
        if host.has_namespaces and not self._root.exists():
            self._root.mkdir(parents=True)
            self._home_mark.touch()
        containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
        paths = [mount["mountPath"] for each in containers for mount in each.get("volumeMounts", ())]
        self._volume_paths = [path.strip("/") for path in paths]
        paths += [each["workingDir"] for each in containers if each.get("workingDir")]
        is_firewalled = has_firewall(pod) and has_own_network(pod) and not host.no_firewall
        spec = MachineSpec(
            directory=self._root,
            base=host.base_layer,
            stack_directory=host.stack_directory,
            hostname=self._hostname,
            ip=ip if has_own_network(pod) else None,
            pasta=host.pasta,
            mount_points=[destination(Path(os.path.normpath("/" + path.lstrip("/")))) for path in paths],
            firewall_state=FirewallWorkspace.memory(host, pod) if is_firewalled else None,
        )
        self._machine = Machine(spec)
        if is_firewalled:
            self.firewall = FirewallWorkspace(host, pod, self._machine)
            self.volumes = self.firewall.volumes

    @property
    def overlaid(self) -> list[Path]:
        return self._machine.namespaces.overlaid if self._machine.namespaces else []

    async def start(self) -> None:
        if not self._has_environment:
            make_environment(self._installs)
            self._has_environment = True
        if self._host.has_namespaces:
            await self._machine.start()
        if self.firewall and not self._machine.is_confined:
            raise OSError("the Pod's network is new, and its firewall has not started yet")

    async def until_lost(self) -> None:
        await (self._machine.until_lost() if self._machine.namespaces else super().until_lost())

    def link(self, mounts: Sequence[Mount]) -> None:
        super().link(self._pods_own(mounts))

    async def stop(self) -> None:
        await self._machine.stop()

    async def new_socket(self) -> socket.socket:
        if namespaces := self._machine.namespaces:
            return await namespaces.new_socket(socket.AF_INET)
        return await super().new_socket()

    def prepare(
        self, command: list[str], variables: Mapping[str, str], working_dir: str, mounts: Sequence[Mount] = ()
    ) -> Launch:
        launch = super().prepare(command, variables, working_dir, mounts)
        if POD_UID_VARIABLE not in variables:
            return launch
        scope = Scope(refusal=NO_SNAPSHOTS)
        if self._machine.namespaces:
            scope = self._snapshot_scope(variables, mounts)
            wanted = Path(os.path.normpath("/" + working_dir.lstrip("/")))
            if working_dir and launch.directory == self._private(wanted):
                scope["scratch"][str(wanted)] = str(wanted)
        return replace(launch, env={**launch.env, SNAPSHOT_SCOPE_VARIABLE: orjson.dumps(scope).decode()})

    def _snapshot_scope(self, variables: Mapping[str, str], mounts: Sequence[Mount]) -> Scope:
        """In place of the pod keeper's, for which all of the machine's files would be the image."""
        of_pod = orjson.loads(variables.get(SNAPSHOT_SCOPE_VARIABLE, "{}")).get("scratch", ())
        empty_dirs = [
            mount.path
            for mount in mounts
            if mount.source.is_relative_to(self.scratch_volumes) and not mount.read_only
        ]
        scratch = {str(path): str(path) for path in ("/", TMP, *of_pod, *empty_dirs)}
        scratch["installs"] = str(self._prefix)
        if self._home_mounts(mounts):
            scratch[str(USER_HOME)] = str(USER_HOME)
        else:
            scratch["$HOME"] = str(self._home)
        # Both homes have links to the volumes, which name this Pod.
        links = [self._home / path for path in self._volume_paths]
        links += [USER_HOME / path for path in self._volume_paths if not USER_HOME.is_relative_to(f"/{path}")]
        return Scope(
            scratch=scratch,
            overlays={str(path): str(below(self._machine.upper_layers, path)) for path in self.overlaid},
            ignored=[*POD_FILES, *map(str, links), *(str(self._prefix / name) for name in NODE_FILES)],
            processes="all",
            restoredNote="/.sandfleet-restored",
        )

    @property
    def _prefix(self) -> Path:
        """Where the sandbox sees its installs. Scripts name it, so in a fork it must be the same."""
        return self._host.stack_directory / "installs" if self._machine.namespaces else self._installs

    @property
    def _is_at_user_home(self) -> bool:
        return self._host.has_namespaces and self._home_mark.exists()

    def _home_mounts(self, mounts: Sequence[Mount]) -> list[Mount]:
        return (
            [Mount(self._home, USER_HOME)] if self._is_at_user_home and not locate(USER_HOME, mounts) else []
        )

    def _variables(self, variables: Mapping[str, str], mounts: Sequence[Mount]) -> dict[str, str]:
        ours = {"NPM_CONFIG_PREFIX": str(self._prefix)}
        if libraries := os.environ.get("LD_LIBRARY_PATH"):
            ours["LD_LIBRARY_PATH"] = libraries
        if self._machine.namespaces:
            ours |= {"USER": USER, "LOGNAME": USER, **self._machine.variables()}
        else:
            ours[OWN_LOOPBACK_VARIABLE] = "false"
        if self._home_mounts(mounts):
            ours["HOME"] = str(USER_HOME)
        elif self._is_at_user_home and POD_UID_VARIABLE in variables and "HOME" not in variables:
            # The container's command finds that volume at $HOME/home/user. The agent's user lives in it.
            ours[HOME_VARIABLE] = str(USER_HOME)
            self._link_into_home_volume(self._pods_own(mounts))
        env = super()._variables({**ours, **variables}, mounts)
        if not self._machine.namespaces:
            env.pop(VOLUMES_VARIABLE, None)  # Those paths would be the machine's own.
        user_programs = Path(env.get(HOME_VARIABLE, env["HOME"]), ".local", "bin")
        path = (self._prefix / "bin", user_programs, self._host.sandbox_programs)
        return env | {"PATH": ":".join([*map(str, path), variables.get("PATH", SYSTEM_PATH)])}

    def _pods_own(self, mounts: Sequence[Mount]) -> list[Mount]:
        """The firewall's are always at their paths, and need no link in the user's home."""
        return [mount for mount in mounts if mount.source not in self.volumes.values()]

    def _link_into_home_volume(self, mounts: Sequence[Mount]) -> None:
        home = locate(USER_HOME, mounts)
        assert home
        home.mkdir(parents=True, exist_ok=True)
        outer = [mount for index, mount in enumerate(mounts) if not locate(mount.path, mounts[:index])]
        link_into(home, [mount for mount in outer if not USER_HOME.is_relative_to(mount.path)])

    def _places(self, path: Path, mounts: Sequence[Mount]) -> list[Path]:
        places = super()._places(
            path, [Mount(self._installs, self._prefix), *self._home_mounts(mounts), *mounts]
        )
        return [*places, below(self._machine.root, path)] if path.is_absolute() else places

    def _working_directory(self, wanted: Path, mounts: Sequence[Mount]) -> Path:
        return super()._working_directory(wanted, [*self._home_mounts(mounts), *mounts])

    def _jail(self, directory: Path, working_dir: Path | None, mounts: Sequence[Mount]) -> list[str]:
        home = self._home_mounts(mounts)
        jail = super()._jail(directory, working_dir or (USER_HOME if home else None), mounts)
        if not (namespaces := self._machine.namespaces):
            return [*jail, *AS_CONTAINER_ROOT] if jail and os.geteuid() == 0 else jail
        as_user = ["--unshare-user", "--uid", str(USER_ID), "--gid", str(USER_ID), "--cap-drop", "ALL"]
        return [*namespaces.enter, *jail, *as_user]

    def _own_mounts(self, mounts: Sequence[Mount]) -> list[Mount]:
        programs = self._host.sandbox_programs
        own = [*super()._own_mounts(mounts), Mount(programs, programs, read_only=True)]
        if self._machine.namespaces:
            own.append(Mount(self._installs, self._prefix))
            # Or it could put a link in place of a directory, and have the link's target at its next start.
            own += [Mount(self._root, self._root, read_only=True), Mount(self._home, self._home)]
        if node := node_programs(self._host.node).get("node"):  # It may be in a directory that is covered.
            prefix = node.parents[1]
            if any(prefix.is_relative_to(covered) for covered in (USER_HOME, *self._host.hidden)):
                own.append(Mount(prefix, prefix, read_only=True))
        return [*own, *self._home_mounts(mounts)]

    def _writable_root(self) -> WritableRoot | None:
        return WritableRoot(self._machine.root, self.overlaid) if self._machine.namespaces else None
