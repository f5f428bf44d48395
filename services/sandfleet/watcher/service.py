import functools

from sandfleet.bus import StreamSpec
from sandfleet.bus.permissions import writing_latest_values
from sandfleet.kube import HUB
from sandfleet.kube.resource import NODES, PODS
from sandfleet.messages import subjects
from sandfleet.resources import names
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE
from sandfleet.runtime.clusters.sharding import ClusterShards
from sandfleet.runtime.http.hardening import raise_open_files_limit
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.watcher.members import MemberWatches
from sandfleet.watcher.settings import WatcherSettings
from sandfleet.watcher.upkeep import Upkeep
from sandfleet.watcher.watches import Watches

WORKERS = 8
SWEEP_SECONDS = 60
WATCHED = (
    names.SANDBOXES,
    names.SANDBOX_SETS,
    names.SANDBOX_TEMPLATES,
    names.SANDBOX_CLAIMS,
    names.SANDBOX_OWNERS,
    names.CHECKPOINTS,
    names.TEMPLATES,
    names.TEMPLATE_BUILDS,
    names.POOL_AUTOSCALERS,
    names.ANNOUNCEMENTS,
    names.SECRET_SETS,
    names.TRAFFIC_POLICIES,
    names.GLOBAL_TRAFFIC_POLICIES,
    names.PEDIA_CLUSTERS,
    names.SYNC_RESOURCES,
    PODS,
    NODES,
)


async def run(runtime: Runtime[WatcherSettings]) -> None:
    settings, bus, hub = runtime.settings, runtime.bus, runtime.kube(HUB)
    raise_open_files_limit()  # Each watch has a connection.
    runtime.own_stream(
        StreamSpec(
            name=subjects.EVENTS_STREAM,
            subjects=(f"{subjects.EVENTS}.>",),
            replicas=settings.stream_replicas,
            max_age_seconds=settings.event_hours * 3600,
            max_bytes=settings.event_megabytes << 20,
        )
    )

    pedia_clusters = runtime.cache(names.PEDIA_CLUSTERS, Declared.read, where=HUB.__eq__)
    shards = ClusterShards(hub, settings, runtime.service.lock, pedia_clusters)
    upkeep = Upkeep(bus, lambda: runtime.leading)
    watches = functools.partial(Watches, bus, settings, lambda: runtime.leading, upkeep=upkeep)
    members = MemberWatches(
        bus,
        runtime.clusters,
        pedia_clusters,
        shards,
        start_watches=lambda name, kube: runtime.spawn(watches(name, kube).run()),
        is_leading=lambda: runtime.leading,
        system_namespace=settings.system_namespace,
    )
    loop = runtime.reconciler(
        members.reconcile, name="member", keys=members.keys, workers=WORKERS, takes_retry=shards.is_ours
    )
    orphans = runtime.every(SWEEP_SECONDS, members.look_for_orphans, name="orphans")
    pedia_clusters.on_change(lambda old, new: loop.enqueue(each.key) if (each := new or old) else None)
    members.due.connect(loop.enqueue)

    async def watch_members() -> None:
        try:
            async with bus.subscription(f"{subjects.FORGET}.*", members.forget):
                await race(loop.run(), upkeep.run())
        finally:
            await members.stop_all()

    if settings.sharding_name:
        await runtime.lead(watch_members)
    await runtime.lead(lambda: race(watches(HUB, hub).run(), watch_members(), orphans.run()))


SERVICE = Service(
    name="watcher",
    summary="Publishes Kubernetes objects on NATS, and says how fresh they are.",
    settings=WatcherSettings,
    run=run,
    elected=True,
    sharded_by="cluster",
    reconciles=True,
    caches=(names.PEDIA_CLUSTERS,),
    rules=(
        *(Rule(resource, ("list", "watch")) for resource in WATCHED),
        Rule(names.PEDIA_CLUSTERS, ("get",)),
    ),
    secret_verbs=("list", "watch"),
    secret_roles=(MEMBER_SECRETS_ROLE,),
    # Streams are named for clusters, and a wildcard cannot stand for part of a token.
    publishes=(
        f"{subjects.OBJECTS}.>",
        *writing_latest_values("*"),
        "$JS.API.STREAM.DELETE.*",
        "$JS.API.STREAM.NAMES",
        "$JS.API.STREAM.LIST",
    ),
    subscribes=(f"{subjects.WATCH}.>", f"{subjects.FORGET}.*"),
)
