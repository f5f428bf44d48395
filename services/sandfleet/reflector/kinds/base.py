"""What a reflected kind declares, and the course that most kinds take."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from sandfleet.kube import Json, Key, Resource
from sandfleet.reflector import hosting, notices, pool_needs
from sandfleet.reflector.items import Collection, Item
from sandfleet.reflector.job import Job, Superseded
from sandfleet.reflector.policy import Policy
from sandfleet.reflector.references import Need
from sandfleet.reflector.view import View
from sandfleet.resources.names import REPEATING_ANNOTATIONS, SANDBOXES


class Kind(ABC):
    name: str
    """As in its flags."""
    resource: Resource
    source_kind: str
    workers = 16
    has_policy = True
    policy: Policy | None = Policy.DENY_LIST
    dropped_labels: tuple[str, ...] = ()
    dropped_annotations: tuple[str, ...] = ()
    flows_back = False
    """Its source is in the member, and its copy in the hub."""
    is_for_one_member = False
    """It goes only where `node_of` says."""
    has_fallback = False
    serves_pools = False
    """Under an allow-list, it also goes wherever a pool that uses it goes."""
    may_be_replaced = True
    """Whether a copy that cannot be updated is deleted and made again."""
    failure_reason = notices.FAILED

    @property
    def copy_kind(self) -> str:
        return self.source_kind

    @property
    def sources(self) -> Collection:
        return Collection(self.resource, in_hub=not self.flows_back)

    @property
    def copies(self) -> Collection:
        return Collection(self.resource, in_hub=self.flows_back)

    @abstractmethod
    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        """The copy's fields by path, apart from its metadata. Those left out are the member's business."""

    def copy_name(self, key: Key, hub_id: str) -> str:
        return key.name

    def exclusion(self, source: Json, job: Job) -> str | None:
        """Why it is not reflected, going on from "it"."""
        policy = job.view.settings.policy_of(self.name)
        if self.is_for_a_pool(job):
            policy = Policy.DENY_LIST
        return policy.exclusion(annotations_of(source)) if policy else None

    def is_for_a_pool(self, job: Job) -> bool:
        return self._follows_pools(job.view) and pool_needs.is_needed(job.view, self.name, job.key)

    def _follows_pools(self, view: View) -> bool:
        return self.serves_pools and view.settings.policy_of(self.name) is Policy.ALLOW_LIST

    def metadata(self, source: Json, job: Job) -> Json:
        settings = job.view.settings
        unwanted = (*self.dropped_annotations, *REPEATING_ANNOTATIONS)
        return {
            "metadata/labels": {
                key: value
                for key, value in source["metadata"].get("labels", {}).items()
                if key not in settings.dropped_labels and key not in self.dropped_labels
            },
            "metadata/annotations": {
                key: value
                for key, value in annotations_of(source).items()
                if key not in settings.dropped_annotations and key not in unwanted
            },
        }

    def is_source(self, obj: Json) -> bool:
        """Whether the cache keeps more of it than its identity."""
        return True

    def node_of(self, obj: Json) -> str:
        """The virtual Node that it is bound to, if any."""
        return ""

    def also_reads(self, view: View) -> Iterable[Collection]:
        return pool_needs.holders(view) if self._follows_pools(view) else ()

    def follow_others(self, view: View, enqueue: Callable[[Key], None]) -> None:
        """Listens for the changes in those that concern it."""
        if self._follows_pools(view):
            pool_needs.follow_needs(view, self.name, enqueue)

    async def reflect(self, job: Job) -> float | None:
        """Returns when to run again."""
        if source := await job.whole_source():
            if why := self.exclusion(source, job):
                await job.exclude(source, why)
            else:
                await self.put(source, await job.whole_copy(source), job)
        return None

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        return await job.write(source, copy, self.metadata(source, job) | self.translate(source, copy, job))

    async def wind_down(self, copy: Item, job: Job) -> None:
        """Comes before the deletion of a copy that is no longer wanted, and may put that off."""
        if await self._is_for_a_sandbox(copy, job):
            raise Superseded(time.time() + hosting.RECHECK_SECONDS)

    async def _is_for_a_sandbox(self, copy: Item, job: Job) -> bool:
        """A sandbox outlives its pool's template. It does not keep what was deleted or is to be skipped."""
        has_sandboxes = job.view.is_served(Collection(SANDBOXES, in_hub=False), job.member)
        if not (self._follows_pools(job.view) and has_sandboxes and job.source):
            return False
        if Policy.DENY_LIST.exclusion(annotations_of(await job.whole(job.sources, job.source))):
            return False
        kube = job.view.runtime.kube(job.member)
        return await hosting.is_in_use(kube, copy.key.namespace, Need(self.name, job.name))

    async def fall_back(self, job: Job) -> float | None:
        """For a key whose namespace is not being reflected to that member."""
        return None

    async def while_stale(self, job: Job) -> None:
        return


def annotations_of(obj: Json) -> dict[str, str]:
    annotations: dict[str, str] = obj["metadata"].get("annotations", {})
    return annotations
