"""Brings up a stack, overlapping the slow steps. Each step keeps what an earlier start has left."""

import ctypes
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from sandfleet.devstack import bootstrap, connectors, e2b, programs
from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.credentials import Context, create_credentials, write_kubeconfig
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.nats_server import nats_part, nats_pid_path, nats_url, tenants_path, write_nats_config
from sandfleet.devstack.parts import Part, wait_until_ready
from sandfleet.devstack.postgres import postgres_part, prepare_postgres
from sandfleet.devstack.processes import ProcessTable
from sandfleet.devstack.services import (
    CLAIMER,
    CLUSTER_SYNCHRO,
    CONNECTOR_SERVER,
    CONSOLE,
    KUBELET_API,
    POD_KEEPER,
    REFLECTOR,
    SNAPSHOT_KEEPER,
    TEMPLATE_BUILDER,
    WATCHER,
    WEBHOOK,
    connector_name,
    console_address,
    gateway_address,
    patience_seconds,
    service_kubeconfig,
    service_part,
)
from sandfleet.devstack.state import HUB, State, link_program, read_env, write_private
from sandfleet.runtime.discovery import load_service, load_sidecar, service_names, sidecar_names
from sandfleet.runtime.service import Service, Sidecar


def launch(
    directory: Path,
    state: State,
    chosen: Sequence[str] | None,
    progress: programs.Progress,
    *,
    postgres: bool,
    pools: Sequence[str],
    behind_connectors: Sequence[str],
) -> None:
    """Without `chosen`, it starts every service that is of use on the stack's node."""
    processes, has_run = ProcessTable(directory), state.has_run
    # The simulated node has no files to save, and runs no commands.
    unused = [SNAPSHOT_KEEPER, TEMPLATE_BUILDER] if chosen is None and state.node != "process" else []
    if chosen is None and len(state.clusters) == 1:
        unused += [WEBHOOK, KUBELET_API, CONNECTOR_SERVER]
    known = [name for name in service_names() if name not in unused]
    on_demand = [CONNECTOR_SERVER, *([] if state.has_console else [CONSOLE])]
    wanted = [name for name in known if name not in on_demand] if chosen is None else list(chosen)
    if behind_connectors and CONNECTOR_SERVER not in wanted:
        wanted.append(CONNECTOR_SERVER)

    def spawn(parts: list[Part]) -> list[Part]:
        for part in parts:
            part.spawn(processes)
        return parts

    state.programs = programs.find_programs(_packages(state), processes.log_path("fetch"), progress)
    if state.node == "process":
        state.programs |= programs_for_sandboxes(processes.log_path("fetch"), progress)
    link_program(directory, state, "kubectl")
    tokens = create_credentials(directory, state, service_names(), sidecar_names())
    clusters = [Cluster(directory, state, name) for name in state.clusters]
    hub, *members = clusters
    state.hub_resources = bootstrap.INDEXED_IN_HUB if members else ""

    progress(
        f"Starting Kubernetes ({', '.join(state.clusters)}){'' if state.external_nats_url else ' and NATS'}"
    )
    wait_until_ready(spawn([cluster.etcd() for cluster in clusters]), processes)
    servers = spawn([cluster.apiserver() for cluster in clusters])
    if postgres:
        progress("Starting PostgreSQL")
        prepare_postgres(directory, state, progress)
        servers += spawn([postgres_part(directory, state)])
    services = _load_services(known, wanted, progress)
    sidecars = _load_sidecars(progress)
    for name, service in services.items():
        state.modules[name] = service.module
        if service.cluster_rules() or service.system_rules():
            context = Context(hub.url, hub.certificate, tokens[name])
            write_kubeconfig(service_kubeconfig(directory, name), {HUB: context})
    if not state.external_nats_url:
        write_nats_config(directory, state, services | sidecars)
        servers += spawn([nats_part(directory, state)])
    wait_until_ready(servers, processes)
    if has_run:
        state.save(directory)  # The hub is about to learn of any new member, so a failed start must keep it.

    # Before the controller manager starts: its garbage collector looks for new kinds only every 30 s.
    bootstrap.install(clusters, services, state.hub_resources, on_demand)
    if has_run and WEBHOOK not in wanted:
        bootstrap.remove_webhooks(hub)
    progress(f"Starting the {state.node} node{''.join(f', {name}' for name in wanted)}")
    controllers = spawn([part for cluster in clusters for part in cluster.stages()[-1]])
    ours = spawn(
        [service_part(directory, state, name, name, {}) for name in wanted if name != TEMPLATE_BUILDER]
    )
    if TEMPLATE_BUILDER in wanted:
        wait_until_ready([hub.node()], processes)  # It finds out whether templates can have the firewall.
        ours += spawn([service_part(directory, state, TEMPLATE_BUILDER, TEMPLATE_BUILDER, {})])
    wait_until_ready(controllers, processes)
    for warning in hub.node_warnings.read_text().splitlines() if state.node == "process" else ():
        progress(f"Warning: {warning}")
    bootstrap.wait_until_pods_are_admitted(clusters)
    key = read_env(directory).get("E2B_API_KEY") if (directory / "env").exists() else None
    e2b_variables = e2b.install(hub, state, key, pools, progress)
    members = bootstrap.unregistered(hub, members)
    if members:
        progress(f"Registering {', '.join(member.name for member in members)}")
        bootstrap.register_members(hub, members)
    for name in sorted({*state.connectors} - {*behind_connectors}):
        progress(f"No longer behind a connector: {name}")
        state.connectors.remove(name)
        connectors.withdraw(directory, state, name)
    for name in dict.fromkeys(behind_connectors):
        if name not in state.connectors or name in (member.name for member in members):
            progress(f"Putting {name} behind a connector")
            connectors.enrol(directory, state, name)
            state.connectors = sorted({*state.connectors, name})
            if has_run:
                state.save(directory)  # So that a later start can take it back, if this one fails.
        ours += spawn([connectors.connector_part(directory, state, name, connector_name(name))])
    for note in wait_until_ready(ours, processes, patience_seconds=patience_seconds(state, processes)):
        progress(f"Not ready yet: {note}")
    if members and {CLUSTER_SYNCHRO, WATCHER} <= set(wanted):
        bootstrap.wait_until_members_are_synced(hub, members)
        if REFLECTOR in wanted:
            bootstrap.wait_until_members_take_pods(hub, members)
    if has_run and {WATCHER, POD_KEEPER, CLAIMER} <= set(wanted) and not hub.no_firewall:
        bootstrap.wait_until_firewalled_sandboxes_are_back(clusters)
    _write_env(directory, state, sidecars, e2b_variables)


def _packages(state: State) -> list[programs.Package]:
    packages = [programs.KUBERNETES, programs.KUBECTL, programs.ETCD]
    if not state.external_nats_url:
        packages.append(programs.NATS)
    if state.node == "process":
        packages.append(programs.BUBBLEWRAP)
    return packages


def programs_for_sandboxes(log: Path, progress: programs.Progress) -> dict[str, str]:
    """conda-forge lacks them for some machines, where the stack is still of use."""
    found: dict[str, str] = {}
    for package in (programs.PASST, programs.NODEJS):
        try:
            found |= programs.find_programs([package], log, progress)
        except StackError:
            progress(f"Warning: Sandboxes have to do without {package.name}. {log} says why.")
    try:
        ctypes.CDLL("libnftables.so.1")
    except OSError:
        try:
            found["nftables"] = str(programs.find_libraries(programs.NFTABLES, log, progress))
        except StackError:
            progress(f"Warning: libnftables is not installed, and could not be fetched. {log} says why.")
    return found


def _load_services(
    known: Sequence[str], wanted: Sequence[str], progress: programs.Progress
) -> dict[str, Service]:
    """All that are known, so that any can be started later. Only a wanted one has to load."""
    services = {}
    for name in known:
        try:
            services[name] = load_service(name)
        except Exception as error:
            problem = f"the service {name} cannot be loaded: {type(error).__name__}: {error}"
            if name in wanted:
                raise StackError(problem) from error
            progress(f"Left out, because {problem}")
    return services


def _load_sidecars(progress: programs.Progress) -> dict[str, Service]:
    """Those that use NATS. The stack starts none of them, so it can do without any."""
    sidecars: dict[str, Service] = {}
    for name in sidecar_names():
        try:
            if isinstance(sidecar := load_sidecar(name), Sidecar):
                sidecars[name] = sidecar
        except Exception as error:
            progress(
                f"Left out, because the sidecar {name} cannot be loaded: {type(error).__name__}: {error}"
            )
    return sidecars


def _write_env(directory: Path, state: State, sidecars: Iterable[str], more: dict[str, str]) -> None:
    variables = {
        "KUBECONFIG": str(directory / "kubeconfig"),
        "NATS_URL": nats_url(state),
        **{f"{name.upper().replace('-', '_')}_NATS_URL": nats_url(state, name) for name in sidecars},
        "SANDFLEET_GATEWAY_URL": f"http://{gateway_address(state)}",
        "SANDFLEET_CONSOLE_URL": f"http://{console_address(state)}",
        "PATH": os.pathsep.join([str(directory / "bin"), *os.get_exec_path()]),
        **more,
    }
    if not state.external_nats_url:
        variables["SANDFLEET_TENANTS_FILE"] = str(tenants_path(directory))
        variables["SANDFLEET_NATS_PID_FILE"] = str(nats_pid_path(directory))
    lines = [f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()]
    write_private(directory / "env", "".join(lines))
