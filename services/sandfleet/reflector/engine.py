"""Runs one kind: turns changes on either side into keys, and each key's outcome into metrics and notices."""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator

from sandfleet.kube import HUB, Denied, Forbidden, Key, KubeError, Rejected
from sandfleet.reflector import metrics
from sandfleet.reflector.items import Item
from sandfleet.reflector.job import Job, Memory, Refused, Superseded
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.node_status import is_unreachable
from sandfleet.reflector.view import View
from sandfleet.resources.fleet.offloading import NODE_PREFIX
from sandfleet.runtime.controller.reconciler import NotYet

JOB_SECONDS = 60
# A namespace that has just been made, or is on its way out.
_PASSING = re.compile('serviceaccount "default" not found|because it is being terminated')


class Engine:
    """Its keys have the member, the namespace in the hub and the source's name."""

    def __init__(self, view: View, kind: Kind) -> None:
        self.name = kind.name
        self._view = view
        self._kind = kind
        self._links = view.links
        self._memory = Memory()
        self._heard_at: dict[Key, float] = {}
        self._deadlines: dict[Key, asyncio.Timeout] = {}
        self.loop = view.runtime.reconciler(
            self._reconcile,
            name=kind.name,
            keys=self._keys,
            workers=view.settings.workers_of(kind.name),
            clusters=self._clusters,
            needs=lambda member: view.needs(kind, member),
            while_stale=self._while_stale,
        )
        view.caches[kind.sources].on_change(self._on_source_change)
        view.caches[kind.copies].on_change(self._on_copy_change)
        view.links.changed.connect(self._on_link_change)
        if kind.has_fallback or kind.is_for_one_member:
            self._by_node = view.caches[kind.sources].index(lambda item: item.node or None)
            view.links.nodes.on_change(self._on_node_change)
        kind.follow_others(view, self.loop.enqueue)

    def _clusters(self) -> Iterable[str]:
        members = [name for name in self._links.in_use() if self._view.is_served(self._kind.copies, name)]
        return members if self._kind.has_fallback else filter(self._links.is_held, members)

    def _keys(self) -> Iterator[Key]:
        for item in self._view.caches[self._kind.sources].values():
            yield from self._keys_of_source(item)
        for item in self._view.caches[self._kind.copies].values():
            yield from self._keys_of_copy(item)

    def forget(self) -> None:
        self._memory = Memory()
        self._heard_at.clear()

    async def _reconcile(self, key: Key) -> float | None:
        job, heard_at = Job(self._view, self._kind, self._memory, key), self._heard_at.pop(key, None)
        self._memory.blocked.pop(job.copy_key, None)
        try:
            again_at = await self._run(job)
        except Superseded as superseded:
            self._count(job, "written" if job.wrote else "put_off")
            return superseded.again_at
        except (Refused, Rejected) as error:
            job.complain(str(error))
            self._count(job, "refused", is_error=True)
            return error.again_at if isinstance(error, Refused) else None
        except Exception as error:
            if isinstance(error, Forbidden | Denied) and not _PASSING.search(str(error)):
                job.complain(f"will be tried again: {error}")
            self._count(job, "failed", is_error=True)
            if heard_at is not None:
                self._heard_at[key] = heard_at
            raise
        if not job.has_complaint:
            self._view.notices.withdraw(self.name, key)
        if not (job.is_linked and job.source):
            self._memory.verified.pop(key, None)
        self._count(job, "written" if job.wrote else "unchanged")
        if job.wrote and heard_at is not None:
            metrics.LAG.labels(key.cluster, self.name).observe(time.monotonic() - heard_at)
        return again_at

    async def _while_stale(self, key: Key) -> float | None:
        if not self._view.runtime.leading:
            return None
        try:
            await self._kind.while_stale(Job(self._view, self._kind, self._memory, key))
        except Superseded as superseded:
            return superseded.again_at
        except KubeError as error:
            raise NotYet(str(error)) from error
        return None

    async def _run(self, job: Job) -> float | None:
        try:
            async with asyncio.timeout(JOB_SECONDS) as self._deadlines[job.key]:
                return await (self._kind.reflect(job) if job.is_linked else self._kind.fall_back(job))
        except TimeoutError:
            if self._deadlines[job.key].when() == 0:
                raise Superseded from None
            raise NotYet(f"not done within {JOB_SECONDS} s") from None
        finally:
            del self._deadlines[job.key]

    def _count(self, job: Job, outcome: str, *, is_error: bool = False) -> None:
        # What is outside the reflected namespaces is counted as one, so that no series is left behind.
        namespace = job.namespace if self._links.get(job.member, job.namespace) else ""
        metrics.ITEMS.labels(job.member, namespace, self.name, outcome).inc()
        if is_error:
            metrics.ERRORS.labels(job.member, namespace, self.name).inc()

    def _on_source_change(self, old: Item | None, new: Item | None) -> None:
        for item in filter(None, (old, new)):
            self._hear_of(self._keys_of_source(item))

    def _on_copy_change(self, old: Item | None, new: Item | None) -> None:
        for item in filter(None, (old, new)):
            self._hear_of(self._keys_of_copy(item))
            if waiting := self._memory.blocked.get(item.key):
                self._hear_of([waiting])

    def _on_node_change(self, old: Item | None, new: Item | None) -> None:
        before, after = (node and (node.origin, is_unreachable(node)) for node in (old, new))
        if (node := new or old) and before != after:
            member = node.key.name.removeprefix(NODE_PREFIX)
            for item in self._by_node[node.key.name]:
                self.loop.enqueue(item.key._replace(cluster=member))
            for item in self._view.caches[self._kind.copies].values() if after else ():
                if item.key.cluster == member:
                    self._hear_of(self._keys_of_copy(item))

    def _hear_of(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if self.loop.is_running and key.cluster in self._view.runtime.clusters:
                self._heard_at.setdefault(key, time.monotonic())
            self.loop.enqueue(key)

    def _on_link_change(self, member: str, namespace: str) -> None:
        """What runs on the old terms is cancelled, and everything is looked at again."""
        for key, deadline in self._deadlines.items():
            if key[:2] == (member, namespace) and not deadline.expired():
                deadline.reschedule(0)
        link = self._links.get(member, namespace)
        if not link:
            metrics.forget_namespace(member, namespace)
            self._forget_namespace(member, namespace)
        place = (member, link and link.remote_namespace) if self._kind.flows_back else (HUB, namespace)
        for item in self._view.by_namespace[self._kind.sources][place]:
            for key in self._keys_of_source(item):
                if key.cluster == member:
                    self.loop.enqueue(key)
        for item in self._view.by_origin[self._kind.copies][member, self.name, namespace]:
            for key in self._keys_of_copy(item):
                self.loop.enqueue(key)

    def _forget_namespace(self, member: str, namespace: str) -> None:
        memory, place = self._memory, (member, namespace)
        memory.verified = {key: value for key, value in memory.verified.items() if key[:2] != place}
        memory.blocked = {foreign: key for foreign, key in memory.blocked.items() if key[:2] != place}
        self._heard_at = {key: at for key, at in self._heard_at.items() if key[:2] != place}
        self._view.notices.withdraw_all(self.name, member, namespace)

    def _keys_of_source(self, item: Item) -> list[Key]:
        cluster, namespace, name = item.key
        if self._kind.flows_back:
            link = self._links.into(cluster, namespace)
            return [Key(cluster, link.namespace, name)] if link else []
        members = set() if self._kind.is_for_one_member else set(self._links.members_of(namespace))
        if item.node:
            members.add(item.node.removeprefix(NODE_PREFIX))
        return [Key(member, namespace, name) for member in members]

    def _keys_of_copy(self, item: Item) -> list[Key]:
        origin = item.origin
        is_mine = origin and origin.kind == self.name
        return [Key(origin.member, origin.namespace, origin.name)] if origin and is_mine else []
