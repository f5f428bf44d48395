from sandfleet.kube.resource import PODS
from sandfleet.pod_keeper.keeper import PodKeeper, PodKeeperSettings
from sandfleet.resources.names import SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Rule, Service


async def run(runtime: Runtime[PodKeeperSettings]) -> None:
    await runtime.lead(PodKeeper(runtime).loop.run)


SERVICE = Service(
    name="pod-keeper",
    summary="Gives each Sandbox its Pod, reports the Pod's state and enforces shutdownTime.",
    settings=PodKeeperSettings,
    run=run,
    elected=True,
    reconciles=True,
    caches=(SANDBOXES, PODS),
    rules=(
        Rule(SANDBOXES, ("get", "patch", "delete")),
        Rule(SANDBOXES, ("patch",), "status"),
        # Some clusters ask this of whoever sets blockOwnerDeletion.
        Rule(SANDBOXES, ("update",), "finalizers"),
        Rule(SANDBOX_TEMPLATES, ("get",)),
        Rule(PODS, ("get", "create", "patch", "delete")),
    ),
)
