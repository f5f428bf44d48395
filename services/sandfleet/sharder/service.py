from sandfleet.kube.resource import CONFIG_MAPS, EVENTS, LEASES, NAMESPACES, PODS
from sandfleet.messages import shards
from sandfleet.resources.names import SHARDING_CONFIGS
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.sharder.bucket_labels import BucketLabels
from sandfleet.sharder.rollouts import Rollouts
from sandfleet.sharder.settings import SharderSettings


async def run(runtime: Runtime[SharderSettings]) -> None:
    rollouts = Rollouts(runtime)
    labels = BucketLabels(runtime, rollouts.configs)

    async def run_term() -> None:
        try:
            await race(
                rollouts.loop.run(),
                rollouts.ledgers_loop.run(),
                labels.loop.run(),
                rollouts.report_server.run(),
            )
        finally:
            rollouts.forget()

    await runtime.lead(run_term)


SERVICE = Service(
    name="sharder",
    summary="Rolls ShardingConfigs out to our own services and to operators behind the shard-proxy.",
    settings=SharderSettings,
    run=run,
    elected=True,
    reconciles=True,
    caches=(SHARDING_CONFIGS, PODS, NAMESPACES),
    watcher_needs=(SHARDING_CONFIGS, NAMESPACES),
    rules=(
        Rule(SHARDING_CONFIGS, ("get", "list", "create", "patch", "delete")),
        Rule(SHARDING_CONFIGS, ("patch",), "status"),
        Rule(NAMESPACES, ("get", "patch")),
        Rule(PODS, ("get",)),
        Rule(PODS, ("create",), "eviction"),
        Rule(LEASES, ("list",)),
        Rule(EVENTS, ("create", "patch")),
    ),
    system_rights=(Rule(CONFIG_MAPS, ("get", "list", "create", "patch", "delete")),),
    publishes=shards.REPLICA_SUBSCRIBES,
    subscribes=shards.REPLICA_PUBLISHES,
)
