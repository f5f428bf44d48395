import time
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from sandfleet.kube import HUB, Conflict, Denied, Forbidden, Json, Key, Rejected
from sandfleet.kube.resource import PODS
from sandfleet.reflector import notices
from sandfleet.reflector.fields import differing, new_object
from sandfleet.reflector.items import Item
from sandfleet.reflector.job import Job, Refused, Superseded, error_type
from sandfleet.reflector.kinds import api_access, pod_spec, pod_status
from sandfleet.reflector.kinds.base import Kind, annotations_of
from sandfleet.reflector.kinds.pod_status import RESTARTS_ANNOTATION, is_finished
from sandfleet.reflector.network_policies import describe_escape
from sandfleet.reflector.node_status import UNREACHABLE, is_unreachable
from sandfleet.reflector.references import Need, needs_in
from sandfleet.reflector.view import View
from sandfleet.resources.fleet.offloading import NODE_PREFIX, node_name
from sandfleet.resources.sandboxes import confinement
from sandfleet.runtime.settings import split_address

OFFLOADED_LABEL = "liqo.io/shadowPod"
CONFINEMENT_RECHECK_SECONDS = 60


class Pods(Kind):
    """Does for the pods on a virtual Node what a kubelet would, with the member as its runtime."""

    name = "pod"
    resource = PODS
    source_kind = "Pod"
    has_policy = False
    has_fallback = True
    is_for_one_member = True
    uses_others = True
    may_be_replaced = False
    dropped_labels = (OFFLOADED_LABEL,)
    dropped_annotations = (RESTARTS_ANNOTATION,)

    def is_source(self, obj: Json) -> bool:
        return bool(self.node_of(obj))

    def node_of(self, obj: Json) -> str:
        node: str = obj.get("spec", {}).get("nodeName", "")
        return node if node.startswith(NODE_PREFIX) else ""

    def needs_of(self, copy: Json) -> Iterable[Need]:
        return needs_in(api_access.without_token_secret(copy.get("spec", {}), copy["metadata"]["name"]))

    def follow_others(self, view: View, enqueue: Callable[[Key], None]) -> None:
        def look_again(namespace: str) -> None:
            for pod in view.by_namespace[self.sources][HUB, namespace]:
                if pod.node:
                    enqueue(pod.key._replace(cluster=pod.node.removeprefix(NODE_PREFIX)))

        view.network_policies.on_change(look_again)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        if copy:
            return pod_spec.changeable_fields(source, copy)
        address = _hub_address(job.view) if "serviceaccount" in job.view.kinds else None
        return {"spec": pod_spec.spec_for(source, job.link.placement.pods, job.view.hub_id, address)}

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        fields = self.metadata(source, job) | self.translate(source, copy, job)
        fields["metadata/annotations"][api_access.NAMESPACE_ANNOTATION] = job.namespace
        restarts = (
            annotations_of(copy).get(RESTARTS_ANNOTATION) if copy else pod_status.earlier_restarts(source)
        )
        if restarts:
            fields["metadata/annotations"][RESTARTS_ANNOTATION] = restarts
        policies = await job.view.network_policies.binding(job.namespace, confirm=not copy)
        escaped = [each for each in policies if each.selector.matches(source["metadata"].get("labels", {}))]
        if not copy:
            if escaped:
                raise Refused(describe_escape(escaped), time.time() + CONFINEMENT_RECHECK_SECONDS)
            await _insist_on_confinement(fields, job)
            await self.send_secrets_ahead(source, job)
        elif lost := confinement.lost_fields(source["spec"], copy["spec"]):
            job.complain(f"its copy runs without {', '.join(lost)}: delete the pod", "LessConfined")
        elif escaped:
            job.complain(describe_escape(escaped), "LessConfined")
        elif unsent := pod_spec.unsent_changes(source, copy):
            job.complain(f"its copy runs without {', '.join(unsent)}", "FieldsIgnored")
        return await job.write(source, copy, fields)

    async def reflect(self, job: Job) -> float | None:
        if await self._wait_out_outage(job) or not (pod := await job.whole_source()):
            return None
        if not _is_here(pod, job):
            if job.copy and job.copy.origin and job.copy.origin.uid != pod["metadata"]["uid"]:
                await job.whole_copy(pod)  # Which deletes that of an earlier pod.
        elif "deletionTimestamp" in pod["metadata"]:
            await self._end(pod, job)
        elif is_finished(pod):
            await self._keep_finished(pod, job)
        else:
            await self._run(pod, job)
        return None

    async def fall_back(self, job: Job) -> float | None:
        if await self._wait_out_outage(job) or not job.source:
            return None
        pod, links = await job.whole(job.sources, job.source), job.view.links
        if not _is_here(pod, job):
            return None
        copies = job.view.by_origin[self.copies][job.member, self.name, job.namespace]
        copy = next(
            (each for each in copies if each.origin and each.origin.uid == pod["metadata"]["uid"]), None
        )
        if "deletionTimestamp" in pod["metadata"]:
            await (_stop(copy, pod, job) if copy else _let_go(pod, job))
            return None
        if is_finished(pod):
            return None
        if not links.is_wanted(job.member, job.namespace):
            await links.confirm(job.member, job.namespace)
        if links.is_wanted(job.member, job.namespace):
            if not copy:
                await _report(pod, pod_status.held_back(pod["status"], _NO_NAMESPACE_YET, time.time()), job)
            return None
        why = f"its namespace is not offloaded to {job.member}"
        # Its namespace may stay for as long as a sandbox does, and the pod is about to be replaced.
        if copy and links.members.get(job.member):
            await job.delete(copy, why)
        is_untouched = pod["status"].get("phase") == "Pending" and not pod_status.has_containers(pod)
        change = pod_status.held_back if is_untouched else pod_status.aborted
        if await _report(pod, change(pod["status"], why, time.time()), job) is not pod:
            job.warn(why, notices.DISABLED)
        return None

    async def while_stale(self, job: Job) -> None:
        if job.sources.fresh(HUB) and job.view.links.nodes.fresh(HUB):
            await self._wait_out_outage(job)

    async def _wait_out_outage(self, job: Job) -> bool:
        """Takes the pod out of its Services, and leaves it otherwise as it is."""
        if not is_unreachable(job.view.links.virtual_node(job.member)):
            return False
        pod = job.source and await job.whole(job.sources, job.source)
        if pod and _is_here(pod, job) and not is_finished(pod):
            await _report(pod, pod_status.unready(pod["status"], UNREACHABLE, time.time()), job)
        return True

    async def _run(self, pod: Json, job: Job) -> None:
        try:
            copy = await job.whole_copy(pod) or await self._place(pod, job)
        except (Refused, Rejected, Forbidden, Denied) as error:
            await _hold_back(pod, error, job)
            raise
        # Its node reports the end of a copy that is being deleted, but the pod is not finished by that.
        if "deletionTimestamp" in copy["metadata"]:
            await _report(pod, pod_status.unready(pod["status"], "CopyDeleted", time.time()), job)
            return
        pod = await _report(pod, pod_status.following(pod, copy, time.time()), job)
        if is_finished(pod):
            return
        marks = {
            "metadata/labels": pod["metadata"].get("labels", {}) | {OFFLOADED_LABEL: "true"},
            "spec/tolerations": pod_spec.outlasting_tolerations(pod),
        }
        if changes := differing(pod, marks):
            pod = await job.set_fields(job.sources, pod, changes)
        await self.put(pod, copy, job)

    async def _place(self, pod: Json, job: Job) -> Json:
        if pod_status.was_placed(pod):
            if await job.copies.get_live_json(job.copy_key):
                raise Superseded
            if pod["spec"]["restartPolicy"] != "Always":
                why = "its copy has been deleted, and may have finished, so it is not run again"
                await _report(pod, pod_status.aborted(pod["status"], why, time.time()), job)
                job.warn(why)
                raise Superseded
        elif not job.link.takes_pods:
            raise Refused("the podOffloadingStrategy of its namespace is Local")
        if job.link.placement.problem:
            raise Refused(f"the member takes no pods, because of its {job.link.placement.problem}")
        await job.confirm_source(pod)
        copy = await self.put(pod, None, job)
        if dropped := pod_spec.dropped_fields(pod):
            job.warn(f"its copy runs without {', '.join(dropped)}", "FieldsIgnored")
        return copy

    async def _keep_finished(self, pod: Json, job: Job) -> None:
        """A copy that has finished too stays, for its logs."""
        if job.copy and (copy := await job.whole_copy(pod)) and job.copy and not is_finished(copy):
            await job.delete(job.copy, f"its source has {pod['status']['phase'].lower()}")

    async def _end(self, pod: Json, job: Job) -> None:
        if not job.copy:
            await job.copies.get_live_json(job.copy_key)
        copy = await job.whole_copy(pod) if job.copy else None
        if not copy:
            await _let_go(pod, job)
            return
        if job.copy:
            await _stop(job.copy, pod, job)
        if not is_finished(pod):
            await _report(pod, pod_status.following(pod, copy, time.time()), job)


_NO_NAMESPACE_YET = "its namespace is not ready in the member: see the NamespaceOffloading"


def _is_here(pod: Json, job: Job) -> bool:
    """A real Node of the same name has a kubelet of its own."""
    is_bound = pod["spec"].get("nodeName") == node_name(job.member)
    return is_bound and job.view.links.virtual_node(job.member) is not None


async def _insist_on_confinement(fields: Json, job: Job) -> None:
    """Asks the member what it would store."""
    if not confinement.gated_fields(fields["spec"]):
        return
    cluster, namespace, name = job.copy_key
    trial, kube = new_object(PODS, "Pod", namespace, name, fields), job.view.runtime.kube(cluster)
    try:
        stored = await kube.call("POST", PODS.path(namespace), trial, query={"dryRun": "All"})
    except Conflict:
        await job.yield_to_namesake()
    except Rejected as error:
        raise error_type(error)(str(error), error.status) from None
    if lost := confinement.lost_fields(fields["spec"], stored["spec"]):
        message = f"the member would run it without {', '.join(lost)}"
        raise Refused(message, time.time() + CONFINEMENT_RECHECK_SECONDS)


async def _report(pod: Json, status: Json, job: Job) -> Json:
    if status == pod["status"]:
        return pod
    written = await job.set_fields(job.sources, pod, {"status": status}, subresource="status")
    if status["phase"] != pod["status"]["phase"]:
        job.tell("pod_phase_changed", f"is {status['phase']}", status.get("reason"))
    return written


async def _hold_back(pod: Json, error: Exception, job: Job) -> None:
    """Each report brings the key back at once, so a refusal whose words vary would never let it rest."""
    is_echo = job.memory.verified.pop(job.key, None) == pod["metadata"]["resourceVersion"]
    if is_echo and isinstance(error, Forbidden | Denied):  # Its retry reports.
        return
    written = await _report(pod, pod_status.held_back(pod["status"], str(error), time.time()), job)
    if written is not pod:
        job.memory.verified[job.key] = written["metadata"]["resourceVersion"]


async def _stop(copy: Item, pod: Json, job: Job) -> None:
    # With no grace the object would go at once, while its containers still ran.
    grace = max(pod["metadata"].get("deletionGracePeriodSeconds", 1), 1)
    await job.delete(copy, "its source is being deleted", grace_seconds=grace)


async def _let_go(pod: Json, job: Job) -> None:
    """Nothing of it runs any more. A Job's finalizer waits for a final phase."""
    if pod["metadata"].get("finalizers") and not is_finished(pod):
        pod = await _report(pod, pod_status.aborted(pod["status"], "it was deleted", time.time()), job)
    source = job.source
    if source and source.uid == pod["metadata"]["uid"] and pod["metadata"].get("deletionGracePeriodSeconds"):
        await job.sources.remove(source, unchanged=False, grace_seconds=0)


def _hub_address(view: View) -> tuple[str, int]:
    if view.settings.hub_address:
        return split_address(view.settings.hub_address)
    url = urlsplit(view.runtime.kube(HUB).server)
    return url.hostname or "", url.port or 443
