"""Reconciles each PediaCluster, and the hub's own place in the inventory."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sandfleet.bus import BusError
from sandfleet.cluster_synchro import draining
from sandfleet.cluster_synchro.negotiation import Wanted
from sandfleet.cluster_synchro.settings import SynchroSettings
from sandfleet.cluster_synchro.status import Findings, Verdict, status_patch, types_in
from sandfleet.cluster_synchro.storage import Storage
from sandfleet.cluster_synchro.synchro import Synchro
from sandfleet.cluster_synchro.validation import ignored_fields, read_wanted
from sandfleet.inventory.model import InventoryError
from sandfleet.kube import HUB, CredentialsError, Forbidden, Json, Key, KubeError
from sandfleet.kube.inline import Connection
from sandfleet.messages.labels import is_subdomain
from sandfleet.resources.declared import Declared
from sandfleet.resources.fleet.connections import name_problem, read_connection, secret_names
from sandfleet.resources.fleet.members import Member, is_removed
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE, NamedSecrets
from sandfleet.resources.names import CLUSTER_FINALIZER, PEDIA_CLUSTERS, SYNC_RESOURCES
from sandfleet.resources.schemas.cluster_models import parse_resource_list
from sandfleet.runtime.clusters.sharding import RECHECK_SECONDS, ClusterShards
from sandfleet.runtime.controller.reconciler import HUB_KEY, NotYet
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.tasks import race

if TYPE_CHECKING:
    from sandfleet.inventory.store import Inventory

# A silent member holds one for the length of its probe, and must hold up no other.
WORKERS = 1000
SWEEP_SECONDS = 60
GATHER_SECONDS = 0.05
FAREWELL_SECONDS = 2
WRITE_ATTEMPTS = 3


class Manager:
    def __init__(self, runtime: Runtime[SynchroSettings], inventory: "Inventory") -> None:
        self.synchros: dict[str, Synchro] = {}
        self._runtime = runtime
        self._inventory = inventory
        self._clusters = runtime.cache(PEDIA_CLUSTERS, Declared.read, where=HUB.__eq__)
        self._lists = runtime.cache(SYNC_RESOURCES, Declared.read, where=HUB.__eq__)
        self._shards = ClusterShards(
            runtime.kube(HUB), runtime.settings, runtime.service.lock, self._clusters
        )
        self._by_list = self._clusters.index(lambda cluster: cluster.spec.get("syncResourcesRefName"))
        self._loop = runtime.reconciler(
            self._reconcile, name="member", keys=self._keys, workers=WORKERS, takes_retry=self._shards.is_ours
        )
        self._hub_loop = runtime.reconciler(self._index_hub, name="hub", keys=lambda: [HUB_KEY])
        self._orphans_loop = runtime.every(SWEEP_SECONDS, self._look_for_orphans, name="orphans")
        self._clusters.on_change(self._on_cluster_change)
        self._lists.on_change(self._on_list_change)

    async def run_term(self) -> None:
        try:
            unnamed = [] if self._runtime.settings.sharding_name else [self._hub_loop, self._orphans_loop]
            await race(*(loop.run() for loop in (self._loop, *unnamed)))
        finally:
            synchros, self.synchros = self.synchros, {}
            await asyncio.gather(*(self._leave(name, synchro) for name, synchro in synchros.items()))

    def _keys(self) -> set[Key]:
        return {*self._clusters.keys(), *(Key(HUB, "", name) for name in self.synchros if name != HUB)}

    def _look_at(self, cluster: str) -> None:
        loop, key = (self._hub_loop, HUB_KEY) if cluster == HUB else (self._loop, Key(HUB, "", cluster))
        loop.enqueue_within(key, GATHER_SECONDS)

    def _on_cluster_change(self, old: Declared | None, new: Declared | None) -> None:
        is_only_status = (
            old
            and new
            and (old.uid, old.generation) == (new.uid, new.generation)
            # Labels and annotations move the version alone.
            and (old.status != new.status or old.version == new.version)
        )
        if (changed := new or old) and (
            is_removed(changed.deleting, changed.finalizers) or not is_only_status
        ):
            self._loop.enqueue(changed.key)

    def _on_list_change(self, old: Declared | None, new: Declared | None) -> None:
        if changed := new or old:
            for cluster in self._by_list[changed.key.name]:
                self._loop.enqueue(cluster.key)

    @contextlib.contextmanager
    def _reporting_failure(self, cluster: str) -> Iterator[None]:
        try:
            yield
        except (InventoryError, BusError, KubeError) as error:
            self._runtime.events.emit("cluster_failed", f"will be tried again: {error}", cluster=cluster)
            raise NotYet(str(error)) from error

    async def _reconcile(self, key: Key) -> float | None:
        with self._reporting_failure(key.name):
            return await self._tend(key)

    async def _look_for_orphans(self) -> None:
        with self._reporting_failure(HUB):
            await self._inventory.migrate()
            for name in (await self._inventory.catalog()).clusters.keys() - self.synchros.keys():
                self._look_at(name)

    async def _index_hub(self, _: Key) -> float | None:
        with self._reporting_failure(HUB):
            entries = parse_resource_list(self._runtime.settings.hub_resources)
            if not entries:
                await self._remove(HUB)
                return None
            if HUB not in self.synchros:
                self._begin(HUB, "", {}).use(self._runtime.kube(HUB))
            synchro = self.synchros[HUB]
            await synchro.sync(Wanted(tuple(entries)))
            return self._next_round(synchro)

    async def _tend(self, key: Key) -> float | None:
        """From the API server, since the cache has no credentials, and a purge follows from an absence."""
        whole = await self._clusters.get_live_json(key)
        cluster, problem = whole and Declared.read(HUB, whole), name_problem(key.name)
        if cluster and not await self._shards.serves(cluster):
            await self._hand_over(key.name)
            return time.time() + RECHECK_SECONDS if self._shards.may_change_hands(cluster) else None
        if whole is None or not cluster or is_removed(cluster.deleting, cluster.finalizers):
            if not problem:
                await self._remove(key.name)
            if whole:
                await self._set_finalizer(whole, present=False)
            return None
        if problem:
            invalid = Verdict(False, "InvalidConfig", problem)
            if await self._report(cluster, Findings(validated=invalid, running=invalid)):
                self._runtime.events.emit(
                    "cluster_refused", f"PediaCluster {key.name}: {problem}", reason=invalid.reason
                )
            return None
        if not cluster.deleting and not await self._set_finalizer(whole, present=True):
            return time.time()
        synchro = self.synchros.get(key.name)
        if synchro and synchro.uid != cluster.uid:
            await self._remove(key.name)
        synchro = self.synchros.get(key.name) or self._begin(key.name, cluster.uid, cluster.status)
        synchro.findings.sharding_name = self._runtime.settings.sharding_name or None
        await self._sync(synchro, cluster, whole)
        await self._guard_workloads(synchro, whole)
        await self._report(cluster, synchro.findings)
        if synchro.draining.is_nearly_done:
            return time.time() + draining.RECHECK_SECONDS
        return self._next_round(synchro)

    async def _guard_workloads(self, synchro: Synchro, whole: Json) -> None:
        """If the object has changed during the round, the write fails and the next round repeats it."""
        if changes := await synchro.draining.changes(Member.read(HUB, whole), synchro.healthy_kube):
            await self._clusters.write(Declared.read(HUB, whole), {"metadata": changes})
            self._loop.enqueue(Key.of(HUB, whole))
        synchro.findings.draining = synchro.draining.waits_for

    async def _hand_over(self, name: str) -> None:
        """Its rows stay. Its status says that nobody follows it, until the other shard does."""
        if synchro := self.synchros.pop(name, None):
            await self._leave(name, synchro, "it has passed to another shard")

    async def _sync(self, synchro: Synchro, cluster: Declared, whole: Json) -> None:
        settings, found = self._runtime.settings, synchro.findings
        try:
            connection, revision = await self._read_connection(whole)
            await synchro.connect(connection)
        except CredentialsError as error:
            await synchro.refuse(str(error))
            return
        referenced = await self._list_named(cluster.spec.get("syncResourcesRefName", ""))
        wanted, found.validated = read_wanted(
            cluster.spec, referenced, allow_all=settings.allow_sync_all_resources
        )
        found.connection_revision, found.ignored = revision, ignored_fields(wanted)
        if not cluster.status.get("conditions"):
            # Ahead of the first probe, which can take long, and so that the watcher connects meanwhile.
            await self._report(cluster, found)
        await synchro.sync(wanted)

    async def _read_connection(self, whole: Json) -> tuple[Connection, str]:
        """This is what lets the other services read the member's Secrets too."""
        hub, namespace = self._runtime.kube(HUB), self._runtime.settings.system_namespace

        def is_in_use(secret: str) -> bool:
            clusters = filter(None, map(self._clusters.get, self._clusters.keys()))
            return any(secret in secret_names(cluster.spec) for cluster in clusters)

        try:
            return await NamedSecrets(hub, MEMBER_SECRETS_ROLE, namespace).call(
                secret_names(whole["spec"]), lambda: read_connection(hub, namespace, whole), is_in_use
            )
        except Forbidden as error:
            raise CredentialsError(f"spec.authenticationFrom: {error}") from None

    async def _list_named(self, name: str) -> Json | None:
        key = Key(HUB, "", name)
        found = self._lists.get(key) or (await self._lists.get_live(key) if is_subdomain(name) else None)
        # One that was too large for NATS has lost its entries.
        if found and "syncResources" not in found.spec:
            return (await self._lists.get_live_json(key) or {}).get("spec")
        return found.spec if found else None

    def _begin(self, name: str, uid: str, status: Json) -> Synchro:
        storage = Storage(
            self._runtime, self._inventory, name, uid, types_in(status), lambda: self._look_at(name)
        )
        self.synchros[name] = Synchro(self._runtime, name, uid, storage, status)
        return self.synchros[name]

    def _next_round(self, synchro: Synchro) -> float:
        if synchro.retry:
            raise NotYet(synchro.retry)
        return synchro.due_at or time.time() + self._runtime.settings.probe_seconds

    async def _remove(self, name: str) -> None:
        if synchro := self.synchros.pop(name, None):
            await synchro.close()
        await self._inventory.migrate()
        record = (await self._inventory.catalog()).clusters.get(name)
        if synchro or record:
            storage = Storage(
                self._runtime, self._inventory, name, record.uid if record else "", {}, lambda: None
            )
            await storage.load()
            await storage.purge()
            self._runtime.events.emit(
                "cluster_removed", "was removed, with all that was stored", cluster=name
            )

    async def _set_finalizer(self, whole: Json, *, present: bool) -> bool:
        """False if the object has changed meanwhile."""
        finalizers = whole["metadata"].get("finalizers", [])
        if (CLUSTER_FINALIZER in finalizers) == present:
            return True
        wanted = (
            [*finalizers, CLUSTER_FINALIZER] if present else [f for f in finalizers if f != CLUSTER_FINALIZER]
        )
        cluster = Declared.read(HUB, whole)
        written = await self._clusters.write(cluster, {"metadata": {"finalizers": wanted}})
        if written and present:
            self._runtime.events.emit("cluster_added", "is now followed", cluster=cluster.key.name)
        return written is not None

    async def _report(self, known: Declared, found: Findings) -> bool:
        """Whether it wrote. Findings are never put on a spec other than the one that they came from."""
        for _ in range(WRITE_ATTEMPTS):
            cluster = self._clusters.get(known.key)
            if cluster is None or (cluster.uid, cluster.generation) != (known.uid, known.generation):
                return False
            if (patch := status_patch(cluster, found, time.time())) is None:
                return False
            if await self._clusters.write_status(cluster, patch):
                return True
        raise NotYet("its status keeps being changed by somebody else")

    async def _leave(self, name: str, synchro: Synchro, why: str = "cluster-synchro stops") -> None:
        """A replica that has lost its lease says nothing, since another may lead already."""
        await synchro.close()
        cluster = self._clusters.get(Key(HUB, "", name))
        if self._runtime.leading and cluster and cluster.uid == synchro.uid:
            self._runtime.events.emit("cluster_not_ready", why, cluster=name, reason="Shutdown")
            with contextlib.suppress(KubeError, NotYet, TimeoutError):
                async with asyncio.timeout(FAREWELL_SECONDS):
                    await self._report(cluster, synchro.shut_down())
