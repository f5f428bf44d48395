import re
import time
from collections.abc import Iterable

from sandfleet.kube import Json
from sandfleet.messages.labels import quoted
from sandfleet.reflector.hosting import RECHECK_SECONDS, live_sandboxes, withdrawal
from sandfleet.reflector.items import Item
from sandfleet.reflector.job import Job, Refused, Superseded
from sandfleet.reflector.kinds.base import Kind, annotations_of
from sandfleet.reflector.policy import Policy
from sandfleet.reflector.references import Need, needs_in
from sandfleet.resources import names
from sandfleet.resources.last_good import last_good
from sandfleet.resources.registration.errors import suggestion


class SandboxSets(Kind):
    """Keeps a pool warm in each member that hosts sandboxes. The hub's services fill and serve the copy."""

    name = "sandboxset"
    resource = names.SANDBOX_SETS
    source_kind = "SandboxSet"
    policy = Policy.ALLOW_LIST
    uses_others = True
    may_be_replaced = False
    dropped_annotations = (names.WITHDRAWN_ANNOTATION,)

    def needs_of(self, copy: Json) -> Iterable[Need]:
        """Also what its last good template uses, from which a stuck rollout refills."""
        good = last_good(copy.get("status", {}))
        return [*super().needs_of(copy), *needs_in(good.fields if good else {})]

    def exclusion(self, source: Json, job: Job) -> str | None:
        return super().exclusion(source, job) or (
            None if job.link.takes_pools else "is not wanted in the member"
        )

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        try:
            sizes = parse_sizes(annotations_of(source).get(names.REPLICAS_ANNOTATION, ""))
        except ValueError as error:
            raise Refused(f"{names.REPLICAS_ANNOTATION}: {error}") from None
        members = [member.name for member in job.view.links.members.all()]
        if unknown := sorted(sizes.keys() - {"*", *members}):
            hint = suggestion(unknown[0], members)
            job.complain(f"{names.REPLICAS_ANNOTATION}: there is no member {unknown[0]}{hint}")
        own = source["spec"]["replicas"]
        return {"spec": source["spec"] | {"replicas": sizes.get(job.member, sizes.get("*", own))}}

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        if copy and job.copy and names.WITHDRAWN_ANNOTATION in annotations_of(copy):  # It is wanted again.
            await job.copies.write(
                job.copy, {"metadata": {"annotations": {names.WITHDRAWN_ANNOTATION: None}}}
            )
            raise Superseded
        return await super().put(source, copy, job)

    async def wind_down(self, copy: Item, job: Job) -> None:
        """Its stock goes at once. It stays, with what it uses, while any of its sandboxes is claimed."""
        if patch := withdrawal(await job.whole(job.copies, copy)):
            if await job.copies.write(copy, patch):
                job.tell(
                    "pool_withdrawn", "takes no more claims there, and goes when its sandboxes have ended"
                )
            raise Superseded
        kube = job.view.runtime.kube(job.member)
        if await live_sandboxes(kube, copy.key.namespace, f"{names.POOL_LABEL}={job.name}"):
            raise Superseded(time.time() + RECHECK_SECONDS)


def parse_sizes(text: str) -> dict[str, int]:
    sizes = {}
    for entry in filter(None, map(str.strip, re.split(r"[,\n]", text))):
        if not (found := re.fullmatch(r"([a-z0-9.-]+|\*)\s*=\s*([0-9]{1,9})", entry)):
            raise ValueError(f"{quoted(entry)} must be like edge-1=20, or *=5 for the other members")
        if found[1] == "hub":
            raise ValueError("the hub's own size is spec.replicas")
        sizes[found[1]] = int(found[2])
    return sizes
