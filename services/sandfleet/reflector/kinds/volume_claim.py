import contextlib

from sandfleet.kube import HUB, Conflict, Json
from sandfleet.kube.resource import VOLUME_CLAIMS, VOLUMES
from sandfleet.reflector.fields import copied
from sandfleet.reflector.job import Job, Refused, Superseded
from sandfleet.reflector.kinds.base import Kind, annotations_of
from sandfleet.reflector.origin import Origin
from sandfleet.reflector.storage import placeholder_for, placeholder_name
from sandfleet.resources.names import ACCEPT_LOSS_ANNOTATION
from sandfleet.resources.offloading import NODE_PREFIX, SELECTED_NODE, node_name

# On a claim whose copy has gone: the member that had it.
LOST_ANNOTATION = "sandfleet.io/volume-lost"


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
        if job.source and not job.copy and job.source.node != node_name(job.member):
            return None
        source = await job.whole_source()
        # Its data is in the copy, so only the end of the claim removes that.
        if not source or not (job.copy or self._is_for_here(source, job)):
            return None
        copy = await job.whole_copy(source)
        if not copy and "deletionTimestamp" in source["metadata"]:
            return None
        notes = annotations_of(source)
        is_lost = "volumeName" in source["spec"] and not copy
        # An acceptance counts only for a loss that has been shown.
        if is_lost and not (LOST_ANNOTATION in notes and notes.get(ACCEPT_LOSS_ANNOTATION) == "true"):
            await self._report_loss(source, job)
            return None
        await self.put(source, copy, job)
        if notes.keys() & {LOST_ANNOTATION, ACCEPT_LOSS_ANNOTATION}:
            await _annotate(source, {LOST_ANNOTATION: None, ACCEPT_LOSS_ANNOTATION: None}, job)
        await self._stand_in_for(source, job)
        return None

    async def _report_loss(self, source: Json, job: Job) -> None:
        if LOST_ANNOTATION not in annotations_of(source):
            if await job.copies.fetch(job.copy_key):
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
        spec = source["spec"]
        return (
            self.node_of(source) == node_name(job.member)
            and job.view.links.virtual_node(job.member) is not None
            and spec.get("storageClassName") == job.view.settings.virtual_storage_class
            and spec.get("volumeName") in (None, placeholder_name(source))
        )

    async def _stand_in_for(self, source: Json, job: Job) -> None:
        if "volumeName" not in source["spec"] and "deletionTimestamp" not in source["metadata"]:
            origin = Origin(job.member, self.name, job.namespace, job.name, source["metadata"]["uid"])
            with contextlib.suppress(Conflict):
                await job.view.runtime.kube(HUB).create(
                    VOLUMES, placeholder_for(source, origin, job.view.hub_id)
                )


async def _annotate(source: Json, changes: dict[str, str | None], job: Job) -> None:
    notes = {key: value for key, value in (annotations_of(source) | changes).items() if value is not None}
    await job.set_fields(job.sources, source, {"metadata/annotations": notes})
