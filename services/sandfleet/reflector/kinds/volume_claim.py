import time

from sandfleet.kube import HUB, Json
from sandfleet.kube.resource import VOLUME_CLAIMS, VOLUMES
from sandfleet.messages.labels import is_subdomain
from sandfleet.reflector.copying.errors import Refused, Superseded
from sandfleet.reflector.fields import annotations_of, copied
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.model import placeholders
from sandfleet.reflector.model.items import Item
from sandfleet.resources.fleet.offloading import SELECTED_NODE, node_name
from sandfleet.resources.fleet.origin import Origin
from sandfleet.resources.names import ACCEPT_LOSS_ANNOTATION

# On a claim whose copy has gone: the member that had it.
LOST_ANNOTATION = "sandfleet.io/volume-lost"
PLACEHOLDER_RECHECK_SECONDS = 1


class VolumeClaims(Kind):
    """A claim of the virtual class goes to the member that its first pod is scheduled to, for good."""

    name = "persistentvolumeclaim"
    resource = VOLUME_CLAIMS
    source_kind = "PersistentVolumeClaim"
    has_policy = False
    has_fallback = True
    may_be_replaced = False
    dropped_annotations = (
        SELECTED_NODE,
        LOST_ANNOTATION,
        placeholders.ANNOTATION,
        ACCEPT_LOSS_ANNOTATION,
        "pv.kubernetes.io/bind-completed",
        "pv.kubernetes.io/bound-by-controller",
        "volume.kubernetes.io/storage-provisioner",
        "volume.beta.kubernetes.io/storage-provisioner",
        "volume.beta.kubernetes.io/storage-class",
    )

    def scheduled_node(self, obj: Json) -> str:
        return annotations_of(obj).get(SELECTED_NODE, "")

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        if copy:
            return {}
        spec = source["spec"]
        if "volumeName" not in spec and (spec.get("dataSource") or spec.get("dataSourceRef")):
            raise Refused("its dataSource is in the hub, and its copy would be empty")
        fields = copied(source, "spec/accessModes", "spec/volumeMode", "spec/resources")
        return fields | {"spec/storageClassName": job.link.options.storage_class}

    async def reflect(self, job: Job) -> float | None:
        if job.copy and job.copy.origin and job.copy.origin.uid != (job.source and job.source.uid):
            await self._handle_orphan(job.copy, job.copy.origin, job)
            return None
        if not job.source or not (job.copy or job.source.node == node_name(job.member)):
            return None
        source = await job.read(job.sources, job.source)
        # Its data is in the copy, so only the end of the claim removes that.
        if not (job.copy or self._is_for_here(source, job)):
            return None
        if job.copied_uid not in (None, source["metadata"]["uid"]):
            raise Superseded
        copy = await job.read_copy(source)
        if not copy and "deletionTimestamp" in source["metadata"]:
            return None
        notes = annotations_of(source)
        is_lost = "volumeName" in source["spec"] and not copy
        # An acceptance counts only for a loss that has been shown.
        if is_lost and not (LOST_ANNOTATION in notes and notes.get(ACCEPT_LOSS_ANNOTATION) == "true"):
            await self._report_loss(source, job)
            return None
        copy = await self.put(source, copy, job)
        if notes.keys() & {LOST_ANNOTATION, ACCEPT_LOSS_ANNOTATION}:
            await _annotate(source, {LOST_ANNOTATION: None, ACCEPT_LOSS_ANNOTATION: None}, job)
        return await self._ensure_placeholder(source, copy, job)

    async def _handle_orphan(self, item: Item, origin: Origin, job: Job) -> None:
        """A claim that is absent, or has another UID, may have been deleted. Or the hub was restored."""
        if item.deleting:
            return
        source = await job.sources.get_live_json(job.source_key)
        if source and source["metadata"]["uid"] == origin.uid:
            raise Superseded
        copy = await job.read(job.copies, item)
        if await _was_deleted(copy, job):
            await job.writer.delete(item, "its source was deleted")
        elif source and self._may_adopt(source, job):
            if not self.node_of(source):
                source = await _annotate(source, {SELECTED_NODE: node_name(job.member)}, job)
            await self.put(source, copy, job)
        else:
            _report_kept(item, job)

    async def _report_loss(self, source: Json, job: Job) -> None:
        if LOST_ANNOTATION not in annotations_of(source):
            if await job.copies.get_live_json(job.copy_key):
                raise Superseded
            await _annotate(source, {LOST_ANNOTATION: job.member, ACCEPT_LOSS_ANNOTATION: None}, job)
        job.report.warn_once(
            f"its copy has been deleted, with its data, so its pods wait; for an empty volume, annotate it "
            f"{ACCEPT_LOSS_ANNOTATION}=true",
            "VolumeLost",
        )

    async def fall_back(self, job: Job) -> float | None:
        """Sends the scheduler to look for another node."""
        if not job.source or job.state.links.is_wanted(job.member, job.namespace):
            return None
        source = await job.read(job.sources, job.source)
        if job.source and self._is_for_here(source, job) and "volumeName" not in source["spec"]:
            job.report.warn("its namespace is not offloaded to this member")
            await job.sources.write(job.source, {"metadata": {"annotations": {SELECTED_NODE: None}}})
        return None

    def _is_for_here(self, source: Json, job: Job) -> bool:
        return job.is_members_node(self.node_of(source)) and _is_virtual(source, job)

    def _may_adopt(self, source: Json, job: Job) -> bool:
        """A backup may have left out which member the claim was given to."""
        is_elsewhere = self.node_of(source) not in ("", node_name(job.member))
        return _is_virtual(source, job) and not is_elsewhere and "deletionTimestamp" not in source["metadata"]

    async def _ensure_placeholder(self, source: Json, copy: Json, job: Job) -> float | None:
        """Gives the claim a placeholder, and records that on the copy."""
        hub, uid = job.state.clusters.kube(HUB), source["metadata"]["uid"]
        if not _is_virtual(source, job):
            return None
        placeholder = await hub.get(VOLUMES, "", placeholders.name_for(source))
        if placeholder is None:
            if "deletionTimestamp" in source["metadata"]:
                return None
            origin = Origin(job.member, self.name, job.namespace, job.name, uid)
            placeholder = await hub.create(VOLUMES, placeholders.new_for(source, origin, job.state.hub_id))
        if placeholder["spec"].get("claimRef", {}).get("uid") != uid:
            # It was restored with the former claim's UID, and is about to be released and removed.
            return time.time() + PLACEHOLDER_RECHECK_SECONDS
        if placeholders.recorded_on(copy) != (identity := placeholders.identity_of(placeholder)):
            notes = annotations_of(copy) | {placeholders.ANNOTATION: identity}
            await job.writer.set_fields(job.copies, copy, {"metadata/annotations": notes})
        return None


def _is_virtual(claim: Json, job: Job) -> bool:
    """Whether it is of our class, and not bound to a volume that somebody made by hand."""
    has_class = claim["spec"].get("storageClassName") == job.state.settings.virtual_storage_class
    return has_class and placeholders.name_for(claim).startswith(placeholders.PREFIX)


async def _was_deleted(copy: Json, job: Job) -> bool:
    """Of the claim that the copy was made for, which is not in the hub."""
    recorded = placeholders.recorded_on(copy)
    name = recorded.partition("/")[0]
    placeholder = await job.state.clusters.kube(HUB).get(VOLUMES, "", name) if is_subdomain(name) else None
    return placeholder is not None and placeholders.identity_of(placeholder) == recorded


def _report_kept(copy: Item, job: Job) -> None:
    found = job.state.links.offloading_of(job.namespace)
    if found and job.report.is_new_problem(copy.uid):
        message = (
            f"the volume {copy.key.namespace}/{job.name} is kept, since nothing shows that its claim was "
            "deleted; restore the claim to use it, or delete it in the member"
        )
        job.state.notices.warn_offloading(found, job.member, message, "VolumeKept")


async def _annotate(source: Json, changes: dict[str, str | None], job: Job) -> Json:
    notes = {key: value for key, value in (annotations_of(source) | changes).items() if value is not None}
    return await job.writer.set_fields(job.sources, source, {"metadata/annotations": notes})
