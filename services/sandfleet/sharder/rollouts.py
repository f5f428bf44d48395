"""Reconciles all of one namespace's ShardingConfigs together, since buckets move between them."""

import time
from collections import defaultdict
from collections.abc import Iterable

from sandfleet.kube import HUB, Conflict, Key, KubeError, NotFound
from sandfleet.kube.resource import PODS
from sandfleet.messages.shards import REPORT_SECONDS
from sandfleet.resources.names import SHARDING_CONFIGS
from sandfleet.resources.sharding.ledger import Ledger
from sandfleet.resources.sharding.slices import PROXY_LABEL
from sandfleet.runtime.caching.cache_set import CacheIn
from sandfleet.runtime.controller.reconciler import HUB_KEY
from sandfleet.runtime.runtime import Runtime
from sandfleet.sharder.acceptance import Fault, accept, unrecorded_shards
from sandfleet.sharder.books import Book, Books
from sandfleet.sharder.children import keep_children
from sandfleet.sharder.configs import Config
from sandfleet.sharder.desk import Desk
from sandfleet.sharder.leases import LeaseWatch
from sandfleet.sharder.outcome import Deletion, Outcome, Step
from sandfleet.sharder.picture import Picture, Pod
from sandfleet.sharder.rollout import plan
from sandfleet.sharder.settings import SharderSettings
from sandfleet.sharder.status import rows_of, status_of
from sandfleet.sharder.voice import Voice

MOVING_RECHECK_SECONDS = 0.5
WORKERS = 8


class Rollouts:
    def __init__(self, runtime: Runtime[SharderSettings]) -> None:
        self._runtime = runtime
        self._hub = runtime.kube(HUB)
        self._books = Books(runtime)
        self._leases: defaultdict[str, LeaseWatch] = defaultdict(LeaseWatch)
        self._listening_since: dict[str, float] = {}
        self.configs = runtime.cache(SHARDING_CONFIGS, Config.read)
        self._with_pods = self.configs.index(lambda config: config.has_pods or None)
        self._configs_in = self.configs.index(lambda config: config.key.namespace)
        self._pods = runtime.cache(PODS, Pod.read, labels=PROXY_LABEL, where=lambda _: self._needs_pods())
        self._pods_in = self._pods.index(lambda pod: pod.key.namespace if pod.labels else None)
        self.desk = Desk(runtime, self._books, self._look_at)
        self.voice = Voice(runtime, self.configs)
        self.loop = runtime.reconciler(
            self._reconcile, name="configs", keys=self._keys, workers=WORKERS, needs=self._needs
        )
        self.ledgers_loop = runtime.reconciler(
            self._find_ledgers, name="ledgers", keys=lambda: [HUB_KEY], needs=self._needs
        )
        self.configs.on_change(self._on_config_change)
        self._pods.on_change(self._on_pod_change)

    def _needs(self, cluster: str) -> Iterable[CacheIn]:
        needs: list[CacheIn] = [(self.configs, HUB)]
        return [*needs, (self._pods, HUB)] if self._needs_pods() else needs

    def _keys(self) -> Iterable[Key]:
        namespaces = {*(c.key.namespace for c in self.configs.values()), *self._books.open, *self.desk.heard}
        return [Key(HUB, namespace, "") for namespace in namespaces]

    def forget(self) -> None:
        for memory in (self._books.open, self._leases, self._listening_since):
            memory.clear()

    def _needs_pods(self) -> bool:
        """Pods other than sandboxes' are watched only for a config that has some."""
        return self._with_pods.count(True) > 0

    def _look_at(self, namespace: str) -> None:
        self.loop.enqueue(Key(HUB, namespace, ""))

    def _on_config_change(self, old: Config | None, new: Config | None) -> None:
        before, after = (c and (c.uid, c.generation, c.deleting, c.root_name) for c in (old, new))
        if (changed := new or old) and before != after:
            self._runtime.caches.adjust()
            self._look_at(changed.key.namespace)

    def _on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            if pod.labels:
                self._look_at(pod.key.namespace)

    async def _find_ledgers(self, _: Key) -> None:
        """A ledger may have outlived its configs."""
        for namespace in await self._books.namespaces():
            self._look_at(namespace)

    async def _reconcile(self, key: Key) -> float | None:
        namespace = key.namespace
        book = await self._books.read(namespace)
        await self._confirm_configs(namespace, book.ledger)
        configs = self._configs_in[namespace]
        accepted, faults = accept(configs, book.ledger.accepted)
        picture = await self._picture(namespace, book)
        picture.unrecorded = unrecorded_shards(configs, accepted, faults)
        outcome = plan(book.ledger.model_copy(update={"accepted": accepted}), picture)
        if outcome.ledger != book.ledger:
            await self._commit(namespace, book, outcome)
        for deletion in outcome.deletions:
            await self._evict(deletion, outcome)
        self.desk.reasons[namespace] = outcome.blockers
        self.desk.keep_only(
            namespace,
            lambda id_, heard: id_ in outcome.ledger.entries or heard.at > picture.now - picture.patience,
        )
        try:
            await keep_children(self._hub, self.configs, configs, set(faults))
        finally:
            await self._report(configs, faults, outcome, picture)
        if outcome.ledger == Ledger() and namespace not in self.desk.heard:
            for memory in (self._books.open, self._leases, self._listening_since):
                memory.pop(namespace, None)
            return None
        is_moving = outcome.blockers or outcome.ledger != book.ledger
        return time.time() + (MOVING_RECHECK_SECONDS if is_moving else REPORT_SECONDS)

    async def _confirm_configs(self, namespace: str, ledger: Ledger) -> None:
        """A new leader's cache may be behind the ledger, and an absence stops pods."""
        if namespace not in self._listening_since:
            await self.configs.relist(HUB, namespace, "", self._configs_in[namespace])
            self._listening_since[namespace] = time.time()
        for name in ledger.accepted:
            if not self.configs.get(Key(HUB, namespace, name)):
                await self.configs.fetch(Key(HUB, namespace, name))

    async def _picture(self, namespace: str, book: Book) -> Picture:
        pods = {pod.uid: pod for pod in self._pods_in[namespace]}
        members = {entry.pod_uid: entry.member for entry in book.ledger.entries.values()}
        has_pods = any(shard.pods for shards in book.ledger.accepted.values() for shard in shards)
        if has_pods and not self._needs_pods():
            # An invalid edit has dropped the selector, and its last valid version still takes new pods.
            reports = (heard.report for heard in self.desk.heard.get(namespace, {}).values())
            members = {report.pod_uid: report.member for report in reports} | members
        for uid, name in members.items():
            if uid and uid not in pods:
                pod = await self._pods.confirm(Key(HUB, namespace, name))
                pods |= {uid: pod} if pod and pod.uid == uid else {}
        has_members = book.ledger.entries or namespace in self.desk.heard
        return Picture(
            holders=await self._leases[namespace].holders(self._hub, namespace) if has_members else {},
            now=time.time(),
            heard=dict(self.desk.heard.get(namespace, {})),
            pods=pods,
            listening_since=max(self._listening_since[namespace], self.desk.deaf_at),
            ledger_since=book.since,
            patience=self._runtime.settings.silent_pod_seconds,
        )

    async def _commit(self, namespace: str, book: Book, outcome: Outcome) -> None:
        try:
            await self._books.write(namespace, book, outcome.ledger)
        except KubeError as error:
            self.voice.failed(namespace, outcome.steps, str(error))
            raise
        self.voice.done(namespace, outcome.steps)
        for id_, entry in outcome.ledger.entries.items():
            before = book.ledger.entries.get(id_)
            if entry.granted != (before.granted if before else None):
                await self.desk.wake(namespace, entry.member)

    async def _evict(self, deletion: Deletion, outcome: Outcome) -> None:
        """So that disruption budgets hold. A failure is a blocker, and holds up no other pod."""
        pod, shard, why = deletion
        _, namespace, name = pod.key
        step = Step("pod_deleted", name, shard, f"is deleted: {why}")
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        try:
            current = await self._pods.confirm(pod.key)
            if self._runtime.leading and current and current.uid == pod.uid and not current.deleting:
                await self._hub.call("POST", PODS.path(namespace, name, "eviction"), eviction)
                self.voice.done(namespace, [step])
                await self._pods.fetch(pod.key)
        except (NotFound, Conflict):
            await self._pods.fetch(pod.key)
        except KubeError as error:
            outcome.blockers[pod.uid] = f"{name} cannot be deleted: {error}"
            self.voice.failed(namespace, [step], str(error))

    async def _report(
        self, configs: list[Config], faults: dict[str, Fault], outcome: Outcome, picture: Picture
    ) -> None:
        rows = rows_of(outcome, picture)
        for planned in configs:
            config = self.configs.get(planned.key)
            if not config or config.deleting or (config.uid, config.spec) != (planned.uid, planned.spec):
                continue
            shards = outcome.ledger.accepted.get(config.root_name or config.name, [])
            if config.root_name:
                shards = [shard for shard in shards if shard.spec.shard == config.name]
            status = status_of(config, shards, rows, faults.get(config.name), picture.now)
            patch = dict.fromkeys(config.status) | status
            if status != config.status and await self.configs.write_status(config, patch):
                self.voice.status_changed(config, status)
