import time
from collections.abc import Iterable
from urllib.parse import urlsplit

from sandfleet.kube import HUB, Conflict, Denied, Forbidden, Json, Key, Rejected
from sandfleet.kube.resource import PODS
from sandfleet.reflector.copying.errors import Refused, Superseded, error_type
from sandfleet.reflector.fields import annotations_of, differing, new_object
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.dependent import Dependent
from sandfleet.reflector.kinds.pod import api_access, pod_spec, pod_status
from sandfleet.reflector.kinds.pod.pod_status import RESTARTS_ANNOTATION, is_finished
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.model.node_status import UNREACHABLE, is_unreachable
from sandfleet.reflector.model.references import Reference, references_in
from sandfleet.reflector.state import notices
from sandfleet.reflector.state.network_policies import describe_escape
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.sandboxes import confinement
from sandfleet.runtime.settings import split_address

OFFLOADED_LABEL = "liqo.io/shadowPod"
CONFINEMENT_RECHECK_SECONDS = 60
_NO_NAMESPACE_YET = "its namespace is not ready in the member: see the NamespaceOffloading"


class Pods(Dependent):
    """Does for the pods on a virtual Node what a kubelet would, with the member as its runtime."""

    name = "pod"
    resource = PODS
    source_kind = "Pod"
    has_policy = False
    has_fallback = True
    is_for_one_member = True
    obeys_network_policies = True
    may_be_replaced = False
    dropped_labels = (OFFLOADED_LABEL,)
    dropped_annotations = (RESTARTS_ANNOTATION,)
    memory: dict[Key, str]
    """The version that each pod got from the last report of a refusal."""

    def scheduled_node(self, obj: Json) -> str:
        return str(obj.get("spec", {}).get("nodeName", ""))

    def references_of(self, copy: Json) -> Iterable[Reference]:
        return references_in(api_access.without_token_secret(copy.get("spec", {}), copy["metadata"]["name"]))

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        if copy:
            return pod_spec.changeable_fields(source, copy)
        address = _hub_address(job.state) if "serviceaccount" in job.state.kinds else None
        return {"spec": pod_spec.spec_for(source, job.link.options.pods, job.state.hub_id, address)}

    async def put(self, source: Json, copy: Json | None, job: Job) -> Json:
        fields = self.metadata(source, job) | self.translate(source, copy, job)
        fields["metadata/annotations"][api_access.NAMESPACE_ANNOTATION] = job.namespace
        restarts = (
            annotations_of(copy).get(RESTARTS_ANNOTATION) if copy else pod_status.earlier_restarts(source)
        )
        if restarts:
            fields["metadata/annotations"][RESTARTS_ANNOTATION] = restarts
        policies = await job.state.network_policies.in_force(job.namespace, confirm=not copy)
        escaped = [each for each in policies if each.selector.matches(source["metadata"].get("labels", {}))]
        if not copy:
            if escaped:
                raise Refused(describe_escape(escaped), time.time() + CONFINEMENT_RECHECK_SECONDS)
            await _check_confinement(fields, job)
            await self.send_secrets_ahead(source, job)
        elif lost := confinement.lost_fields(source["spec"], copy["spec"]):
            job.report.warn_once(f"its copy runs without {', '.join(lost)}: delete the pod", "LessConfined")
        elif escaped:
            job.report.warn_once(describe_escape(escaped), "LessConfined")
        elif unsent := pod_spec.unsent_changes(source, copy):
            job.report.warn_once(f"its copy runs without {', '.join(unsent)}", "FieldsIgnored")
        elif not job.link.is_routed:
            job.report.warn_once(
                f"Pods in other clusters cannot reach it: {notices.WHY_NOT_ROUTED}", notices.NOT_ROUTED
            )
        return await job.writer.write(source, copy, fields)

    async def reflect(self, job: Job) -> float | None:
        if await self._handle_outage(job) or not (pod := await self.source_or_clean_up(job)):
            return None
        if not job.is_members_node(self.node_of(pod)):
            if job.copied_uid not in (None, pod["metadata"]["uid"]):
                await job.read_copy(pod)  # Which deletes that of an earlier pod.
        elif "deletionTimestamp" in pod["metadata"]:
            await self._end(pod, job)
        elif is_finished(pod):
            await self._keep_finished(pod, job)
        else:
            await self._run(pod, job)
        return None

    async def fall_back(self, job: Job) -> float | None:
        if await self._handle_outage(job):
            return None
        pod, links = await job.read_source(), job.state.links
        if not (pod and job.is_members_node(self.node_of(pod))):
            return None
        copies = job.state.by_origin[self.copies][job.member, self.name, job.namespace]
        uid = pod["metadata"]["uid"]
        copy = next((each for each in copies if each.origin and each.origin.uid == uid), None)
        if "deletionTimestamp" in pod["metadata"]:
            await (_stop(copy, pod, job) if copy else _finish_deletion(pod, job))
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
            await job.writer.delete(copy, why)
        is_untouched = pod["status"].get("phase") == "Pending" and not pod_status.has_containers(pod)
        change = pod_status.held_back if is_untouched else pod_status.aborted
        if await _report(pod, change(pod["status"], why, time.time()), job) is not pod:
            job.report.warn(why, notices.DISABLED)
        return None

    async def while_stale(self, job: Job) -> None:
        if job.sources.fresh(HUB) and job.state.links.nodes.fresh(HUB):
            await self._handle_outage(job)

    async def _handle_outage(self, job: Job) -> bool:
        """Takes the pod out of its Services, and leaves it otherwise as it is."""
        if not is_unreachable(job.state.links.virtual_node(job.member)):
            return False
        pod = await job.read_source()
        if pod and job.is_members_node(self.node_of(pod)) and not is_finished(pod):
            await _report(pod, pod_status.unready(pod["status"], UNREACHABLE, time.time()), job)
        return True

    async def _run(self, pod: Json, job: Job) -> None:
        try:
            copy = await job.read_copy(pod) or await self._place(pod, job)
        except (Refused, Rejected, Forbidden, Denied) as error:
            await self._report_refusal(pod, error, job)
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
            pod = await job.writer.set_fields(job.sources, pod, changes)
        await self.put(pod, copy, job)

    async def _report_refusal(self, pod: Json, error: Exception, job: Job) -> None:
        """Each report brings the key back at once, so a refusal whose words vary would never let it rest."""
        is_echo = self.memory.pop(job.key, None) == pod["metadata"]["resourceVersion"]
        if is_echo and isinstance(error, Forbidden | Denied):  # Its retry reports.
            return
        written = await _report(pod, pod_status.held_back(pod["status"], str(error), time.time()), job)
        if written is not pod:
            self.memory[job.key] = written["metadata"]["resourceVersion"]

    async def _place(self, pod: Json, job: Job) -> Json:
        if pod_status.was_placed(pod):
            if await job.copies.get_live_json(job.copy_key):
                raise Superseded
            if pod["spec"]["restartPolicy"] != "Always":
                why = "its copy has been deleted, and may have finished, so it is not run again"
                await _report(pod, pod_status.aborted(pod["status"], why, time.time()), job)
                job.report.warn(why)
                raise Superseded
        elif not job.link.takes_pods:
            raise Refused("the podOffloadingStrategy of its namespace is Local")
        if job.link.options.problem:
            raise Refused(f"the member takes no pods, because of its {job.link.options.problem}")
        await job.confirm_source(pod)
        copy = await self.put(pod, None, job)
        if dropped := pod_spec.dropped_fields(pod):
            job.report.warn(f"its copy runs without {', '.join(dropped)}", "FieldsIgnored")
        return copy

    async def _keep_finished(self, pod: Json, job: Job) -> None:
        """A copy that has finished too stays, for its logs."""
        if job.copy and (copy := await job.read_copy(pod)) and job.copy and not is_finished(copy):
            await job.writer.delete(job.copy, f"its source has {pod['status']['phase'].lower()}")

    async def _end(self, pod: Json, job: Job) -> None:
        if not job.copy:
            await job.copies.get_live_json(job.copy_key)
        copy = await job.read_copy(pod) if job.copy else None
        if not copy:
            await _finish_deletion(pod, job)
            return
        if job.copy:
            await _stop(job.copy, pod, job)
        if not is_finished(pod):
            await _report(pod, pod_status.following(pod, copy, time.time()), job)


async def _check_confinement(fields: Json, job: Job) -> None:
    """Asks the member what it would store."""
    if not confinement.gated_fields(fields["spec"]):
        return
    cluster, namespace, name = job.copy_key
    trial, kube = new_object(PODS, "Pod", namespace, name, fields), job.state.clusters.kube(cluster)
    try:
        stored = await kube.call("POST", PODS.path(namespace), trial, query={"dryRun": "All"})
    except Conflict:
        await job.writer.raise_name_conflict()
    except Rejected as error:
        raise error_type(error)(str(error), error.status) from None
    if lost := confinement.lost_fields(fields["spec"], stored["spec"]):
        message = f"the member would run it without {', '.join(lost)}"
        raise Refused(message, time.time() + CONFINEMENT_RECHECK_SECONDS)


async def _report(pod: Json, status: Json, job: Job) -> Json:
    if not job.state.links.is_routed(job.member):
        # The hub's Services would list them, and send to whichever of its own Pods has the same.
        status = pod_status.without_addresses(status)
    if status == pod["status"]:
        return pod
    written = await job.writer.set_fields(job.sources, pod, {"status": status}, subresource="status")
    if status["phase"] != pod["status"]["phase"]:
        job.report.emit("pod_phase_changed", f"is {status['phase']}", status.get("reason"))
    return written


async def _stop(copy: Item, pod: Json, job: Job) -> None:
    # With no grace the object would go at once, while its containers still ran.
    grace = max(pod["metadata"].get("deletionGracePeriodSeconds", 1), 1)
    await job.writer.delete(copy, "its source is being deleted", grace_seconds=grace)


async def _finish_deletion(pod: Json, job: Job) -> None:
    """Nothing of it runs any more. A Job's finalizer waits for a final phase."""
    if pod["metadata"].get("finalizers") and not is_finished(pod):
        pod = await _report(pod, pod_status.aborted(pod["status"], "it was deleted", time.time()), job)
    source = job.source
    if source and source.uid == pod["metadata"]["uid"] and pod["metadata"].get("deletionGracePeriodSeconds"):
        await job.sources.remove(source, unchanged=False, grace_seconds=0)


def _hub_address(state: ReflectorState) -> tuple[str, int]:
    if state.settings.hub_address:
        return split_address(state.settings.hub_address)
    url = urlsplit(state.clusters.kube(HUB).server)
    return url.hostname or "", url.port or 443
