from sandfleet.kube.resource import (
    ENDPOINT_SLICES,
    NETWORK_POLICIES,
    NODES,
    PODS,
    SECRETS,
    SERVICES,
    VOLUME_CLAIMS,
)
from sandfleet.pod_keeper import network, resolvers
from sandfleet.pod_keeper.keeper import PodKeeper
from sandfleet.pod_keeper.settings import PodKeeperSettings
from sandfleet.resources.keys import agent_keys
from sandfleet.resources.names import SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import availability, endings
from sandfleet.runtime.service import Service


async def run(runtime: Runtime[PodKeeperSettings]) -> None:
    keeper = PodKeeper(runtime)
    runtime.spawn(keeper.follow_reports())
    await runtime.lead(keeper.run_term)


SERVICE = Service(
    name="pod-keeper",
    summary="Gives each Sandbox its Pod and volumes, reports the Pod's state, pauses and expires it.",
    settings=PodKeeperSettings,
    run=run,
    elected=True,
    sharded_by="namespace",
    serves_hosts=True,
    reconciles=True,
    caches=(SANDBOXES, NODES, PODS),
    rules=(
        Rule(SANDBOXES, ("get", "patch", "delete")),
        Rule(SANDBOXES, ("patch",), "status"),
        # Some clusters ask this of whoever sets blockOwnerDeletion.
        Rule(SANDBOXES, ("update",), "finalizers"),
        Rule(SANDBOX_TEMPLATES, ("get",)),
        Rule(PODS, ("get", "create", "patch", "delete")),
        Rule(NODES, ("get",)),
        Rule(VOLUME_CLAIMS, ("get", "create")),
        Rule(NETWORK_POLICIES, ("create",)),
        Rule(NETWORK_POLICIES, ("get", "patch"), names=(network.NAME,)),
        Rule(ENDPOINT_SLICES, ("get",), names=(network.API_SERVER_SLICE,)),
        Rule(SERVICES, ("get",), names=(resolvers.DNS_SERVICE, resolvers.API_SERVICE)),
    ),
    system_rights=(
        Rule(PODS, ("list",)),
        Rule(SECRETS, ("get",), names=(agent_keys.SECRET_NAME,)),
        Rule(SECRETS, ("create",)),
    ),
    publishes=endings.PUBLISHES,
    subscribes=(availability.SUBJECT,),
)
