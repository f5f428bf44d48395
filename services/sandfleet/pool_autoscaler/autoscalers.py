"""PoolAutoscalers as this service sees them, and which of them acts on a pool."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key
from sandfleet.messages.base import parse_time
from sandfleet.resources.schemas.autoscaler_models import PoolAutoscalerSpec
from sandfleet.runtime.caching.cache import Cache


@dataclass(slots=True)
class Autoscaler:
    key: Key
    uid: str
    version: int
    generation: int
    created_at: float
    deleting: bool
    spec: PoolAutoscalerSpec
    status: Json

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            generation=meta["generation"],
            created_at=parse_time(meta["creationTimestamp"]) or 0,
            deleting="deletionTimestamp" in meta,
            spec=PoolAutoscalerSpec.model_validate(obj["spec"]),
            status=obj.get("status", {}),
        )

    @property
    def pool_key(self) -> Key:
        return self.key._replace(name=self.spec.scale_target_ref.name)

    @property
    def applied_cron_policies(self) -> dict[str, float]:
        entries = self.status.get("appliedCronPolicies", ())
        return {each["name"]: at for each in entries if (at := parse_time(each.get("lastScheduleTime")))}


class Autoscalers:
    def __init__(self, cache: Cache[Autoscaler]) -> None:
        self.cache = cache
        self._by_pool = cache.index(lambda each: None if each.deleting else each.pool_key)

    def pool_keys(self) -> set[Key]:
        return {each.pool_key for each in self.cache.values()}

    def of(self, pool: Key) -> list[Autoscaler]:
        """The one that acts comes first."""
        return sorted(self._by_pool[pool], key=lambda each: (each.created_at, each.key))

    def max_replicas(self, pool: Key) -> int | None:
        found = self.of(pool)
        return found[0].spec.max_replicas if found and not found[0].spec.suspend else None
