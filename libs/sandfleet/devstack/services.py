"""Sandfleet's own services as parts of a stack."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.host_ports import HOST_ADDRESS
from sandfleet.devstack.nats_server import NATS, nats_url
from sandfleet.devstack.parts import Part
from sandfleet.devstack.postgres import POSTGRES, postgres_url
from sandfleet.devstack.processes import ProcessTable, inherited_env
from sandfleet.devstack.state import HUB, State

WATCHER = "watcher"
POD_KEEPER = "pod-keeper"
CLAIMER = "claimer"
SNAPSHOT_KEEPER = "snapshot-keeper"
TEMPLATE_BUILDER = "template-builder"
GATEWAY = "gateway"
E2B_API = "e2b-api"
CONSOLE = "console"
CLUSTER_SYNCHRO = "cluster-synchro"
CONNECTOR_SERVER = "connector-server"
SEARCH = "search"
REFLECTOR = "reflector"
WEBHOOK = "webhook"
KUBELET_API = "kubelet-api"
# The opened host ports, and other machines. Not link-local addresses, such as that of a cloud's metadata.
ALLOWED_RANGES = (
    *(f"{HOST_ADDRESS}/32", "10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"),
    *("198.18.0.0/15", "2000::/3", "fc00::/7"),
)
NO_DRAIN = {"SANDFLEET_DRAIN_DELAY_SECONDS": "0", "SANDFLEET_DRAIN_SECONDS": "0"}
PATIENCE_WITHOUT_ESSENTIALS_SECONDS = 2
PATIENCE_WITHOUT_A_SERVICE_SECONDS = 10


def service_of(state: State, name: str) -> str | None:
    """The service that a process of this name runs: `claimer` for both `claimer` and `claimer-2`."""
    service = re.sub(r"-[1-9][0-9]{0,2}\Z", "", name)
    return service if service in state.modules else None


def connector_name(member: str) -> str:
    return f"{member}-connector"


def member_behind(state: State, name: str) -> str | None:
    """The member whose connector has this name: `member-1` for `member-1-connector-2` too."""
    found = re.fullmatch(r"(.+)-connector(?:-[1-9][0-9]{0,2})?", name)
    return found[1] if found and found[1] in state.connectors else None


def services_in_use(state: State) -> list[str]:
    """Less those that it can start, but does only for a connector or when asked."""
    is_used = {CONNECTOR_SERVER: bool(state.connectors), CONSOLE: state.has_console}
    return [name for name in state.modules if is_used.get(name, True)]


def service_kubeconfig(directory: Path, service: str) -> Path:
    """Exists only for a service that declares rights in Kubernetes."""
    return directory / "config" / f"{service}.kubeconfig"


def gateway_address(state: State, name: str = GATEWAY) -> str:
    return state.address(f"{name}/traffic")


def e2b_api_address(state: State, name: str = E2B_API) -> str:
    return state.address(f"{name}/traffic")


def console_address(state: State, name: str = CONSOLE) -> str:
    return state.address(f"{name}/traffic")


def link_address(state: State, name: str = CONNECTOR_SERVER) -> str:
    return state.address(f"{name}/links")


def proxy_address(state: State, name: str = CONNECTOR_SERVER) -> str:
    return state.address(f"{name}/traffic")


def preview_domain(state: State) -> str:
    """Browsers and curl take any name under localhost for this machine."""
    return f"localhost:{state.port(f'{GATEWAY}/traffic')}"


def search_address(state: State, name: str = SEARCH) -> str:
    return state.address(f"{name}/traffic")


def search_certificate(directory: Path) -> Path:
    return directory / "config" / "search.crt"


def search_key(directory: Path) -> Path:
    return directory / "config" / "search.key"


def database_url(directory: Path, state: State) -> str:
    return postgres_url(state) if state.postgres_password else f"sqlite:///{directory}/inventory/inventory.db"


def service_part(directory: Path, state: State, service: str, name: str, settings: Mapping[str, str]) -> Part:
    env = {
        "SANDFLEET_INSTANCE": name,
        "SANDFLEET_NATS_URL": nats_url(state, service),
        "SANDFLEET_HEALTH_ADDRESS": state.address(name),
    }
    if (kubeconfig := service_kubeconfig(directory, service)).exists():
        env["SANDFLEET_KUBECONFIG"] = str(kubeconfig)
    if service in (CLAIMER, GATEWAY, SNAPSHOT_KEEPER, CONNECTOR_SERVER):
        env["SANDFLEET_SIGNING_KEYS"] = state.signing_keys
    if service in (CLAIMER, GATEWAY, SNAPSHOT_KEEPER) and CONNECTOR_SERVER in state.modules:
        env["SANDFLEET_CONNECTOR_SERVER"] = proxy_address(state)
    if service == CONNECTOR_SERVER:
        env["SANDFLEET_LISTEN"] = link_address(state, name)
        env["SANDFLEET_PROXY_LISTEN"] = proxy_address(state, name)
        env |= NO_DRAIN
    if service == SNAPSHOT_KEEPER:
        env["SANDFLEET_SNAPSHOT_STORE"] = str(directory / "snapshots")
    if service == POD_KEEPER:
        env["SANDFLEET_AGENT_IMAGE"] = "sandfleet-sandbox"  # The stack's nodes ignore images.
        env["SANDFLEET_OPEN_CLUSTERS"] = ",".join(state.clusters)  # No NetworkPolicy is enforced here.
        env["SANDFLEET_GATEWAY_RANGES"] = "127.0.0.0/8"
        env["SANDFLEET_ALLOWED_RANGES"] = ",".join(ALLOWED_RANGES)
    if service == TEMPLATE_BUILDER and Cluster(directory, state, HUB).no_firewall:
        env["SANDFLEET_FIREWALL"] = "false"
    if service == CLAIMER:
        env["SANDFLEET_DOMAIN"] = preview_domain(state)
        env["SANDFLEET_GATEWAY_URL"] = f"http://{gateway_address(state)}"
    if service == GATEWAY:
        env["SANDFLEET_LISTEN"] = gateway_address(state, name)
        env["SANDFLEET_DRAIN_DELAY_SECONDS"] = "0"  # There is no load balancer to wait for.
    if service == E2B_API:
        env["SANDFLEET_LISTEN"] = e2b_api_address(state, name)
        env["SANDFLEET_DOMAIN"] = preview_domain(state)
    if service == CONSOLE:
        env["SANDFLEET_LISTEN"] = console_address(state, name)
        env["SANDFLEET_SEARCH_URL"] = f"https://{search_address(state)}"
        env["SANDFLEET_SEARCH_CERT_FILE"] = str(search_certificate(directory))
    if service in (CLUSTER_SYNCHRO, SEARCH):
        env["SANDFLEET_DATABASE_URL"] = database_url(directory, state)
    if service == CLUSTER_SYNCHRO and state.hub_resources:
        env["SANDFLEET_HUB_RESOURCES"] = state.hub_resources
    if service == SEARCH:
        env["SANDFLEET_LISTEN"] = search_address(state, name)
        env["SANDFLEET_TLS_CERT_FILE"] = str(search_certificate(directory))
        env["SANDFLEET_TLS_KEY_FILE"] = str(search_key(directory))
    if service == WEBHOOK:
        env["SANDFLEET_LISTEN"] = state.address(f"{name}/traffic")
        env["SANDFLEET_WEBHOOK_URL"] = f"https://{state.address(f'{WEBHOOK}/traffic')}"
        env["SANDFLEET_PROXY_IMAGE"] = "sandfleet"
    if service == KUBELET_API:
        env["SANDFLEET_LISTEN"] = state.address(f"{name}/traffic")
    return Part(
        name=name,
        command=[sys.executable, "-P", "-m", state.modules[service]],
        env={**inherited_env(), "PYTHONUNBUFFERED": "1", **env, **state.settings, **settings},
        port=state.port(name),
    )


def patience_seconds(state: State, processes: ProcessTable) -> float | None:
    """How long a service may stay unready before that is put down to a part that does not run.

    None if everything runs, so that nothing excuses it.
    """
    working = {
        service_of(state, name) or name
        for name in processes.running()
        if (process := processes.find(name)) and not process.frozen
    }
    if state.external_nats_url:
        working.add(NATS)
    if not state.postgres_password:
        working.add(POSTGRES)
    if not working >= {NATS, POSTGRES, WATCHER, f"{HUB}-etcd", f"{HUB}-apiserver"}:
        return PATIENCE_WITHOUT_ESSENTIALS_SECONDS
    # Any service may own a stream that another waits for.
    return None if working >= {*services_in_use(state)} else PATIENCE_WITHOUT_A_SERVICE_SECONDS
