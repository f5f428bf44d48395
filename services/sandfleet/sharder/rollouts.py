"""Reconciles all of one namespace's ShardingConfigs together, since buckets move between them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from sandfleet.kube import HUB, Conflict, Key, Kube, KubeError, NotFound
from sandfleet.kube.resource import PODS
from sandfleet.messages.shards import REPORT_SECONDS
from sandfleet.resources.sharding.ledger import Ledger
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal
from sandfleet.sharder.acceptance import Fault, accept, unrecorded_shards
from sandfleet.sharder.children import keep_children
from sandfleet.sharder.configs import Config
from sandfleet.sharder.leases import LeaseWatch
from sandfleet.sharder.ledger_store import LedgerStore, StoredLedger
from sandfleet.sharder.outcome import Deletion, Outcome, Step
from sandfleet.sharder.report_server import ReportServer
from sandfleet.sharder.rollout import plan
from sandfleet.sharder.rollout_events import RolloutEvents
from sandfleet.sharder.settings import SharderSettings
from sandfleet.sharder.snapshot import Pod, RolloutSnapshot
from sandfleet.sharder.status import rows_of, status_of

MOVING_RECHECK_SECONDS = 0.5


class Rollouts:
    def __init__(
        self,
        settings: SharderSettings,
        hub: Kube,
        configs: Cache[Config],
        pods: Cache[Pod],
        ledgers: LedgerStore,
        report_server: ReportServer,
        events: RolloutEvents,
        needs_pods: Callable[[], bool],
        is_leading: Callable[[], bool],
    ) -> None:
        self._settings = settings
        self._hub = hub
        self._configs = configs
        self._pods = pods
        self._ledgers = ledgers
        self._report_server = report_server
        self._events = events
        self._needs_pods = needs_pods
        self._is_leading = is_leading
        self.due: Signal[[Key]] = Signal()
        self._leases: defaultdict[str, LeaseWatch] = defaultdict(LeaseWatch)
        self._listening_since: dict[str, float] = {}
        self._configs_in = configs.index(lambda config: config.key.namespace)
        self._pods_in = pods.index(lambda pod: pod.key.namespace if pod.labels else None)

    def keys(self) -> Iterable[Key]:
        namespaces = {
            *(c.key.namespace for c in self._configs.values()),
            *self._ledgers.open,
            *self._report_server.heard,
        }
        return [Key(HUB, namespace, "") for namespace in namespaces]

    def end_term(self) -> None:
        for namespace in {*self._ledgers.open, *self._leases, *self._listening_since}:
            self._forget(namespace)

    def _forget(self, namespace: str) -> None:
        self._ledgers.forget(namespace)
        self._leases.pop(namespace, None)
        self._listening_since.pop(namespace, None)

    def look_at(self, namespace: str) -> None:
        self.due.emit(Key(HUB, namespace, ""))

    def on_config_change(self, old: Config | None, new: Config | None) -> None:
        before, after = (c and (c.uid, c.generation, c.deleting, c.root_name) for c in (old, new))
        if (changed := new or old) and before != after:
            self.look_at(changed.key.namespace)

    def on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        for pod in filter(None, (old, new)):
            if pod.labels:
                self.look_at(pod.key.namespace)

    async def find_ledgers(self, _: Key) -> None:
        """A ledger may have outlived its configs."""
        for namespace in await self._ledgers.namespaces():
            self.look_at(namespace)

    async def reconcile(self, key: Key) -> float | None:
        namespace = key.namespace
        stored = await self._ledgers.read(namespace)
        await self._confirm_configs(namespace, stored.ledger)
        configs = self._configs_in[namespace]
        accepted, faults = accept(configs, stored.ledger.accepted)
        snapshot = await self._snapshot(namespace, stored)
        snapshot.unrecorded = unrecorded_shards(configs, accepted, faults)
        outcome = plan(stored.ledger.model_copy(update={"accepted": accepted}), snapshot)
        if outcome.ledger != stored.ledger:
            await self._commit(namespace, stored, outcome)
        for deletion in outcome.deletions:
            await self._evict(deletion, outcome)
        self._report_server.note_plan(
            namespace,
            outcome.blockers,
            lambda id_, heard: id_ in outcome.ledger.entries or heard.at > snapshot.now - snapshot.patience,
        )
        try:
            await keep_children(self._hub, self._configs, configs, set(faults))
        finally:
            await self._report(configs, faults, outcome, snapshot)
        if outcome.ledger == Ledger() and namespace not in self._report_server.heard:
            self._forget(namespace)
            return None
        is_moving = outcome.blockers or outcome.ledger != stored.ledger
        return time.time() + (MOVING_RECHECK_SECONDS if is_moving else REPORT_SECONDS)

    async def _confirm_configs(self, namespace: str, ledger: Ledger) -> None:
        """A new leader's cache may be behind the ledger, and an absence stops pods."""
        if namespace not in self._listening_since:
            await self._configs.relist(HUB, namespace, "", self._configs_in[namespace])
            self._listening_since[namespace] = time.time()
        for name in ledger.accepted:
            if not self._configs.get(Key(HUB, namespace, name)):
                await self._configs.get_live_json(Key(HUB, namespace, name))

    async def _snapshot(self, namespace: str, stored: StoredLedger) -> RolloutSnapshot:
        pods = {pod.uid: pod for pod in self._pods_in[namespace]}
        replicas = {entry.pod_uid: entry.member for entry in stored.ledger.entries.values()}
        has_pods = any(shard.pods for shards in stored.ledger.accepted.values() for shard in shards)
        if has_pods and not self._needs_pods():
            # An invalid edit has dropped the selector, and its last valid version still takes new pods.
            reports = (heard.report for heard in self._report_server.heard.get(namespace, {}).values())
            replicas = {report.pod_uid: report.member for report in reports} | replicas
        for uid, name in replicas.items():
            if uid and uid not in pods:
                pod = await self._pods.get_live(Key(HUB, namespace, name))
                pods |= {uid: pod} if pod and pod.uid == uid else {}
        has_replicas = stored.ledger.entries or namespace in self._report_server.heard
        return RolloutSnapshot(
            holders=await self._leases[namespace].holders(self._hub, namespace) if has_replicas else {},
            now=time.time(),
            heard=dict(self._report_server.heard.get(namespace, {})),
            pods=pods,
            listening_since=max(self._listening_since[namespace], self._report_server.nats_failed_at),
            ledger_since=stored.since,
            patience=self._settings.silent_pod_seconds,
        )

    async def _commit(self, namespace: str, stored: StoredLedger, outcome: Outcome) -> None:
        try:
            await self._ledgers.write(namespace, stored, outcome.ledger)
        except KubeError as error:
            self._events.failed(namespace, outcome.steps, str(error))
            raise
        self._events.done(namespace, outcome.steps)
        for id_, entry in outcome.ledger.entries.items():
            before = stored.ledger.entries.get(id_)
            if entry.granted != (before.granted if before else None):
                await self._report_server.wake(namespace, entry.member)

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
            current = await self._pods.get_live(pod.key)
            if self._is_leading() and current and current.uid == pod.uid and not current.deleting:
                await self._hub.call("POST", PODS.path(namespace, name, "eviction"), eviction)
                self._events.done(namespace, [step])
                await self._pods.get_live_json(pod.key)
        except (NotFound, Conflict):
            await self._pods.get_live_json(pod.key)
        except KubeError as error:
            outcome.blockers[pod.uid] = f"{name} cannot be deleted: {error}"
            self._events.failed(namespace, [step], str(error))

    async def _report(
        self, configs: list[Config], faults: dict[str, Fault], outcome: Outcome, snapshot: RolloutSnapshot
    ) -> None:
        rows = rows_of(outcome, snapshot)
        for planned in configs:
            config = self._configs.get(planned.key)
            if not config or config.deleting or (config.uid, config.spec) != (planned.uid, planned.spec):
                continue
            shards = outcome.ledger.accepted.get(config.root_name or config.name, [])
            if config.root_name:
                shards = [shard for shard in shards if shard.spec.shard == config.name]
            status = status_of(config, shards, rows, faults.get(config.name), snapshot.now)
            patch = dict.fromkeys(config.status) | status
            if status != config.status and await self._configs.write_status(config, patch):
                self._events.status_changed(config, status)
