import asyncio
import re
import time
from collections.abc import Callable, Iterable, Iterator

from sandfleet.kube import HUB, Denied, Forbidden, Key, KubeError, Rejected
from sandfleet.reflector import metrics
from sandfleet.reflector.copying.contention import Contention
from sandfleet.reflector.copying.errors import Refused, Superseded
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind, Trigger
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.model.node_status import is_unreachable
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.offloading import NODE_PREFIX
from sandfleet.runtime.controller.reconciler import NotYet
from sandfleet.runtime.signals import Signal

JOB_SECONDS = 60
# A namespace that has just been made, or is on its way out.
_TRANSIENT = re.compile('serviceaccount "default" not found|because it is being terminated')


class KindController:
    """Runs one kind: turns changes into keys, and each job's outcome into metrics and notices."""

    def __init__(self, state: ReflectorState, kind: Kind, is_running: Callable[[], bool]) -> None:
        self.due: Signal[[Key]] = Signal()
        self._state = state
        self._kind = kind
        self._is_running = is_running
        self._links = state.links
        self._contention = Contention()
        self._changed_at: dict[Key, float] = {}
        self._deadlines: dict[Key, asyncio.Timeout] = {}
        self._cancelled: set[Key] = set()
        self._by_node = state.caches[kind.sources].index(lambda item: item.node or None)

    def clusters(self) -> Iterable[str]:
        members = [name for name in self._links.in_use() if self._links.is_served(self._kind.copies, name)]
        return members if self._kind.has_fallback else filter(self._links.is_held, members)

    def keys(self) -> Iterator[Key]:
        yield from self._state.keys_of_sources(self._kind, self._state.caches[self._kind.sources].values())
        yield from self._keys_of_copies(self._state.caches[self._kind.copies].values())

    def forget(self) -> None:
        """Drops what is known beyond the caches, which costs only reads."""
        self._contention = Contention()
        self._kind.forget_all()
        self._changed_at.clear()

    async def reconcile(self, key: Key) -> float | None:
        job, changed_at = Job(self._state, self._kind, key, self._contention), self._changed_at.pop(key, None)
        self._contention.blocked.pop(job.copy_key, None)
        try:
            again_at = await self._run(job)
        except Superseded as superseded:
            self._count(job, "written" if job.writer.wrote else "put_off")
            return superseded.again_at
        except (Refused, Rejected) as error:
            job.report.warn_once(str(error))
            self._count(job, "refused", is_error=True)
            return error.again_at if isinstance(error, Refused) else None
        except Exception as error:
            if isinstance(error, Forbidden | Denied) and not _TRANSIENT.search(str(error)):
                job.report.warn_once(f"will be tried again: {error}")
            self._count(job, "failed", is_error=True)
            if changed_at is not None:
                self._changed_at[key] = changed_at
            raise
        if not job.report.has_problem:
            self._state.notices.withdraw(self._kind.name, key)
        if not (job.is_linked and job.source):
            self._kind.forget(key)
        self._count(job, "written" if job.writer.wrote else "unchanged")
        if job.writer.wrote and changed_at is not None:
            metrics.LAG.labels(key.cluster, self._kind.name).observe(time.monotonic() - changed_at)
        return again_at

    async def while_stale(self, key: Key) -> float | None:
        if not self._state.is_leading():
            return None
        try:
            await self._kind.while_stale(Job(self._state, self._kind, key, self._contention))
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
            if job.key in self._cancelled:
                raise Superseded from None
            raise NotYet(f"not done within {JOB_SECONDS} s") from None
        finally:
            del self._deadlines[job.key]
            self._cancelled.discard(job.key)

    def _count(self, job: Job, outcome: str, *, is_error: bool = False) -> None:
        # What is outside the reflected namespaces is counted as one, so that no series is left behind.
        namespace = job.namespace if self._links.get(job.member, job.namespace) else ""
        metrics.ITEMS.labels(job.member, namespace, self._kind.name, outcome).inc()
        if is_error:
            metrics.ERRORS.labels(job.member, namespace, self._kind.name).inc()

    def on_source_change(self, old: Item | None, new: Item | None) -> None:
        self._enqueue_timed(self._state.keys_of_sources(self._kind, filter(None, (old, new))))

    def on_copy_change(self, old: Item | None, new: Item | None) -> None:
        self._enqueue_timed(self._keys_of_copies(filter(None, (old, new))))
        if (changed := new or old) and (waiting := self._contention.blocked.get(changed.key)):
            self._enqueue_timed([waiting])

    def on_related_change(self, trigger: Trigger, old: Item | None, new: Item | None) -> None:
        self._enqueue(trigger(old, new))

    def on_network_policy_change(self, namespace: str) -> None:
        self._enqueue(self._state.keys_in(self._kind, namespace))

    def on_node_change(self, old: Item | None, new: Item | None) -> None:
        before, after = (node and (node.origin, is_unreachable(node)) for node in (old, new))
        if (node := new or old) and before != after:
            member = node.key.name.removeprefix(NODE_PREFIX)
            self._enqueue(item.key._replace(cluster=member) for item in self._by_node[node.key.name])
            copies = self._state.caches[self._kind.copies].values() if after else ()
            self._enqueue_timed(self._keys_of_copies(item for item in copies if item.key.cluster == member))

    def on_link_change(self, member: str, namespace: str) -> None:
        """Cancels the jobs that began under the old link, and queues all of the namespace's keys."""
        for key, deadline in self._deadlines.items():
            if key[:2] == (member, namespace) and not deadline.expired():
                self._cancelled.add(key)
                deadline.reschedule(0)
        state, kind, link = self._state, self._kind, self._links.get(member, namespace)
        if not link:
            self._forget_namespace(member, namespace)
        place = (member, link and link.remote_namespace) if kind.flows_back else (HUB, namespace)
        keys = state.keys_of_sources(kind, state.by_namespace[kind.sources][place])
        self._enqueue(key for key in keys if key.cluster == member)
        self._enqueue(self._keys_of_copies(state.by_origin[kind.copies][member, kind.name, namespace]))

    def _enqueue(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self.due.emit(key)

    def _enqueue_timed(self, keys: Iterable[Key]) -> None:
        """Queues the keys, and starts the clock of the lag metric."""
        for key in keys:
            if self._is_running() and key.cluster in self._state.clusters:
                self._changed_at.setdefault(key, time.monotonic())
            self.due.emit(key)

    def _forget_namespace(self, member: str, namespace: str) -> None:
        metrics.forget_namespace(member, namespace)
        for key in [key for key in self._changed_at if key[:2] == (member, namespace)]:
            del self._changed_at[key]
        self._kind.forget_namespace(member, namespace)
        self._contention.forget_namespace(member, namespace)
        self._state.notices.withdraw_all(self._kind.name, member, namespace)

    def _keys_of_copies(self, copies: Iterable[Item]) -> Iterator[Key]:
        for copy in copies:
            if (origin := copy.origin) and origin.kind == self._kind.name:
                yield Key(origin.member, origin.namespace, origin.name)
