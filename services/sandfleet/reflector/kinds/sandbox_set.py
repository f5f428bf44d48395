import time
from collections.abc import Iterable

from sandfleet.kube import HUB, Json
from sandfleet.reflector.copying.errors import Refused, Superseded
from sandfleet.reflector.fields import annotations_of
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.dependent import Dependent
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.model.references import Reference, references_in
from sandfleet.reflector.policy import Policy
from sandfleet.reflector.state.member_sandboxes import RECHECK_SECONDS, live_sandboxes, withdrawal
from sandfleet.reflector.state.network_policies import NetworkPolicy, describe_escape
from sandfleet.resources import names
from sandfleet.resources.fleet.member_sizes import parse_sizes
from sandfleet.resources.registration.errors import suggestion
from sandfleet.resources.sandboxes.last_good import last_good
from sandfleet.resources.sandboxes.templates import InvalidSpec, fetch_template

# An edit of a SandboxTemplate does not bring its pools' keys back.
POLICY_RECHECK_SECONDS = 60


class SandboxSets(Dependent):
    """Keeps a pool warm in each member that hosts sandboxes. The hub's services fill and serve the copy."""

    name = "sandboxset"
    resource = names.SANDBOX_SETS
    source_kind = "SandboxSet"
    policy = Policy.ALLOW_LIST
    obeys_network_policies = True
    may_be_replaced = False
    dropped_annotations = (names.WITHDRAWN_ANNOTATION,)

    def references_of(self, copy: Json) -> Iterable[Reference]:
        """Also what its last good template uses, from which a stuck rollout refills."""
        good = last_good(copy.get("status", {}))
        return [*super().references_of(copy), *references_in(good.fields if good else {})]

    def exclusion(self, source: Json, job: Job) -> str | None:
        return super().exclusion(source, job) or (
            None if job.link.takes_pools else "is not wanted in the member"
        )

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        try:
            sizes = parse_sizes(annotations_of(source).get(names.REPLICAS_ANNOTATION, ""))
        except ValueError as error:
            raise Refused(f"{names.REPLICAS_ANNOTATION}: {error}") from None
        members = [member.name for member in job.state.links.members.all()]
        if unknown := sorted(sizes.keys() - {"*", *members}):
            hint = suggestion(unknown[0], members)
            job.report.warn_once(f"{names.REPLICAS_ANNOTATION}: there is no member {unknown[0]}{hint}")
        own = source["spec"]["replicas"]
        return {"spec": source["spec"] | {"replicas": sizes.get(job.member, sizes.get("*", own))}}

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        if copy and job.copy and names.WITHDRAWN_ANNOTATION in annotations_of(copy):  # It is wanted again.
            await job.copies.write(
                job.copy, {"metadata": {"annotations": {names.WITHDRAWN_ANNOTATION: None}}}
            )
            raise Superseded
        if escaped := await _escaped_policies(source, job, confirm=not copy):
            if not copy:
                raise Refused(describe_escape(escaped), time.time() + POLICY_RECHECK_SECONDS)
            job.report.warn_once(describe_escape(escaped), "LessConfined")
        return await super().put(source, copy, job)

    async def before_delete(self, copy: Item, job: Job) -> None:
        """Its stock goes at once. It stays, with what it uses, while any of its sandboxes is claimed."""
        if patch := withdrawal(await job.read(job.copies, copy)):
            if await job.copies.write(copy, patch):
                job.report.emit(
                    "pool_withdrawn", "takes no more claims there, and goes when its sandboxes have ended"
                )
            raise Superseded
        kube = job.state.clusters.kube(job.member)
        if await live_sandboxes(kube, copy.key.namespace, f"{names.POOL_LABEL}={job.name}"):
            raise Superseded(time.time() + RECHECK_SECONDS)


async def _escaped_policies(pool: Json, job: Job, *, confirm: bool) -> list[NetworkPolicy]:
    policies = await job.state.network_policies.in_force(job.namespace, confirm=confirm)
    # Ours isolates sandboxes both ways, in members too. Beside it, another policy can only allow more.
    if not policies or any(policy.is_ours for policy in policies):
        return []
    try:
        template = await fetch_template(job.state.clusters.kube(HUB), job.namespace, pool["spec"])
    except InvalidSpec:
        return policies
    labels = (template.pod.get("metadata") or {}).get("labels") or {}
    return [policy for policy in policies if policy.may_select_sandboxes(job.name, labels)]
