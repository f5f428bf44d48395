"""One object's turn: its source, its copy, and the guarded writes that bring the two together."""

import base64
import re
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

from sandfleet.kube import HUB, Conflict, Forbidden, Json, Key, KubeError, NotFound, Rejected
from sandfleet.kube.resource import SECRETS
from sandfleet.reflector import notices
from sandfleet.reflector.fields import differing, new_object
from sandfleet.reflector.items import Item
from sandfleet.reflector.links import Link
from sandfleet.reflector.origin import Origin, marked, origin_of
from sandfleet.reflector.view import View
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.telemetry.kube_events import Subject

if TYPE_CHECKING:
    from sandfleet.reflector.kinds.base import Kind

# Something in the member may undo each repair at once.
REPAIR_PAUSE_SECONDS = 1
RECHECK_SECONDS = 5
UNWATCHED_SECONDS = 5
_IMMUTABLE = re.compile("field is immutable|may not change once set")
# These come as an invalid object does, but are mended in the member, which no watch shows.
_MENDABLE = re.compile("admission webhook .* denied|ValidatingAdmissionPolicy .* denied|is already allocated")


class Superseded(Exception):
    """Things have moved on, or are about to. That news brings the key back, or else `again_at` does."""

    def __init__(self, again_at: float | None = None) -> None:
        self.again_at = again_at or time.time() + RECHECK_SECONDS


class Refused(Exception):
    """Only a change by somebody else can help. `again_at` is for one that no watch would show."""

    def __init__(self, message: str, again_at: float | None = None) -> None:
        super().__init__(message)
        self.again_at = again_at


@dataclass
class Memory:
    """What a leader knows of one kind beyond the caches. Losing it costs only reads."""

    verified: dict[Key, Hashable] = field(default_factory=dict)
    """The versions at which a Secret was last found right, or a pod was told of a refusal."""
    repaired: dict[Key, tuple[str, float]] = field(default_factory=dict)
    """Oldest first: the source's version at the last update, and its time."""
    blocked: dict[Key, Key] = field(default_factory=dict)
    """By a foreign object's key, the key that waits for its name."""


class Job:
    def __init__(self, view: View, kind: "Kind", memory: Memory, key: Key) -> None:
        """`key` has the member, the namespace in the hub and the source's name."""
        self.view = view
        self.kind = kind
        self.memory = memory
        self.key = key
        self.member, self.namespace, self.name = key
        self.sources, self.copies = view.caches[kind.sources], view.caches[kind.copies]
        self.wrote = False
        self.has_complaint = False
        self._link = view.links.get(self.member, self.namespace)
        here = (HUB, self.namespace)
        there = (self.member, self._link.remote_namespace if self._link else "")
        self.source_key = Key(*(there if kind.flows_back else here), self.name)
        self.copy_key = Key(*(here if kind.flows_back else there), kind.copy_name(key, view.hub_id))

    @property
    def is_linked(self) -> bool:
        return self._link is not None

    @property
    def link(self) -> Link:
        assert self._link
        return self._link

    @property
    def source(self) -> Item | None:
        return self.sources.get(self.source_key)

    @property
    def copy(self) -> Item | None:
        """Ours, and never a namesake."""
        found = self.copies.get(self.copy_key)
        return found if found and self._is_ours(found.origin) else None

    async def whole_source(self) -> Json | None:
        """If there is none, its copy is deleted."""
        if source := self.source:
            return await self.whole(self.sources, source)
        if (copy := self.copy) and await self.sources.get_live_json(self.source_key) is None:
            await self.kind.wind_down(copy, self)
            await self.delete(copy, "its source was deleted")
        return None

    async def whole(self, cache: Cache[Item], item: Item) -> Json:
        obj = item.whole() or await cache.get_live_json(item.key)
        if obj is None:
            raise Superseded
        return obj

    async def confirm_source(self, source: Json) -> None:
        """Before a step that cannot be undone: the API server must have it just as we do."""
        current = await self.sources.get_live_json(self.source_key)
        if current is None or current["metadata"]["resourceVersion"] != source["metadata"]["resourceVersion"]:
            raise Superseded

    async def whole_copy(self, source: Json) -> Json | None:
        """The copy of this very source, or None if its name is free."""
        found = self.copies.get(self.copy_key)
        if found is None:
            return None
        if not self._is_ours(found.origin):
            await self.yield_to_namesake()
        assert found.origin
        if found.origin.uid != source["metadata"]["uid"]:
            await self.confirm_source(source)
            await self.delete(found, "its source was deleted and made again")
            raise Superseded
        present = await self.whole(self.copies, found)
        if origin_of(found.key.cluster, present, self.view.hub_id) != found.origin:
            raise Superseded
        return present

    async def write(self, source: Json, present: Json | None, fields: Json) -> Json:
        """Creates the copy, or updates those of these fields that differ."""
        origin = Origin(self.member, self.kind.name, self.namespace, self.name, source["metadata"]["uid"])
        labels, annotations = fields.pop("metadata/labels", {}), fields.pop("metadata/annotations", {})
        fields |= marked(origin, self.view.hub_id, labels, annotations, present)
        try:
            if present is None:
                return await self._create(fields)
            if "deletionTimestamp" in present["metadata"] or not (changes := differing(present, fields)):
                return present
            return await self._update(source, present, changes)
        except KubeError as error:
            message = str(error)
            if self.kind.copies.resource == SECRETS:
                message = _without_values(message, fields)
            raise error_type(error)(message, error.status) from None

    async def set_fields(self, cache: Cache[Item], obj: Json, fields: Json, *, subresource: str = "") -> Json:
        """Of an object in the hub or in this member, as long as it has not moved on."""
        key = Key.of(self.copy_key.cluster if cache is self.copies else self.source_key.cluster, obj)
        version, kube = int(obj["metadata"]["resourceVersion"]), self.view.runtime.kube(key.cluster)
        self._fence()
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
        self._fence()
        if not await self.copies.remove(copy, grace_seconds=grace_seconds):
            raise Superseded
        self.wrote = True
        self.tell("reflection_deleted", f"deleted {self._describe_copy(copy.key)}: {why}")

    async def exclude(self, source: Json, why: str) -> None:
        """`why` goes on from "it"."""
        if copy := self.copy:
            await self.confirm_source(source)
            await self.kind.wind_down(copy, self)
            await self.delete(copy, f"its source {why}")
            message = f"{self.member}: it {why}, so its copy was deleted"
            if not self.kind.flows_back:
                self.view.runtime.recorder.record(self._subject(), notices.DISABLED, message)
        if self._is_news(why):
            self.tell("reflection_skipped", f"is not reflected: it {why}", notices.DISABLED)

    def complain(self, message: str, reason: str | None = None) -> None:
        """A Warning on the source, once for as long as it stands."""
        if self.source and self._is_news(message):
            self.warn(message, reason)

    def warn(self, message: str, reason: str | None = None) -> None:
        if self.source:
            self.view.notices.warn(self._subject(), self.key, message, reason or self.kind.failure_reason)

    def tell(self, type_: str, message: str, reason: str | None = None) -> None:
        self.view.notices.tell(type_, self.kind.source_kind, self.key, message, reason)

    async def _create(self, fields: Json) -> Json:
        cluster, namespace, name = self.copy_key
        obj = new_object(self.copies.resource, self.kind.copy_kind, namespace, name, fields)
        self._fence()
        try:
            created = await self.view.runtime.kube(cluster).create(self.copies.resource, obj)
        except Conflict:
            await self.yield_to_namesake()
        self.wrote = True
        self.copies.apply_response(cluster, created)
        self.tell("reflected", f"created {self._describe_copy()}", "Created")
        return created

    async def yield_to_namesake(self) -> NoReturn:
        found = await self.copies.get_live_json(self.copy_key)
        if found is None or self._is_ours(origin_of(self.copy_key.cluster, found, self.view.hub_id)):
            raise Superseded
        self.memory.blocked[self.copy_key] = self.key
        # In the hub only our own copies are watched.
        again_at = time.time() + UNWATCHED_SECONDS if self.kind.flows_back else None
        raise Refused(f"{self._describe_copy()} is not its copy, and is left as it is", again_at)

    async def _update(self, source: Json, present: Json, changes: Json) -> Json:
        self._pace_repairs(source["metadata"]["resourceVersion"])
        try:
            written = await self.set_fields(self.copies, present, changes)
        except Rejected as error:
            if not (self.kind.may_be_replaced and _IMMUTABLE.search(str(error)) and (copy := self.copy)):
                raise
            await self.delete(copy, "it differs in what cannot be changed, and is made again")
            raise Superseded from None
        if written["metadata"]["resourceVersion"] != present["metadata"]["resourceVersion"]:
            what = ", ".join(path.replace("/", ".") for path in changes)
            self.tell("reflected", f"updated {what} of {self._describe_copy()}", "Updated")
        return written

    def _pace_repairs(self, source_version: str) -> None:
        repaired, now = self.memory.repaired, time.time()
        while (oldest := next(iter(repaired), None)) and repaired[oldest][1] < now - REPAIR_PAUSE_SECONDS:
            del repaired[oldest]
        version, at = repaired.get(self.key, ("", 0))
        if version == source_version:
            raise Superseded(at + REPAIR_PAUSE_SECONDS)
        repaired.pop(self.key, None)
        repaired[self.key] = (source_version, now)

    def _fence(self) -> None:
        if not self.view.runtime.leading:
            raise Superseded

    def _is_ours(self, origin: Origin | None) -> bool:
        return origin is not None and origin[:4] == (self.member, self.kind.name, self.namespace, self.name)

    def _is_news(self, what: str) -> bool:
        self.has_complaint = True
        return self.view.notices.is_news(self.kind.name, self.key, (self.source and self.source.uid, what))

    def _subject(self) -> Subject:
        uid = self.source.uid if self.source else ""
        return Subject(self.sources.resource, self.kind.source_kind, self.source_key, uid)

    def _describe_copy(self, key: Key | None = None) -> str:
        _, namespace, name = key or self.copy_key
        return f"{self.kind.copy_kind} {namespace}/{name}"


def error_type(error: KubeError) -> type[KubeError]:
    return Forbidden if isinstance(error, Rejected) and _MENDABLE.search(str(error)) else type(error)


def _without_values(message: str, fields: Json) -> str:
    """An admission webhook may quote what it refuses."""
    for encoded in filter(None, (fields.get("data") or {}).values()):
        plain = base64.b64decode(encoded).decode(errors="replace").strip()
        # By their starts, since the message may have been cut short.
        for start in filter(None, (encoded[:8], plain[:8])):
            if start in message:
                message = f"{message[: message.index(start)]}[the rest may quote the Secret]"
    return message
