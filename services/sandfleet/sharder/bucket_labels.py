"""Shows each namespace's bucket in its labels, while any ShardingConfig exists. Nothing reads them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json, Key
from sandfleet.resources.sharding.slices import CONTROL_LABEL, namespace_labels
from sandfleet.runtime.caching.cache import Cache


@dataclass(slots=True)
class Namespace:
    """A cached namespace, and the labels that it lacks."""

    key: Key
    uid: str
    version: int
    missing: dict[str, str]

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        labels = meta.get("labels", {})
        wanted = {} if "deletionTimestamp" in meta else namespace_labels(meta["name"])
        missing = {
            key: value
            for key, value in wanted.items()
            if labels.get(key) != value and not (key == CONTROL_LABEL and key in labels)
        }
        return cls(Key.of(cluster, obj), meta["uid"], int(meta["resourceVersion"]), missing)


class BucketLabels:
    """Writes the labels that namespaces lack."""

    def __init__(self, namespaces: Cache[Namespace]) -> None:
        self._namespaces = namespaces

    def keys(self) -> Iterable[Key]:
        return [namespace.key for namespace in self._namespaces.values() if namespace.missing]

    async def reconcile(self, key: Key) -> float | None:
        if (namespace := self._namespaces.get(key)) and namespace.missing:
            await self._namespaces.write(namespace, {"metadata": {"labels": namespace.missing}})
        return None
