import asyncio

from sandfleet.bus import StreamSpec
from sandfleet.kube.resource import PODS
from sandfleet.messages import subjects
from sandfleet.resources import names
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Rule, Service, owning
from sandfleet.watcher.settings import WatcherSettings
from sandfleet.watcher.watches import Watches

WATCHED = (
    names.SANDBOXES,
    names.SANDBOX_SETS,
    names.SANDBOX_TEMPLATES,
    names.SANDBOX_CLAIMS,
    names.SANDBOX_OWNERS,
    PODS,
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

    async def watch_every_cluster() -> None:
        async with asyncio.TaskGroup() as tasks:
            for cluster in runtime.clusters:
                tasks.create_task(Watches(runtime, cluster).run())

    await runtime.lead(watch_every_cluster)


SERVICE = Service(
    name="watcher",
    summary="Publishes Kubernetes objects on NATS, and says how fresh they are.",
    settings=WatcherSettings,
    run=run,
    elected=True,
    rules=tuple(Rule(resource, ("list", "watch")) for resource in WATCHED),
    # Streams are named for clusters, and a wildcard cannot stand for part of a token.
    publishes=(f"{subjects.OBJECTS}.>", *owning("*")),
    subscribes=(f"{subjects.WATCH}.>",),
)
