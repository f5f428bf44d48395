"""All that is known of one namespace's replicas when a rollout is planned. Pure."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from sandfleet.kube import Json, Key
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.base import parse_time
from sandfleet.messages.labels import Selector
from sandfleet.messages.shards import REPORT_SECONDS, Limit, Report, ShardSpec, service_lock, shard_lock
from sandfleet.resources.sharding import slices
from sandfleet.resources.sharding.ledger import Entry, Ledger, Shard

SILENT_AFTER_SECONDS = 3 * REPORT_SECONDS


@dataclass(slots=True)
class Pod:
    """What the cache keeps of an operator's Pod."""

    key: Key
    uid: str
    version: int
    labels: dict[str, str]
    """Empty unless it has the proxy."""
    phase: str
    deleting: bool
    created_at: float
    workload: str | None = None
    """The name of its controller."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        labels = meta.get("labels", {})
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            labels=labels if labels.get(slices.PROXY_LABEL) == "true" else {},
            phase=obj.get("status", {}).get("phase", ""),
            deleting="deletionTimestamp" in meta,
            created_at=parse_time(meta.get("creationTimestamp")) or 0,
            workload=next((o["name"] for o in meta.get("ownerReferences", ()) if o.get("controller")), None),
        )

    @property
    def has_stopped(self) -> bool:
        return self.phase in FINAL_PHASES


class Heard(NamedTuple):
    """A replica's latest report, and when it came."""

    report: Report
    at: float


class Wish(NamedTuple):
    """What a replica should enforce."""

    spec: ShardSpec | None = None
    operator: str | None = None
    problem: str | None = None
    """Then it stays as it is."""


@dataclass(kw_only=True)
class RolloutSnapshot:
    now: float
    heard: dict[str, Heard] = field(default_factory=dict)
    """By the id of the replica's entry."""
    pods: dict[str, Pod] = field(default_factory=dict)
    """By UID: those with the proxy, and any other that has an entry."""
    holders: dict[str, str] = field(default_factory=dict)
    """Of each Lease that has not run out."""
    listening_since: float = 0
    """Silence counts from here at the earliest."""
    ledger_since: float = -math.inf
    """What began before this may hold a spec that the ledger does not show."""
    patience: float = 60
    """How long a proxy may be silent before it is taken out."""
    unrecorded: set[str] = field(default_factory=set)
    """Shards whose config is refused and whose last valid version is not known."""

    def silence(self, id_: str) -> float:
        return self.now - max(self.heard[id_].at if id_ in self.heard else 0, self.listening_since)

    def is_silent(self, id_: str) -> bool:
        return self.silence(id_) >= SILENT_AFTER_SECONDS

    def report(self, id_: str) -> Report | None:
        """The latest, unless it is too old to go by."""
        heard = self.heard.get(id_)
        return heard.report if heard and self.now - heard.at < SILENT_AFTER_SECONDS else None

    def leads(self, entry: Entry) -> bool:
        """By the Lease. Most operators put their pod's name before an underscore in their identity."""
        locks = filter(None, (lock_of(entry, spec) for spec in holdings(entry)))
        return any(
            holder == entry.identity or (entry.pod_uid and holder.partition("_")[0] == entry.member)
            for holder in filter(None, map(self.holders.get, locks))
        )


def entry_id(report: Report) -> str:
    return report.pod_uid or report.incarnation


def lock_of(entry: Entry, spec: ShardSpec) -> str | None:
    lock = service_lock(entry.service) if entry.service else spec.lock
    return shard_lock(lock, spec.shard) if lock and spec.shard else lock


def holdings(entry: Entry) -> list[ShardSpec]:
    """What it may be enforcing. A proxy loads its first spec and no other."""
    loads = entry.service or entry.current is None
    return [spec for spec in (entry.current, entry.granted if loads else None) if spec]


def shards_with(ledger: Ledger, pod: Pod) -> list[Shard]:
    shards = (shard for shards in ledger.accepted.values() for shard in shards if shard.pods and pod.labels)
    return [shard for shard in shards if Selector.parse(shard.pods or "").matches(pod.labels)]


def wish_for(entry: Entry, ledger: Ledger, pods: dict[str, Pod]) -> Wish:
    if entry.pod_uid:
        found = shards_with(ledger, pods[entry.pod_uid]) if entry.pod_uid in pods else []
        if len(found) > 1:
            return Wish(problem=f"both {found[0].spec.shard} and {found[1].spec.shard} select it")
    else:
        named = [
            each for shards in ledger.accepted.values() for each in shards if each.spec.shard == entry.config
        ]
        of_root = ledger.accepted.get(entry.config or "", [])
        found = named or [shard for shard in of_root if entry.ordinal in (shard.ordinals or ())]
        if entry.service:
            return Wish(for_service(found[0].spec) if found else slices.IDLE if of_root else slices.WHOLE)
    return Wish(found[0].spec, found[0].operator) if found else Wish()


def kept_by(entry: Entry, snapshot: RolloutSnapshot) -> Wish | None:
    """A refused config changes nothing, even if only its replicas remember what it gave."""
    is_kept = entry.current and entry.current.shard in snapshot.unrecorded
    return Wish(entry.current, entry.operator) if is_kept else None


def for_service(spec: ShardSpec) -> ShardSpec:
    """As our own services enforce it, under the same hash."""
    limit = Limit(selector=str(slices.namespaces_of(spec).of_namespaces))
    return ShardSpec(shard=spec.shard, hash=spec.hash, limits=[limit])
