from sandfleet.kube import HUB
from sandfleet.kube.resource import CONFIG_MAPS, EVENTS, LEASES, NAMESPACES, PODS
from sandfleet.messages import shards
from sandfleet.resources.names import SHARDING_CONFIGS
from sandfleet.resources.sharding.slices import PROXY_LABEL
from sandfleet.runtime.caching.cache_set import CacheIn
from sandfleet.runtime.controller.reconciler import HUB_KEY
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.sharder.bucket_labels import BucketLabels, Namespace
from sandfleet.sharder.configs import Config
from sandfleet.sharder.ledger_store import LedgerStore
from sandfleet.sharder.report_server import ReportServer
from sandfleet.sharder.rollout_events import RolloutEvents
from sandfleet.sharder.rollouts import Rollouts
from sandfleet.sharder.settings import SharderSettings
from sandfleet.sharder.snapshot import Pod

CONFIG_WORKERS = 8
LABEL_WORKERS = 4


async def run(runtime: Runtime[SharderSettings]) -> None:
    settings, hub = runtime.settings, runtime.kube(HUB)
    configs = runtime.cache(SHARDING_CONFIGS, Config.read)
    with_pods = configs.index(lambda config: config.has_pods or None)

    def needs_pods() -> bool:
        """Pods other than sandboxes' are watched only for a config that has some."""
        return with_pods.count(True) > 0

    def needs(_: str) -> list[CacheIn]:
        return [(configs, HUB), (pods, HUB)] if needs_pods() else [(configs, HUB)]

    pods = runtime.cache(PODS, Pod.read, labels=PROXY_LABEL, where=lambda _: needs_pods())
    namespaces = runtime.cache(NAMESPACES, Namespace.read, where=lambda _: len(configs) > 0)
    ledgers = LedgerStore(hub, settings.system_namespace)
    reports = ReportServer(runtime.bus, ledgers, lambda: runtime.leading, settings.system_namespace)
    events = RolloutEvents(runtime.events, runtime.recorder, configs)
    rollouts = Rollouts(
        settings, hub, configs, pods, ledgers, reports, events, needs_pods, lambda: runtime.leading
    )
    labels = BucketLabels(namespaces)

    loop = runtime.reconciler(
        rollouts.reconcile, name="configs", keys=rollouts.keys, workers=CONFIG_WORKERS, needs=needs
    )
    ledgers_loop = runtime.reconciler(
        rollouts.find_ledgers, name="ledgers", keys=lambda: [HUB_KEY], needs=needs
    )
    labels_loop = runtime.reconciler(
        labels.reconcile,
        name="namespace",
        keys=labels.keys,
        workers=LABEL_WORKERS,
        needs=lambda _: [(namespaces, HUB)],
    )
    configs.on_change(lambda *_: runtime.caches.adjust())
    configs.on_change(rollouts.on_config_change)
    pods.on_change(rollouts.on_pod_change)
    namespaces.on_change(lambda _, new: labels_loop.enqueue(new.key) if new and new.missing else None)
    reports.report_changed.connect(rollouts.look_at)
    rollouts.due.connect(loop.enqueue)

    async def run_term() -> None:
        try:
            await race(loop.run(), ledgers_loop.run(), labels_loop.run(), reports.run())
        finally:
            rollouts.end_term()

    await runtime.lead(run_term)


SERVICE = Service(
    name="sharder",
    summary="Rolls ShardingConfigs out to Sandfleet's services and to operators behind the shard-proxy.",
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
