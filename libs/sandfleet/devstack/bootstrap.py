"""What a new cluster is given: our CRDs and namespace, a StorageClass, rights, and its registration."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sandfleet.devstack.cluster import KUBELET_CLIENT, Cluster
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.node.provisioner import DEFAULT_CLASS
from sandfleet.devstack.services import CONNECTOR_SERVER, WATCHER
from sandfleet.egress.pod import CONTAINER as FIREWALL
from sandfleet.kube import HUB, Json, Kube, KubeError, Resource
from sandfleet.kube.resource import (
    ADMISSION_POLICIES,
    ADMISSION_POLICY_BINDINGS,
    NAMESPACES,
    NODES,
    PODS,
    SERVICE_ACCOUNTS,
    STORAGE_CLASSES,
)
from sandfleet.resources import registration
from sandfleet.resources.conditions import is_true
from sandfleet.resources.fleet.connector import ensure_server_credential
from sandfleet.resources.fleet.offloading import node_name
from sandfleet.resources.installation.install import InstallError, install_crds
from sandfleet.resources.installation.removal_policy import removal_policy_objects
from sandfleet.resources.installation.secret_policy import policy_objects
from sandfleet.resources.installation.webhooks import remove_configuration
from sandfleet.resources.keys.console import ensure_signing_key
from sandfleet.resources.keys.generated import NATS_TENANTS, TENANTS_FILE, change_secret
from sandfleet.resources.keys.secret_access import secrets_role_name
from sandfleet.resources.keys.service_accounts import account_name
from sandfleet.resources.names import PEDIA_CLUSTERS, SANDBOXES, SYSTEM_NAMESPACE
from sandfleet.resources.schemas.cluster_models import parse_resource_list
from sandfleet.runtime.service import Service

RBAC_GROUP = "rbac.authorization.k8s.io"
INDEXED_RESOURCES = f"{registration.DEFAULT_RESOURCES},secrets,*.agents.kruise.io"
# Without Secrets, so that the watcher reads them by offloaded namespace, as it does in the chart.
INDEXED_IN_HUB = f"{registration.DEFAULT_RESOURCES},*.agents.kruise.io"
STEP_SECONDS = 60
SYNC_SECONDS = 120
FIREWALL_SECONDS = 20
POLL_SECONDS = 0.05


def rbac_objects(service: Service) -> list[Json]:
    name = account_name(service.name)
    objects: list[Json] = []
    for kind, scope, rules in (
        ("ClusterRole", {}, service.cluster_rules()),
        ("Role", {"namespace": SYSTEM_NAMESPACE}, service.system_rules()),
    ):
        if rules:
            objects += _bound_role(kind, {"name": name, **scope}, rules, account=name)
    if rules := service.secret_rules():
        metadata = {"name": secrets_role_name(service.name)}
        objects.append(_bound_role("ClusterRole", metadata, rules, account=name)[0])
    for role in service.system_roles():
        _, binding = _bound_role("Role", {"name": role, "namespace": SYSTEM_NAMESPACE}, [], account=name)
        metadata = {"name": f"{role}-{service.name}", "namespace": SYSTEM_NAMESPACE}
        objects.append(binding | {"metadata": metadata})
    if rules := service.watcher_rules():
        objects += _bound_role(
            "ClusterRole", {"name": f"{name}-watches"}, rules, account=account_name(WATCHER)
        )
    return objects


def _hub_index_rbac_objects(resources: str) -> list[Json]:
    rules = [
        {"apiGroups": [entry["group"]], "resources": entry["resources"], "verbs": ["list", "watch"]}
        for entry in parse_resource_list(resources)
    ]
    return _bound_role("ClusterRole", {"name": "sandfleet-hub-index"}, rules, account=account_name(WATCHER))


def _bound_role(kind: str, metadata: Json, rules: list[Json], *, account: str) -> list[Json]:
    common = {"apiVersion": f"{RBAC_GROUP}/v1", "metadata": metadata}
    binding = {
        "roleRef": {"apiGroup": RBAC_GROUP, "kind": kind, "name": metadata["name"]},
        "subjects": [{"kind": "ServiceAccount", "namespace": SYSTEM_NAMESPACE, "name": account}],
    }
    return [{**common, "kind": kind, "rules": rules}, {**common, "kind": f"{kind}Binding", **binding}]


def _kubelet_client_binding() -> Json:
    return {
        "apiVersion": f"{RBAC_GROUP}/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": KUBELET_CLIENT},
        "roleRef": {"apiGroup": RBAC_GROUP, "kind": "ClusterRole", "name": "system:kubelet-api-admin"},
        "subjects": [{"apiGroup": RBAC_GROUP, "kind": "User", "name": KUBELET_CLIENT}],
    }


def install(
    clusters: Sequence[Cluster],
    services: Mapping[str, Service],
    hub_resources: str = "",
    on_demand: Sequence[str] = (CONNECTOR_SERVER,),
) -> None:
    """Those `on_demand` get no ServiceAccount, by which `doctor` would count them as deployed."""
    rights = [obj for service in services.values() for obj in rbac_objects(service)]
    rights.append(_kubelet_client_binding())
    if hub_resources:
        rights += _hub_index_rbac_objects(hub_resources)

    async def step(cluster: Cluster, kube: Kube) -> None:
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SYSTEM_NAMESPACE}}
        await kube.apply(NAMESPACES, namespace)
        await kube.apply(STORAGE_CLASSES, DEFAULT_CLASS)
        await install_crds(kube)
        if cluster.name == HUB:
            await change_secret(kube, SYSTEM_NAMESPACE, NATS_TENANTS, {TENANTS_FILE: ""}.__or__)
            await ensure_signing_key(kube, SYSTEM_NAMESPACE)
            if CONNECTOR_SERVER in services:
                await ensure_server_credential(kube, SYSTEM_NAMESPACE)
            for service in services.keys() - set(on_demand):
                metadata = {"namespace": SYSTEM_NAMESPACE, "name": account_name(service)}
                account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}
                await kube.apply(SERVICE_ACCOUNTS, account)
            for obj in rights:
                await kube.apply(Resource(RBAC_GROUP, "v1", f"{obj['kind'].lower()}s"), obj)
            for obj in (*policy_objects(services, SYSTEM_NAMESPACE), *removal_policy_objects()):
                is_binding = obj["kind"].endswith("Binding")
                await kube.apply(ADMISSION_POLICY_BINDINGS if is_binding else ADMISSION_POLICIES, obj)

    _in_each(clusters, step, "installing the CRDs and roles")


def remove_webhooks(hub: Cluster) -> None:
    """Those of an earlier start would refuse Pods, since nothing answers them."""

    async def step(kube: Kube) -> None:
        await remove_configuration(kube)

    in_hub(hub, step, "removing the webhooks")


def wait_until_pods_are_admitted(clusters: Sequence[Cluster]) -> None:
    async def step(_: Cluster, kube: Kube) -> None:
        while not await kube.get(SERVICE_ACCOUNTS, "default", "default"):
            await asyncio.sleep(POLL_SECONDS)

    _in_each(clusters, step, "waiting for the default service account")


def wait_until_firewalled_sandboxes_are_back(clusters: Sequence[Cluster]) -> None:
    """They restart only once a claimer has sent their rules. One that stays unready fails no stack."""

    def is_waiting(obj: Json) -> bool:
        """For a Pod or a Sandbox."""
        spec, status = obj["spec"], obj.get("status", {})
        has_firewall = "firewall" in spec or any(
            c["name"] == FIREWALL for c in spec.get("initContainers", ())
        )
        return has_firewall and status.get("phase") == "Running" and not is_true(status, "Ready")

    async def step(_: Cluster, kube: Kube) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(FIREWALL_SECONDS):
                for resource in (PODS, SANDBOXES):
                    while [obj async for obj in kube.items(resource) if is_waiting(obj)]:
                        await asyncio.sleep(POLL_SECONDS)

    _in_each(clusters, step, "waiting for the sandboxes with a firewall")


def unregistered(hub: Cluster, members: Sequence[Cluster]) -> list[Cluster]:
    """The others are left as they are, since their registration may have been edited."""
    found: list[Cluster] = []

    async def step(kube: Kube) -> None:
        found.extend([member for member in members if not await kube.get(PEDIA_CLUSTERS, "", member.name)])

    in_hub(hub, step, "reading the members")
    return found


def registration_of(member: Cluster) -> registration.Request:
    return registration.Request(
        context=member.name,
        kubeconfig=str(member.kubeconfig),
        resources=INDEXED_RESOURCES,
        grant_all_reads=True,
        open_to="*",
        sandboxes=True,
    )


def register_members(hub: Cluster, members: Sequence[Cluster]) -> None:
    async def step(kube: Kube) -> None:
        for member in members:
            await registration.register(kube, registration_of(member))

    in_hub(hub, step, "registering the members")


def wait_until_members_are_synced(hub: Cluster, members: Sequence[Cluster]) -> None:
    async def step(_: Cluster, kube: Kube) -> None:
        wanted = ["Ready", "ResourcesSynced"]
        await asyncio.gather(
            *(registration.wait_for_conditions(kube, member.name, wanted, SYNC_SECONDS) for member in members)
        )

    # The wait runs out first, so that a failure carries the condition's message.
    _in_each([hub], step, "waiting for the members", SYNC_SECONDS + STEP_SECONDS)


def wait_until_members_take_pods(hub: Cluster, members: Sequence[Cluster]) -> None:
    async def step(kube: Kube) -> None:
        for name in (node_name(member.name) for member in members):
            while not is_true((await kube.get(NODES, "", name) or {}).get("status", {}), "Ready"):
                await asyncio.sleep(POLL_SECONDS)

    in_hub(hub, step, "waiting for the members' virtual nodes")


def in_hub(hub: Cluster, step: Callable[[Kube], Coroutine[None, None, None]], doing: str) -> None:
    _in_each([hub], lambda _, kube: step(kube), doing)


def _in_each(
    clusters: Sequence[Cluster],
    step: Callable[[Cluster, Kube], Coroutine[None, None, None]],
    doing: str,
    seconds: int = STEP_SECONDS,
) -> None:
    async def run(cluster: Cluster) -> None:
        try:
            async with asyncio.timeout(seconds), await Kube.connect(str(cluster.kubeconfig)) as kube:
                await step(cluster, kube)
        except (KubeError, InstallError, registration.RegistrationError, TimeoutError) as error:
            cause = str(error) or f"not done in {seconds} s"
            raise StackError(f"{cluster.name}: {doing} failed: {cause}") from error

    # In threads, because the caller may be inside an event loop of its own.
    threads = ThreadPoolExecutor(len(clusters))
    try:
        list(threads.map(lambda cluster: asyncio.run(run(cluster)), clusters))
    finally:
        threads.shutdown(wait=False)  # After an interrupt they fail as soon as their server is gone.
