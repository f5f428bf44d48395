from sandfleet.kube.resource import EVENTS
from sandfleet.pool_scaler.scaler import PoolScaler
from sandfleet.pool_scaler.settings import PoolScalerSettings
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service


async def run(runtime: Runtime[PoolScalerSettings]) -> None:
    await runtime.lead(PoolScaler(runtime).run_term)


SERVICE = Service(
    name="pool-scaler",
    summary="Keeps each SandboxSet full and current.",
    settings=PoolScalerSettings,
    run=run,
    elected=True,
    sharded_by="namespace",
    serves_hosts=True,
    reconciles=True,
    caches=(SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES),
    rules=(
        Rule(SANDBOXES, ("get", "list", "create", "delete")),
        Rule(SANDBOX_SETS, ("get",)),
        Rule(SANDBOX_SETS, ("patch",), "status"),
        Rule(SANDBOX_TEMPLATES, ("get",)),
        Rule(EVENTS, ("create", "patch")),
    ),
)
