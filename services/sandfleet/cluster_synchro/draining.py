"""Keeps a member served, by finalizers, for as long as the hub has workloads there."""

from sandfleet.kube import Json, Kube, KubeError
from sandfleet.resources.fleet.members import ABANDON_ANNOTATION, WORKLOAD_FINALIZERS, Member
from sandfleet.resources.fleet.workloads import count_workloads, in_words

RECHECK_SECONDS = 1


class Draining:
    """Of one member."""

    def __init__(self) -> None:
        self.waits_for: str | None = None
        self._found_empty: set[str] = set()

    @property
    def is_nearly_done(self) -> bool:
        return bool(self._found_empty)

    async def changes(self, member: Member, kube: Kube | None) -> Json:
        """Of its metadata. `kube` is None while it does not answer."""
        due = member.due_finalizers
        lapsed = {each for each in member.finalizers if each in WORKLOAD_FINALIZERS} - set(due)
        is_abandoned = bool(lapsed) and member.annotations.get(ABANDON_ANNOTATION) == "true"
        freed = await self._free_of(member, kube, set() if is_abandoned else lapsed)
        kept = [each for each in member.finalizers if each not in (lapsed if is_abandoned else freed)]
        # One that has never answered has no workloads.
        has_answered = kube or member.kubernetes_version
        finalizers = kept + [each for each in due if has_answered and each not in kept]
        if finalizers == member.finalizers:
            return {}
        used_up = {"annotations": {ABANDON_ANNOTATION: None}} if is_abandoned else {}
        return {"finalizers": finalizers, **used_up}

    async def _free_of(self, member: Member, kube: Kube | None, lapsed: set[str]) -> set[str]:
        """It takes two looks, since a claim or a pod may have been on its way at the first."""
        before, self._found_empty, self.waits_for = self._found_empty, set(), None
        if not lapsed:
            return set()
        if kube is None:
            self.waits_for = "the member to say what runs there"
            return set()
        try:
            left = await count_workloads(kube, member.name, lapsed)
        except KubeError as error:
            self.waits_for = f"the member to say what runs there ({error})"
            return set()
        self.waits_for = f"{in_words(left)} to end" if left else None
        self._found_empty = lapsed - left.keys()
        return self._found_empty & before
