"""Members behind a connector. The stack runs the real program, as a part of its own and not as a Pod."""

import base64
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandfleet.devstack import bootstrap
from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.credentials import Context, write_kubeconfig
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.parts import Part
from sandfleet.devstack.processes import inherited_env
from sandfleet.devstack.services import CONNECTOR_SERVER, NO_DRAIN, link_address, proxy_address
from sandfleet.devstack.state import HUB, State, write_private
from sandfleet.kube import Conflict, Kube, NotFound, Resource
from sandfleet.kube.resource import SERVICE_ACCOUNTS
from sandfleet.resources import registration
from sandfleet.resources.keys.service_accounts import account_name
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.resources.registration.connector_objects import Connector
from sandfleet.resources.registration.contexts import cluster_id

QUOTAS = Resource("", "v1", "resourcequotas")
NO_PODS = "no-connector-pods"
TOKEN_SECONDS = 365 * 86400


def connector_part(directory: Path, state: State, member: str, name: str) -> Part:
    hub, cluster = Cluster(directory, state, HUB), Cluster(directory, state, member)
    files = cluster.home / "connector"
    env = {
        "SANDFLEET_INSTANCE": name,
        "SANDFLEET_HEALTH_ADDRESS": state.address(name),
        "SANDFLEET_HUB": link_address(state),
        "SANDFLEET_CREDENTIALS_DIR": str(files),
        "SANDFLEET_KUBECONFIG": str(files / "kubeconfig"),
        "SANDFLEET_API_SERVER": "true",
    }
    return Part(
        name=name,
        command=[sys.executable, "-P", "-m", "sandfleet.connector"],
        env={**inherited_env(), "PYTHONUNBUFFERED": "1", **env, **NO_DRAIN},
        port=state.port(name),
        before_start=lambda: _write_files(hub, cluster, files),
    )


def enrol(directory: Path, state: State, member: str) -> None:
    """Registers the member again, with a connector that also carries the calls to its API server."""
    hub, cluster = Cluster(directory, state, HUB), Cluster(directory, state, member)
    request = replace(
        bootstrap.registration_of(cluster),
        connector=link_address(state),
        connector_proxy=proxy_address(state),
        connector_image="sandfleet",
    )

    async def step(kube: Kube) -> None:
        async with await Kube.connect(str(cluster.kubeconfig)) as there:
            # The Deployment's Pods would share the machine's network, and listen on all of its addresses.
            meta = {"namespace": SYSTEM_NAMESPACE, "name": NO_PODS}
            with suppress(Conflict):
                await there.create(QUOTAS, {"metadata": meta, "spec": {"hard": {"pods": "0"}}})
        # By which `doctor` takes it to be deployed.
        meta = {"namespace": SYSTEM_NAMESPACE, "name": account_name(CONNECTOR_SERVER)}
        with suppress(Conflict):
            await kube.create(SERVICE_ACCOUNTS, {"metadata": meta})
        await registration.register(kube, request)

    bootstrap.in_hub(hub, step, f"giving {member} a connector")


def withdraw(directory: Path, state: State, member: str) -> None:
    """Registers the member again, to be dialled directly. `state` no longer has its connector."""
    hub, cluster = Cluster(directory, state, HUB), Cluster(directory, state, member)

    async def step(kube: Kube) -> None:
        await registration.register(kube, replace(bootstrap.registration_of(cluster), no_connector=True))
        if not state.connectors:
            with suppress(NotFound):
                path = SERVICE_ACCOUNTS.path(SYSTEM_NAMESPACE, account_name(CONNECTOR_SERVER))
                await kube.call("DELETE", path)

    bootstrap.in_hub(hub, step, f"removing the connector of {member}")


def _write_files(hub: Cluster, member: Cluster, files: Path) -> None:
    """What a kubelet would give its Pod: the files of its Secret, and a token of its own account."""

    async def step(kube: Kube) -> None:
        objects = Connector(member.name, await cluster_id(kube))
        async with await Kube.connect(str(member.kubeconfig)) as there:
            if not (secret := await objects.secret.read(there)):
                raise StackError(f"{member.name} has lost the {objects.secret} of its connector")
            path = f"{SERVICE_ACCOUNTS.path(SYSTEM_NAMESPACE, objects.service_account.name)}/token"
            issued = await there.call("POST", path, {"spec": {"expirationSeconds": TOKEN_SECONDS}})
        files.mkdir(mode=0o700, exist_ok=True)
        for name, data in secret["data"].items():
            write_private(files / name, base64.b64decode(data).decode())
        context = Context(member.url, member.certificate, issued["status"]["token"])
        write_kubeconfig(files / "kubeconfig", {member.name: context})

    bootstrap.in_hub(hub, step, f"reading the credentials of {member.name}'s connector")
