"""The state of the clusters, the services and the offloaded namespaces, from what NATS carries."""

import asyncio
from collections.abc import Iterator

from sandfleet.bus import Bus, Delivery, NoResponders, StreamReader
from sandfleet.bus.permissions import reading
from sandfleet.client.observe import objects_subject, service_statuses
from sandfleet.kube import HUB, Json, Key, Resource
from sandfleet.messages import subjects
from sandfleet.messages.fleet import ClusterInfo, FleetStatus, OffloadingInfo, ReplicaInfo
from sandfleet.messages.internal import ServiceStatus
from sandfleet.messages.streams import ObjectMessage
from sandfleet.resources import conditions
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS
from sandfleet.resources.registration import summarise

FOR_CLAIMS = frozenset({"watcher", "pool-scaler", "pod-keeper", "claimer", "route-keeper", "gateway"})
MAX_PROBLEMS = 5

_STREAM = subjects.objects_stream(HUB)


def _subject(resource: Resource) -> str:
    return objects_subject(HUB, subjects.resource_tokens(resource.group, resource.version, resource.plural))


PUBLISHES = (
    subjects.STATUS,
    *(subject for each in (PEDIA_CLUSTERS, OFFLOADINGS) for subject in reading(_STREAM, _subject(each))),
)


async def read_fleet(bus: Bus) -> FleetStatus:
    statuses, members, offloadings = await asyncio.gather(
        service_statuses(bus, lambda found: bool(_absent(found))),
        _objects(bus, PEDIA_CLUSTERS),
        _objects(bus, OFFLOADINGS),
    )
    return FleetStatus(
        clusters=[_hub(statuses), *(ClusterInfo.model_validate(summarise(each).plain()) for each in members)],
        replicas=[_replica(status) for status in statuses],
        absent=_absent(statuses),
        offloadings=[_offloading(each) for each in offloadings],
    )


async def _objects(bus: Bus, resource: Resource) -> list[Json]:
    latest: dict[str, ObjectMessage] = {}

    def receive(delivery: Delivery) -> None:
        latest[delivery.subject] = ObjectMessage.model_validate_json(delivery.body)

    try:
        async with StreamReader(bus, _STREAM, _subject(resource), receive) as reader:
            await reader.catch_up()
    except NoResponders:  # No watcher has run yet, which the services' status shows.
        return []
    return [message.object for _, message in sorted(latest.items()) if message.type == "put"]


def _absent(statuses: list[ServiceStatus]) -> list[str]:
    return sorted(FOR_CLAIMS - {status.service for status in statuses})


def _hub(statuses: list[ServiceStatus]) -> ClusterInfo:
    """It has no PediaCluster, so the services' caches speak for it."""
    caches = [cache for status in statuses for cache in status.caches if cache.cluster == HUB]
    if any(cache.fresh for cache in caches):
        return ClusterInfo(name=HUB, ready=True)
    cause = next((cache.problem for cache in caches if cache.problem), "no service has a fresh cache of it")
    return ClusterInfo(name=HUB, ready=False, problem=cause)


def _replica(status: ServiceStatus) -> ReplicaInfo:
    return ReplicaInfo(
        service=status.service,
        instance=status.instance,
        version=status.version,
        role={True: "leader", False: "standby", None: "active"}[status.leader],
        shard=status.shard,
        ready=not status.waiting_for,
        cached_objects=sum(cache.objects for cache in status.caches),
        queued=status.queued,
        retries=status.retry_backlog,
        problems=list(_problems(status))[:MAX_PROBLEMS],
    )


def _problems(status: ServiceStatus) -> Iterator[str]:
    yield from (f"waits for {what}" for what in status.waiting_for)
    yield from (f"cannot write: {failure}" for failure in status.failing_writes)
    yield from (f"retries {Key(*retry.key)}: {retry.error}" for retry in status.retries)
    if not status.waiting_for and (stale := sorted({c.cluster for c in status.caches if not c.fresh})):
        yield f"has stale caches of {', '.join(stale)}"


def _offloading(obj: Json) -> OffloadingInfo:
    status = obj.get("status") or {}
    by_member = {
        name: {"conditions": each} for name, each in status.get("remoteNamespacesConditions", {}).items()
    }
    wanted = {
        name: each for name, each in by_member.items() if conditions.is_true(each, "OffloadingRequired")
    }
    problems = [each["message"] for each in status.get("conditions", ()) if _has_failed(each)] + [
        f"{name}: {ready['message']}"
        for name, each in wanted.items()
        if _has_failed(ready := conditions.find(each, "Ready"))
    ]
    return OffloadingInfo(
        namespace=obj["metadata"]["namespace"],
        phase=status.get("offloadingPhase") or "InProgress",
        strategy=obj.get("spec", {}).get("podOffloadingStrategy", "LocalAndRemote"),
        remote_namespace=status.get("remoteNamespaceName"),
        clusters=sorted(wanted),
        problems=problems[:MAX_PROBLEMS],
    )


def _has_failed(condition: Json) -> bool:
    return condition.get("status") == "False" and bool(condition.get("message"))
