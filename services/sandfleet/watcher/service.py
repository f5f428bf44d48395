from sandfleet.bus import StreamSpec
from sandfleet.bus.permissions import writing_latest_values
from sandfleet.kube import HUB
from sandfleet.kube.resource import NODES, PODS
from sandfleet.messages import subjects
from sandfleet.resources import names
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.watcher.members import MemberWatches
from sandfleet.watcher.settings import WatcherSettings
from sandfleet.watcher.watches import Watches

WATCHED = (
    names.SANDBOXES,
    names.SANDBOX_SETS,
    names.SANDBOX_TEMPLATES,
    names.SANDBOX_CLAIMS,
    names.SANDBOX_OWNERS,
    names.PEDIA_CLUSTERS,
    names.SYNC_RESOURCES,
    PODS,
    NODES,
)


async def run(runtime: Runtime[WatcherSettings]) -> None:
    settings = runtime.settings
    runtime.own_stream(
        StreamSpec(
            name=subjects.EVENTS_STREAM,
            subjects=(f"{subjects.EVENTS}.>",),
            replicas=settings.stream_replicas,
            max_age_seconds=settings.event_hours * 3600,
            max_bytes=settings.event_megabytes << 20,
        )
    )

    members = MemberWatches(runtime)
    if settings.sharding_name:
        await runtime.lead(members.run_term)
    await runtime.lead(
        lambda: race(
            Watches(runtime, HUB, runtime.kube(HUB)).run(), members.run_term(), members.orphans_loop.run()
        )
    )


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
    ),
    subscribes=(f"{subjects.WATCH}.>", f"{subjects.FORGET}.*"),
)
