import re
import time
from typing import NoReturn

from sandfleet.kube import Conflict, Json, Key, KubeError, NotFound, Rejected
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector.copying.contention import Contention
from sandfleet.reflector.copying.errors import Refused, Superseded, error_type, without_secret_values
from sandfleet.reflector.copying.pair import ObjectPair
from sandfleet.reflector.copying.reporter import Reporter
from sandfleet.reflector.fields import differing, new_object
from sandfleet.reflector.model.items import Item
from sandfleet.resources.fleet.origin import Origin, marked, origin_of
from sandfleet.runtime.caching.cache import Cache

UNWATCHED_SECONDS = 5
_IMMUTABLE = re.compile("field is immutable|may not change once set")


class Writer:
    """Makes the writes of one job, each guarded by the version that the job has read."""

    def __init__(self, pair: ObjectPair, report: Reporter, contention: Contention) -> None:
        self._pair = pair
        self._state, self._copies, self._copy_key = pair.state, pair.copies, pair.copy_key
        self._report = report
        self._contention = contention
        self.wrote = False

    async def write(self, source: Json, present: Json | None, fields: Json) -> Json:
        """Creates the copy, or updates those of these fields that differ."""
        pair = self._pair
        origin = Origin(pair.member, pair.kind.name, pair.namespace, pair.name, source["metadata"]["uid"])
        labels, annotations = fields.pop("metadata/labels", {}), fields.pop("metadata/annotations", {})
        fields |= marked(origin, self._state.hub_id, labels, annotations, present)
        try:
            if present is None:
                return await self._create(fields)
            if "deletionTimestamp" in present["metadata"] or not (changes := differing(present, fields)):
                return present
            return await self._update(source, present, changes)
        except KubeError as error:
            message = str(error)
            if self._pair.kind.copies.resource == SECRETS:
                message = without_secret_values(message, fields)
            raise error_type(error)(message, error.status) from None

    async def set_fields(self, cache: Cache[Item], obj: Json, fields: Json, *, subresource: str = "") -> Json:
        """Updates the source or the copy. Raises `Superseded` if the object has changed meanwhile."""
        key = Key.of((self._copy_key if cache is self._copies else self._pair.source_key).cluster, obj)
        version, kube = int(obj["metadata"]["resourceVersion"]), self._state.clusters.kube(key.cluster)
        self._require_leadership()
        try:
            written = await kube.set_fields(
                cache.resource, *key[1:], version, fields, subresource=subresource
            )
        except (Conflict, NotFound):
            await cache.get_live_json(key)
            raise Superseded from None
        self.wrote = True
        cache.apply_response(key.cluster, written)
        return written

    async def delete(self, copy: Item, why: str, *, grace_seconds: int | None = None) -> None:
        if copy.deleting:
            return
        self._require_leadership()
        if not await self._copies.remove(copy, grace_seconds=grace_seconds):
            raise Superseded
        self.wrote = True
        self._report.emit("reflection_deleted", f"deleted {self._describe_copy(copy.key)}: {why}")

    async def _create(self, fields: Json) -> Json:
        cluster, namespace, name = self._copy_key
        obj = new_object(self._copies.resource, self._pair.kind.copy_kind, namespace, name, fields)
        self._require_leadership()
        try:
            created = await self._state.clusters.kube(cluster).create(self._copies.resource, obj)
        except Conflict:
            await self.raise_name_conflict()
        self.wrote = True
        self._copies.apply_response(cluster, created)
        self._report.emit("reflected", f"created {self._describe_copy()}", "Created")
        return created

    async def raise_name_conflict(self) -> NoReturn:
        found = await self._copies.get_live_json(self._copy_key)
        if found is None or self._pair.is_ours(origin_of(self._copy_key.cluster, found, self._state.hub_id)):
            raise Superseded
        self._contention.blocked[self._copy_key] = self._pair.key
        # In the hub only our own copies are watched.
        again_at = time.time() + UNWATCHED_SECONDS if self._pair.kind.flows_back else None
        raise Refused(f"{self._describe_copy()} is not its copy, and is left as it is", again_at)

    async def _update(self, source: Json, present: Json, changes: Json) -> Json:
        self._contention.pace_repair(self._pair.key, source["metadata"]["resourceVersion"])
        try:
            written = await self.set_fields(self._copies, present, changes)
        except Rejected as error:
            copy = self._pair.copy
            if not (copy and self._pair.kind.may_be_replaced and _IMMUTABLE.search(str(error))):
                raise
            await self.delete(copy, "it differs in what cannot be changed, and is made again")
            raise Superseded from None
        if written["metadata"]["resourceVersion"] != present["metadata"]["resourceVersion"]:
            what = ", ".join(path.replace("/", ".") for path in changes)
            self._report.emit("reflected", f"updated {what} of {self._describe_copy()}", "Updated")
        return written

    def _require_leadership(self) -> None:
        if not self._state.is_leading():
            raise Superseded

    def _describe_copy(self, key: Key | None = None) -> str:
        _, namespace, name = key or self._copy_key
        return f"{self._pair.kind.copy_kind} {namespace}/{name}"
