import asyncio
import functools
from typing import TYPE_CHECKING

from prometheus_client import REGISTRY

from sandfleet.bus.permissions import reading
from sandfleet.bus.survey import Survey
from sandfleet.cluster_synchro.gauges import ClusterGauges
from sandfleet.cluster_synchro.manager import Manager
from sandfleet.cluster_synchro.resource_sync import Shared
from sandfleet.cluster_synchro.settings import SynchroSettings
from sandfleet.cluster_synchro.storage import Storage
from sandfleet.inventory.model import InventoryError
from sandfleet.inventory.rows import resource_key
from sandfleet.kube import HUB, Key, Resource
from sandfleet.kube.resource import CRDS
from sandfleet.messages import subjects
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE
from sandfleet.resources.names import PEDIA_CLUSTERS, SYNC_RESOURCES
from sandfleet.runtime.clusters.link_watch import LinkWatch
from sandfleet.runtime.clusters.sharding import ClusterShards
from sandfleet.runtime.controller.reconciler import HUB_KEY
from sandfleet.runtime.rbac import Rule, keeping_role
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.runtime.telemetry.health import StartError
from sandfleet.runtime.telemetry.readiness import Gate

if TYPE_CHECKING:
    from sandfleet.inventory.store import Inventory

# A silent member holds one for the length of its probe, and must hold up no other.
WORKERS = 1000
SWEEP_SECONDS = 60
GATHER_SECONDS = 0.05
DATABASE_CHECK_SECONDS = 2


async def run(runtime: Runtime[SynchroSettings]) -> None:
    from sandfleet.inventory.store import Inventory  # Late: every command loads this module.

    async def wake_watches(resource: Resource) -> None:
        await runtime.bus.publish_best_effort(subjects.INVENTORY_CHANGED, resource_key(resource).encode())

    try:
        inventory = Inventory(runtime.settings.database_url.get_secret_value(), wake_watches)
    except InventoryError as error:
        raise StartError(f"--database-url: {error}") from None
    try:
        gate = runtime.readiness.gate("the database")
        await race(_keep_schema(gate, inventory), _follow_clusters(runtime, inventory))
    finally:
        await inventory.close()


async def _follow_clusters(runtime: Runtime[SynchroSettings], inventory: "Inventory") -> None:
    settings = runtime.settings
    pedia_clusters = runtime.cache(PEDIA_CLUSTERS, Declared.read, where=HUB.__eq__)
    lists = runtime.cache(SYNC_RESOURCES, Declared.read, where=HUB.__eq__)
    shards = ClusterShards(runtime.kube(HUB), settings, runtime.service.lock, pedia_clusters)

    async def read_fences() -> set[tuple[object, ...]] | None:
        try:
            async with asyncio.timeout(DATABASE_CHECK_SECONDS):
                return await inventory.fences()
        except (InventoryError, TimeoutError):
            return None

    shared = Shared(runtime.caches.shared, Survey(read_fences, DATABASE_CHECK_SECONDS))
    runtime.spawn(shared.fences.run())
    new_storage = functools.partial(
        Storage, runtime.bus, shared, runtime.events, runtime.spawn, lambda: runtime.leading, inventory
    )
    links = LinkWatch(runtime.bus)
    manager = Manager(
        settings,
        runtime.clusters,
        pedia_clusters,
        lists,
        shards,
        links,
        inventory,
        new_storage,
        runtime.events,
        lambda: runtime.leading,
    )
    REGISTRY.register(ClusterGauges(manager))

    members = runtime.reconciler(
        manager.reconcile, name="member", keys=manager.keys, workers=WORKERS, takes_retry=shards.is_ours
    )
    hub = runtime.reconciler(manager.index_hub, name="hub", keys=lambda: [HUB_KEY])
    orphans = runtime.every(SWEEP_SECONDS, manager.tidy_up, name="orphans")

    def enqueue_soon(cluster: str) -> None:
        loop, key = (hub, HUB_KEY) if cluster == HUB else (members, Key(HUB, "", cluster))
        loop.enqueue_within(key, GATHER_SECONDS)

    pedia_clusters.on_change(manager.on_cluster_change)
    lists.on_change(manager.on_list_change)
    links.changed.connect(manager.on_links_change)
    runtime.spawn(links.follow())
    manager.due.connect(members.enqueue)
    manager.storage_changed.connect(enqueue_soon)

    async def run_term() -> None:
        loops = [members] if settings.sharding_name else [members, hub, orphans]
        try:
            await race(*(loop.run() for loop in loops))
        finally:
            await manager.end_term()

    await runtime.lead(run_term)


async def _keep_schema(gate: Gate, inventory: "Inventory") -> None:
    while True:
        try:
            await inventory.migrate()
            gate.open()
        except InventoryError as error:
            gate.close(error)
        await asyncio.sleep(DATABASE_CHECK_SECONDS)


SERVICE = Service(
    name="cluster-synchro",
    summary="Follows each PediaCluster's life and health, and stores its objects in the inventory.",
    settings=SynchroSettings,
    run=run,
    elected=True,
    sharded_by="cluster",
    reconciles=True,
    caches=(PEDIA_CLUSTERS, SYNC_RESOURCES),
    rules=(
        Rule(PEDIA_CLUSTERS, ("get", "patch")),
        Rule(PEDIA_CLUSTERS, ("patch",), "status"),
        Rule(SYNC_RESOURCES, ("get",)),
        Rule(CRDS, ("get", "list")),
    ),
    system_rights=(keeping_role(MEMBER_SECRETS_ROLE),),
    secret_roles=(MEMBER_SECRETS_ROLE,),
    publishes=(
        f"{subjects.WATCH}.>",
        f"{subjects.FORGET}.*",
        subjects.INVENTORY_CHANGED,
        *reading("*", f"{subjects.OBJECTS}.>"),
    ),
    subscribes=(subjects.LINKS,),
)
