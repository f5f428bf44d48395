"""Which sandboxes, snapshots and builds need a template or its pool, in every cluster."""

from dataclasses import dataclass
from typing import Self

from sandfleet.kube import HUB, Json, Key
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.resources import names
from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.resources.templates.objects import Build, TemplateId
from sandfleet.runtime.runtime import Runtime
from sandfleet.template_builder.pool_spec import POOL_PREFIX
from sandfleet.template_builder.settings import TemplateBuilderSettings
from sandfleet.template_builder.state import State


@dataclass(slots=True)
class PoolUser:
    """What the cache keeps of a Sandbox."""

    key: Key
    uid: str
    version: int
    pool: Key | None = None
    """In the hub. Set only while it is claimed from a template's pool, and has not ended."""
    template: str | None = None

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        user = cls(Key.of(cluster, obj), meta["uid"], int(meta["resourceVersion"]))
        labels, annotations = meta.get("labels", {}), meta.get("annotations", {})
        has_ended = "deletionTimestamp" in meta or obj.get("status", {}).get("phase") in FINAL_PHASES
        pool = labels.get(names.POOL_LABEL, "")
        if pool.startswith(POOL_PREFIX) and names.LOCK_ANNOTATION in annotations and not has_ended:
            mirrors = None if cluster == HUB else annotations.get(names.HOME_ANNOTATION)
            user.pool = Key(HUB, mirrors or user.key.namespace, pool)
            user.template = annotations.get(names.BUILT_FROM_ANNOTATION, "").partition(":")[0] or None
        return user


def pool_of_snapshot(snapshot: Checkpoint) -> Key | None:
    """A claim from it takes its Pod, user and variables from that pool. A build's layer needs none."""
    return snapshot.key._replace(name=snapshot.pool) if snapshot.pool and not snapshot.layer else None


def pool_of_build(build: Build) -> Key | None:
    pool = build.pool if build.is_finished else build.build_pool
    return build.key._replace(name=pool) if pool else None


class Usage:
    def __init__(self, runtime: Runtime[TemplateBuilderSettings], state: State) -> None:
        self._hosts = runtime.hosts
        self.sandboxes = runtime.cache(names.SANDBOXES, PoolUser.read)
        self.snapshots = runtime.cache(names.CHECKPOINTS, Checkpoint.read, where=HUB.__eq__)
        self._sandboxes_of = self.sandboxes.index(lambda sandbox: sandbox.pool)
        self._snapshots_of = self.snapshots.index(pool_of_snapshot)
        self.builds_of = state.builds.index(pool_of_build)

    def has_sandboxes(self, pool: Key) -> bool:
        return self._sandboxes_of.count(pool) > 0

    def is_needed(self, pool: Key) -> bool:
        return any(index.count(pool) for index in (self.builds_of, self._sandboxes_of, self._snapshots_of))

    def knows_every_member(self) -> bool:
        hosts = (member.name for member in self._hosts.all() if member.has_sandboxes)
        return self._hosts.cache.fresh(HUB) and all(map(self.sandboxes.fresh, hosts))

    async def sandboxes_of(self, template: TemplateId, builds: list[Build]) -> int:
        """Asks the hub, since a sandbox may have been claimed or released a moment ago."""
        count = 0
        for pool in {build.key._replace(name=build.pool) for build in builds if build.pool}:
            labels = f"{names.POOL_LABEL}={pool.name},{names.OWNER_LABEL}={template.owner}"
            known = [each for each in self._sandboxes_of[pool] if each.key.cluster == HUB]
            await self.sandboxes.relist(HUB, pool.namespace, labels, known)
            count += sum(each.template == template.name for each in self._sandboxes_of[pool])
        return count
