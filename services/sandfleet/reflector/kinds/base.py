"""What a reflected kind declares, and the course that most kinds take."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from sandfleet.kube import Json, Key, Resource
from sandfleet.kube.resource import FINAL_PHASES, PODS
from sandfleet.messages.labels import is_subdomain
from sandfleet.reflector import hosting, needs, notices
from sandfleet.reflector.items import Collection, Item
from sandfleet.reflector.job import Job, Memory, Refused, Superseded
from sandfleet.reflector.policy import ALLOW_ANNOTATION, Policy
from sandfleet.reflector.references import Need, needs_in
from sandfleet.reflector.view import View
from sandfleet.resources.names import REPEATING_ANNOTATIONS, SANDBOX_ID_LABEL, SANDBOXES

# Longer than the pause between two tries of a user that the member refuses.
AWAIT_SECONDS = 120
MEMBERS_POD_RECHECK_SECONDS = 30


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
    uses_others = False
    """Its spec may name Secrets, ConfigMaps and templates."""
    follows_users = False
    """Under an allow-list, it also goes wherever something that uses it goes."""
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
        if not self._follows_users(job.view):
            return policy.exclusion(annotations_of(source)) if policy else None
        if skipped := Policy.DENY_LIST.exclusion(annotations_of(source)):
            return skipped
        if Policy.ALLOW_LIST.exclusion(annotations_of(source)) and not self.is_used(job):
            return f"is not annotated {ALLOW_ANNOTATION}, and nothing that is reflected there uses it"
        return None

    def is_used(self, job: Job) -> bool:
        return self._follows_users(job.view) and needs.is_needed(job.view, self.name, job.key)

    def _follows_users(self, view: View) -> bool:
        return self.follows_users and view.settings.policy_of(self.name) is Policy.ALLOW_LIST

    def needs_of(self, copy: Json) -> Iterable[Need]:
        return needs_in(copy.get("spec", {}))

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
        return needs.users(view) if self._follows_users(view) else ()

    def follow_others(self, view: View, enqueue: Callable[[Key], None]) -> None:
        """Listens for the changes in those that concern it."""
        if self._follows_users(view):
            needs.follow_needs(view, self.name, enqueue)

    async def reflect(self, job: Job) -> float | None:
        """Returns when to run again."""
        if source := await job.whole_source():
            if why := self.exclusion(source, job):
                await job.exclude(source, why)
            else:
                await self.put(source, await job.whole_copy(source), job)
        return None

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        fields = self.metadata(source, job) | self.translate(source, copy, job)
        if self.uses_others:
            await self.send_secrets_ahead(source, job)
        return await job.write(source, copy, fields)

    async def send_secrets_ahead(self, source: Json, job: Job) -> None:
        """A container that starts before an optional Secret is there runs without it."""
        view, secrets = job.view, job.view.kinds.get("secret")
        known = job.copy.needs if job.copy else frozenset()
        for need in set(needs_in(source.get("spec", {}))) - known:
            if not secrets or need.kind != secrets.name or not is_subdomain(need.name):
                continue
            ahead = Job(view, secrets, Memory(), job.key._replace(name=need.name))
            if ahead.copy or await ahead.sources.get_live_json(ahead.source_key):
                if secrets._follows_users(view):
                    view.awaited[secrets.name, ahead.key] = time.time() + AWAIT_SECONDS
                await _put_ahead(ahead)

    async def wind_down(self, copy: Item, job: Job) -> None:
        """Comes before the deletion of a copy that is no longer wanted, and may put that off."""
        # What was deleted or is to be skipped goes, whoever uses it.
        if not (self._follows_users(job.view) and job.source):
            return
        if Policy.DENY_LIST.exclusion(annotations_of(await job.whole(job.sources, job.source))):
            return
        kube, need = job.view.runtime.kube(job.member), Need(self.name, job.name)
        # A sandbox outlives its pool's template.
        has_sandboxes = job.view.is_served(Collection(SANDBOXES, in_hub=False), job.member)
        if has_sandboxes and await hosting.is_in_use(kube, copy.key.namespace, need):
            raise Superseded(time.time() + hosting.RECHECK_SECONDS)
        pods = [pod async for pod in kube.items(PODS, copy.key.namespace, labels=f"!{SANDBOX_ID_LABEL}")]
        if self.is_used(job):  # By now.
            raise Superseded
        for pod in pods:
            if pod["status"].get("phase") not in FINAL_PHASES and need in needs_in(pod["spec"]):
                job.complain(
                    f"only the member's pod {pod['metadata']['name']} uses it, so its copy gets no updates "
                    f"and goes with that pod, unless it is annotated {ALLOW_ANNOTATION}"
                )
                raise Superseded(time.time() + MEMBERS_POD_RECHECK_SECONDS)

    async def fall_back(self, job: Job) -> float | None:
        """For a key whose namespace is not being reflected to that member."""
        return None

    async def while_stale(self, job: Job) -> None:
        return


async def _put_ahead(job: Job) -> None:
    """The Secret's own turn may be doing the same, and it reports a refusal."""
    if job.copy:
        return
    try:
        with contextlib.suppress(Refused):
            await job.kind.reflect(job)
    except Superseded:
        if not job.copy:
            raise


def annotations_of(obj: Json) -> dict[str, str]:
    annotations: dict[str, str] = obj["metadata"].get("annotations", {})
    return annotations
