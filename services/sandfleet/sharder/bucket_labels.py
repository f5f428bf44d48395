"""Shows each namespace's bucket in its labels, while any ShardingConfig exists. Nothing reads them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import HUB, Json, Key
from sandfleet.kube.resource import NAMESPACES
from sandfleet.resources.sharding.slices import CONTROL_LABEL, namespace_labels
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.settings import KubeSettings
from sandfleet.sharder.configs import Config

WORKERS = 4


@dataclass(slots=True)
class Namespace:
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
    def __init__(self, runtime: Runtime[KubeSettings], configs: Cache[Config]) -> None:
        self._namespaces = runtime.cache(NAMESPACES, Namespace.read, where=lambda _: len(configs) > 0)
        self.loop = runtime.reconciler(
            self._reconcile,
            name="namespace",
            keys=self._keys,
            workers=WORKERS,
            needs=lambda _: [(self._namespaces, HUB)],
        )
        self._namespaces.on_change(lambda _, new: self.loop.enqueue(new.key) if new and new.missing else None)

    def _keys(self) -> Iterable[Key]:
        return [namespace.key for namespace in self._namespaces.values() if namespace.missing]

    async def _reconcile(self, key: Key) -> float | None:
        if (namespace := self._namespaces.get(key)) and namespace.missing:
            await self._namespaces.write(namespace, {"metadata": {"labels": namespace.missing}})
        return None
