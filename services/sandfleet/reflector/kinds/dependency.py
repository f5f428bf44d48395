import time
from collections.abc import Iterable, Iterator

from sandfleet.kube import Json, Key
from sandfleet.kube.resource import FINAL_PHASES, PODS
from sandfleet.reflector.copying.errors import Superseded
from sandfleet.reflector.fields import annotations_of
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind, Trigger
from sandfleet.reflector.model.items import Collection, Item
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.model.references import Reference, references_in
from sandfleet.reflector.policy import ALLOW_ANNOTATION, Policy
from sandfleet.reflector.settings import CommonSettings
from sandfleet.reflector.state import member_sandboxes
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.names import SANDBOX_ID_LABEL, SANDBOXES

MEMBERS_POD_RECHECK_SECONDS = 30


class Dependency(Kind):
    """A kind that others refer to. Under an allow-list, an object also goes wherever a copy uses it."""

    def __init__(self) -> None:
        super().__init__()
        self._awaited: dict[Key, float] = {}
        """Until when an object counts as used, for a user that has no copy yet."""

    def _follows_users(self, settings: CommonSettings) -> bool:
        return settings.policy_of(self.name) is Policy.ALLOW_LIST

    def also_reads(self, settings: CommonSettings, enabled: Iterable[KindSpec]) -> Iterable[Collection]:
        return [kind.copies for kind in enabled if kind.uses_others and self._follows_users(settings)]

    def triggers(self, state: ReflectorState) -> Iterable[tuple[Collection, Trigger]]:
        users = self.also_reads(state.settings, state.kinds.values())
        return [(each, self._on_user_change) for each in users]

    def _on_user_change(self, old: Item | None, new: Item | None) -> Iterator[Key]:
        before, after = (item.references if item else frozenset() for item in (old, new))
        for reference in before ^ after:
            if reference.kind == self.name and (user := new or old) and user.origin:
                key = Key(user.origin.member, user.origin.namespace, reference.name)
                if reference in after:
                    self._awaited.pop(key, None)
                yield key

    def is_used(self, job: Job) -> bool:
        """Goes by the copies, so that it holds for as long as a withdrawn pool waits for its sandboxes."""
        if not self._follows_users(job.state.settings):
            return False
        reference = Reference(self.name, job.name)
        return self._awaited.get(job.key, 0) > time.time() or any(
            reference in item.references
            for user in job.state.kinds.values()
            if user.uses_others
            for item in job.state.by_origin[user.copies][job.member, user.name, job.namespace]
        )

    def exclusion(self, source: Json, job: Job) -> str | None:
        why = super().exclusion(source, job)
        if not self._follows_users(job.state.settings):
            return why
        unused = (
            f"{why}, and nothing that is reflected there uses it" if why and not self.is_used(job) else None
        )
        return Policy.DENY_LIST.exclusion(annotations_of(source)) or unused

    async def before_delete(self, copy: Item, job: Job) -> None:
        """Keeps the copy while a sandbox or a pod uses it, unless the source is deleted or skipped."""
        source = await job.read_source() if self._follows_users(job.state.settings) else None
        if not source or Policy.DENY_LIST.exclusion(annotations_of(source)):
            return
        kube, reference = job.state.clusters.kube(job.member), Reference(self.name, job.name)
        # A sandbox outlives its pool's template.
        has_sandboxes = job.state.links.is_served(Collection(SANDBOXES, in_hub=False), job.member)
        if has_sandboxes and await member_sandboxes.is_in_use(kube, copy.key.namespace, reference):
            raise Superseded(time.time() + member_sandboxes.RECHECK_SECONDS)
        pods = [pod async for pod in kube.items(PODS, copy.key.namespace, labels=f"!{SANDBOX_ID_LABEL}")]
        if self.is_used(job):  # By now.
            raise Superseded
        for pod in pods:
            if pod["status"].get("phase") not in FINAL_PHASES and reference in references_in(pod["spec"]):
                job.report.warn_once(
                    f"only the member's pod {pod['metadata']['name']} uses it, so its copy gets no updates "
                    f"and goes with that pod, unless it is annotated {ALLOW_ANNOTATION}"
                )
                raise Superseded(time.time() + MEMBERS_POD_RECHECK_SECONDS)
