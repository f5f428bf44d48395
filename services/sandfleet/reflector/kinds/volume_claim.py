import time

from sandfleet.kube import HUB, Json
from sandfleet.kube.resource import VOLUME_CLAIMS, VOLUMES
from sandfleet.messages.labels import is_subdomain
from sandfleet.reflector import storage
from sandfleet.reflector.fields import copied
from sandfleet.reflector.items import Item
from sandfleet.reflector.job import Job, Refused, Superseded
from sandfleet.reflector.kinds.base import Kind, annotations_of
from sandfleet.reflector.origin import Origin
from sandfleet.resources.fleet.offloading import KIND, NODE_PREFIX, SELECTED_NODE, node_name
from sandfleet.resources.names import ACCEPT_LOSS_ANNOTATION, OFFLOADINGS
from sandfleet.runtime.telemetry.kube_events import Subject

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
        storage.PLACEHOLDER_ANNOTATION,
        ACCEPT_LOSS_ANNOTATION,
        "pv.kubernetes.io/bind-completed",
        "pv.kubernetes.io/bound-by-controller",
        "volume.kubernetes.io/storage-provisioner",
        "volume.beta.kubernetes.io/storage-provisioner",
        "volume.beta.kubernetes.io/storage-class",
    )

    def is_source(self, obj: Json) -> bool:
        return bool(self.node_of(obj))

    def node_of(self, obj: Json) -> str:
        node = annotations_of(obj).get(SELECTED_NODE, "")
        return node if node.startswith(NODE_PREFIX) else ""

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        if copy:
            return {}
        spec = source["spec"]
        if "volumeName" not in spec and (spec.get("dataSource") or spec.get("dataSourceRef")):
            raise Refused("its dataSource is in the hub, and its copy would be empty")
        fields = copied(source, "spec/accessModes", "spec/volumeMode", "spec/resources")
        return fields | {"spec/storageClassName": job.link.placement.storage_class}

    async def reflect(self, job: Job) -> float | None:
        if job.copy and job.copy.origin and job.copy.origin.uid != (job.source and job.source.uid):
            await self._outlive_claim(job.copy, job.copy.origin, job)
            return None
        if not job.source or not (job.copy or job.source.node == node_name(job.member)):
            return None
        source = await job.whole(job.sources, job.source)
        # Its data is in the copy, so only the end of the claim removes that.
        if not (job.copy or self._is_for_here(source, job)):
            return None
        if job.copy and job.copy.origin and job.copy.origin.uid != source["metadata"]["uid"]:
            raise Superseded
        copy = await job.whole_copy(source)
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
        return await self._stand_in_for(source, copy, job)

    async def _outlive_claim(self, item: Item, origin: Origin, job: Job) -> None:
        """A claim that is absent, or has another UID, may have been deleted. Or the hub was restored."""
        if item.deleting:
            return
        source = await job.sources.get_live_json(job.source_key)
        if source and source["metadata"]["uid"] == origin.uid:
            raise Superseded
        copy = await job.whole(job.copies, item)
        if await _was_deleted(copy, job):
            await job.delete(item, "its source was deleted")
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
        job.complain(
            f"its copy has been deleted, with its data, so its pods wait; for an empty volume, annotate it "
            f"{ACCEPT_LOSS_ANNOTATION}=true",
            "VolumeLost",
        )

    async def fall_back(self, job: Job) -> float | None:
        """Sends the scheduler to look for another node."""
        if not job.source or job.view.links.is_wanted(job.member, job.namespace):
            return None
        source = await job.whole(job.sources, job.source)
        if job.source and self._is_for_here(source, job) and "volumeName" not in source["spec"]:
            job.warn("its namespace is not offloaded to this member")
            await job.sources.write(job.source, {"metadata": {"annotations": {SELECTED_NODE: None}}})
        return None

    def _is_for_here(self, source: Json, job: Job) -> bool:
        return (
            self.node_of(source) == node_name(job.member)
            and job.view.links.virtual_node(job.member) is not None
            and _is_virtual(source, job)
        )

    def _may_adopt(self, source: Json, job: Job) -> bool:
        """A backup may have left out which member the claim was given to."""
        is_elsewhere = self.node_of(source) not in ("", node_name(job.member))
        return _is_virtual(source, job) and not is_elsewhere and "deletionTimestamp" not in source["metadata"]

    async def _stand_in_for(self, source: Json, copy: Json, job: Job) -> float | None:
        """Gives the claim a placeholder, and records that on the copy."""
        hub, uid = job.view.runtime.kube(HUB), source["metadata"]["uid"]
        if not _is_virtual(source, job):
            return None
        placeholder = await hub.get(VOLUMES, "", storage.placeholder_name(source))
        if placeholder is None:
            if "deletionTimestamp" in source["metadata"]:
                return None
            origin = Origin(job.member, self.name, job.namespace, job.name, uid)
            placeholder = await hub.create(VOLUMES, storage.placeholder_for(source, origin, job.view.hub_id))
        if placeholder["spec"].get("claimRef", {}).get("uid") != uid:
            # It was restored with the former claim's UID, and is about to be released and removed.
            return time.time() + PLACEHOLDER_RECHECK_SECONDS
        if storage.recorded_placeholder(copy) != (identity := storage.identity_of(placeholder)):
            notes = annotations_of(copy) | {storage.PLACEHOLDER_ANNOTATION: identity}
            await job.set_fields(job.copies, copy, {"metadata/annotations": notes})
        return None


def _is_virtual(claim: Json, job: Job) -> bool:
    """Whether it is of our class, and not bound to a volume that somebody made by hand."""
    has_class = claim["spec"].get("storageClassName") == job.view.settings.virtual_storage_class
    return has_class and storage.placeholder_name(claim).startswith(storage.PLACEHOLDER_PREFIX)


async def _was_deleted(copy: Json, job: Job) -> bool:
    """Of the claim that the copy was made for, which is not in the hub."""
    recorded = storage.recorded_placeholder(copy)
    name = recorded.partition("/")[0]
    placeholder = await job.view.runtime.kube(HUB).get(VOLUMES, "", name) if is_subdomain(name) else None
    return placeholder is not None and storage.identity_of(placeholder) == recorded


def _report_kept(copy: Item, job: Job) -> None:
    notices, found = job.view.notices, job.view.links.offloading_of(job.namespace)
    job.has_complaint = True
    if found and notices.is_news(job.kind.name, job.key, copy.uid):
        message = (
            f"the volume {copy.key.namespace}/{job.name} is kept, since nothing shows that its claim was "
            "deleted; restore the claim to use it, or delete it in the member"
        )
        subject = Subject(OFFLOADINGS, KIND, found.key, found.uid)
        notices.warn(subject, found.key._replace(cluster=job.member), message, "VolumeKept")


async def _annotate(source: Json, changes: dict[str, str | None], job: Job) -> Json:
    notes = {key: value for key, value in (annotations_of(source) | changes).items() if value is not None}
    return await job.set_fields(job.sources, source, {"metadata/annotations": notes})
