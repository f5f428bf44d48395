"""Finds out what this machine lets a sandbox have, by starting one."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import IPv4Address
from pathlib import Path

from sandfleet.devstack.node.child import Child
from sandfleet.devstack.node.sandbox import base_layer, firewall
from sandfleet.devstack.node.sandbox.installs import pip_location, write_programs
from sandfleet.devstack.node.sandbox.namespaces import last_line
from sandfleet.devstack.node.sandbox.workspace import SandboxWorkspace
from sandfleet.devstack.node.workspace import Host, Workspace
from sandfleet.egress.pod import CONTAINER as FIREWALL
from sandfleet.envd.pod import POD_UID_VARIABLE
from sandfleet.kube import Json

POD: Json = {
    "metadata": {"uid": "trial", "name": "trial", "namespace": "node"},
    "spec": {"containers": [{"env": [{"name": POD_UID_VARIABLE}]}]},
}
FIREWALLED_POD = POD | {"spec": {**POD["spec"], "initContainers": [{"name": FIREWALL}]}}
NO_NAMESPACES = (
    "Sandboxes have no network, writable root or user of their own here. They run as you, share this "
    "machine's ports and reach its servers, and have neither root nor sudo. pip and npm still install into "
    "each sandbox."
)
NO_JAIL = "They can also change your files."
NO_WAY_OUT = "Sandboxes cannot reach other machines, only the ports that --host-port opens."
NO_OVERLAYS = (
    "Sandboxes can add files to /opt and /usr/local/bin, but the rest of /usr is read-only. Overlays need "
    "Linux 5.11, and the stack's directory on a local disk."
)
NO_FIREWALL = "Sandboxes have no firewall, so network rules and secrets are refused."
NO_PIP = "Sandboxes have no pip. Install it into the Python that runs Sandfleet."


async def prepare_for_sandboxes(host: Host) -> list[str]:
    """Turns off in `host` what does not work, and returns what sandboxes therefore lack."""
    missing = [] if pip_location() else [NO_PIP]
    if host.bwrap:
        base_layer.build(host.base_layer)
        missing += await _try_namespaces(host)
    else:
        missing.append(f"{NO_NAMESPACES} {NO_JAIL} The cause: {host.bwrap_problem}")
    if cause := await _firewall_problem(host):
        host.no_firewall = cause
        missing.append(f"{NO_FIREWALL} The cause: {cause}")
    write_programs(host.sandbox_programs, host.node, has_root=host.has_namespaces)
    return missing


async def _try_namespaces(host: Host) -> list[str]:
    host.has_namespaces = True
    host.sandbox_programs.mkdir(exist_ok=True)
    cause = "pasta could not be fetched"
    if host.pasta:
        try:
            return await _run_sandbox(host)
        except OSError as error:
            host.pasta, cause = "", str(error)
    try:
        return [*await _run_sandbox(host), f"{NO_WAY_OUT} The cause: {cause}"]
    except OSError as error:
        host.has_namespaces = False
        return [f"{NO_NAMESPACES} The cause: {error}"]


async def _run_sandbox(host: Host) -> list[str]:
    async with _trial_pod(host, POD) as workspace:
        await _run(workspace, ["unshare", "--map-root-user", "true"])
        return [] if any(path.is_relative_to(Path("/usr")) for path in workspace.overlaid) else [NO_OVERLAYS]


async def _firewall_problem(host: Host) -> str:
    if not host.has_namespaces:
        return "this machine gives sandboxes no network of their own"
    try:
        async with _trial_pod(host, FIREWALLED_POD) as workspace:
            assert workspace.firewall
            await _run(workspace.firewall, [*firewall.COMMAND, "--check"])
    except OSError as error:
        return str(error)
    return ""


@asynccontextmanager
async def _trial_pod(host: Host, pod: Json) -> AsyncIterator[SandboxWorkspace]:
    workspace = SandboxWorkspace(host, pod, _own_address())
    try:
        yield workspace
    finally:
        await workspace.stop()
        workspace.remove()


async def _run(workspace: Workspace, command: list[str]) -> None:
    log = workspace.log_path("main")
    try:
        await workspace.start()
        if await (await Child.start(workspace.prepare(command, {}, ""), log)).wait():
            raise OSError("the sandbox ended with an error")
    except OSError as error:
        raise OSError(last_line(log.read_bytes()) if log.exists() else error) from error
    finally:
        log.unlink(missing_ok=True)


def _own_address() -> str:
    """The node listens there, and other nodes may be starting too. Their Pods' addresses are all higher."""
    return str(IPv4Address("127.1.0.0") + os.getpid() % (63 * 2**16))
