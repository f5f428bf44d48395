"""Reconciles each PediaCluster, and the hub's own place in the inventory."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from sandfleet.bus import BusError
from sandfleet.cluster_synchro import draining
from sandfleet.cluster_synchro.negotiation import Wanted
from sandfleet.cluster_synchro.settings import SynchroSettings
from sandfleet.cluster_synchro.status import Findings, Verdict, status_patch, types_in
from sandfleet.cluster_synchro.storage import Storage
from sandfleet.cluster_synchro.synchro import Synchro
from sandfleet.cluster_synchro.validation import ignored_fields, read_wanted
from sandfleet.inventory.model import InventoryError, ResourceType
from sandfleet.kube import HUB, CredentialsError, Forbidden, Json, Key, KubeError, Resource
from sandfleet.kube.inline import Connection
from sandfleet.messages.labels import is_subdomain
from sandfleet.resources.declared import Declared
from sandfleet.resources.fleet.connections import name_problem, read_connection, secret_names
from sandfleet.resources.fleet.connector import Enrolment
from sandfleet.resources.fleet.members import Member, is_removed
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE, NamedSecrets
from sandfleet.resources.names import CLUSTER_FINALIZER
from sandfleet.resources.schemas.cluster_models import parse_resource_list
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.clusters.link_watch import LinkWatch
from sandfleet.runtime.clusters.sharding import RECHECK_SECONDS, ClusterShards
from sandfleet.runtime.controller.reconciler import NotYet
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events

if TYPE_CHECKING:
    from sandfleet.inventory.store import Inventory

LAST_STATUS_SECONDS = 2
WRITE_ATTEMPTS = 3


class Manager:
    def __init__(
        self,
        settings: SynchroSettings,
        clusters: Clusters,
        pedia_clusters: Cache[Declared],
        lists: Cache[Declared],
        shards: ClusterShards,
        links: LinkWatch,
        inventory: "Inventory",
        new_storage: Callable[[str, str, dict[Resource, ResourceType], Callable[[], None]], Storage],
        events: Events,
        is_leading: Callable[[], bool],
    ) -> None:
        self._settings = settings
        self._clusters = clusters
        self._pedia_clusters = pedia_clusters
        self._lists = lists
        self._shards = shards
        self._links = links
        self._inventory = inventory
        self._new_storage = new_storage
        self._events = events
        self._is_leading = is_leading
        self.due: Signal[[Key]] = Signal()
        self.storage_changed: Signal[[str]] = Signal()
        """With a cluster's name, which may be the hub's."""
        self.synchros: dict[str, Synchro] = {}
        self._by_list = pedia_clusters.index(lambda cluster: cluster.spec.get("syncResourcesRefName"))

    async def end_term(self) -> None:
        synchros, self.synchros = self.synchros, {}
        await asyncio.gather(*(self._leave(name, synchro) for name, synchro in synchros.items()))

    def keys(self) -> set[Key]:
        return {*self._pedia_clusters.keys(), *(Key(HUB, "", name) for name in self.synchros if name != HUB)}

    def on_cluster_change(self, old: Declared | None, new: Declared | None) -> None:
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
            self.due.emit(changed.key)

    def on_list_change(self, old: Declared | None, new: Declared | None) -> None:
        if changed := new or old:
            for cluster in self._by_list[changed.key.name]:
                self.due.emit(cluster.key)

    def on_links_change(self) -> None:
        for name, synchro in self.synchros.items():
            found = synchro.findings
            now = self._links.of(name), self._links.working(name), self._links.is_settled
            if found.links is not None and (found.links, found.working_links, found.are_links_known) != now:
                self.due.emit(Key(HUB, "", name))

    @contextlib.contextmanager
    def _reporting_failure(self, cluster: str) -> Iterator[None]:
        try:
            yield
        except (InventoryError, BusError, KubeError) as error:
            self._events.emit("cluster_failed", f"will be tried again: {error}", cluster=cluster)
            raise NotYet(str(error)) from error

    async def reconcile(self, key: Key) -> float | None:
        with self._reporting_failure(key.name):
            return await self._reconcile_member(key)

    async def tidy_up(self) -> None:
        """Finds clusters that are stored but not followed, and forgets old changes."""
        with self._reporting_failure(HUB):
            await self._inventory.migrate()
            for name in (await self._inventory.catalog()).clusters.keys() - self.synchros.keys():
                self.storage_changed.emit(name)
            await self._inventory.expire_changes()

    async def index_hub(self, _: Key) -> float | None:
        with self._reporting_failure(HUB):
            entries = parse_resource_list(self._settings.hub_resources)
            if not entries:
                await self._remove(HUB)
                return None
            if HUB not in self.synchros:
                self._begin(HUB, "", {}).use(self._clusters.kube(HUB))
            synchro = self.synchros[HUB]
            await synchro.sync(Wanted(tuple(entries)))
            return self._next_round(synchro)

    async def _reconcile_member(self, key: Key) -> float | None:
        """From the API server, since the cache has no credentials, and a purge follows from an absence."""
        whole = await self._pedia_clusters.get_live_json(key)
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
                self._events.emit(
                    "cluster_refused", f"PediaCluster {key.name}: {problem}", reason=invalid.reason
                )
            return None
        if not cluster.deleting and not await self._set_finalizer(whole, present=True):
            return time.time()
        synchro = self.synchros.get(key.name)
        if synchro and synchro.uid != cluster.uid:
            await self._remove(key.name)
        synchro = self.synchros.get(key.name) or self._begin(key.name, cluster.uid, cluster.status)
        synchro.findings.sharding_name = self._settings.sharding_name or None
        synchro.findings.links = self._links.of(key.name) if Member.read(HUB, whole).has_connector else None
        synchro.findings.working_links = self._links.working(key.name)
        synchro.findings.are_links_known = self._links.is_settled
        await self._sync(synchro, cluster, whole)
        await self._guard_workloads(synchro, whole)
        await self._drop_replaced_certificates(synchro, whole)
        await self._report(cluster, synchro.findings)
        if synchro.draining.is_nearly_done:
            return time.time() + draining.RECHECK_SECONDS
        return self._next_round(synchro)

    async def _guard_workloads(self, synchro: Synchro, whole: Json) -> None:
        """If the object has changed during the round, the write fails and the next round repeats it."""
        if changes := await synchro.draining.changes(Member.read(HUB, whole), synchro.healthy_kube):
            await self._pedia_clusters.write(Declared.read(HUB, whole), {"metadata": changes})
            self.due.emit(Key.of(HUB, whole))
        synchro.findings.draining = synchro.draining.waits_for

    async def _drop_replaced_certificates(self, synchro: Synchro, whole: Json) -> None:
        """This ends a connector's rotation. A write that fails is repeated in the next round."""
        listed, found = Enrolment.read(whole["metadata"].get("annotations", {})), synchro.findings
        if (
            listed
            and found.are_links_known
            and (kept := listed.without_replaced(found.links or ())) != listed
        ):
            patch = {"metadata": {"annotations": kept.annotations()}}
            await self._pedia_clusters.write(Declared.read(HUB, whole), patch)

    async def _hand_over(self, name: str) -> None:
        """Its rows stay. Its status says that nobody follows it, until the other shard does."""
        if synchro := self.synchros.pop(name, None):
            await self._leave(name, synchro, "it has passed to another shard")

    async def _sync(self, synchro: Synchro, cluster: Declared, whole: Json) -> None:
        settings, found = self._settings, synchro.findings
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
        hub, namespace = self._clusters.kube(HUB), self._settings.system_namespace

        def is_in_use(secret: str) -> bool:
            clusters = filter(None, map(self._pedia_clusters.get, self._pedia_clusters.keys()))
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
        storage = self._new_storage(name, uid, types_in(status), lambda: self.storage_changed.emit(name))
        self.synchros[name] = Synchro(
            self._clusters, self._events, self._settings.probe_seconds, name, uid, storage, status
        )
        return self.synchros[name]

    def _next_round(self, synchro: Synchro) -> float:
        if synchro.retry:
            raise NotYet(synchro.retry)
        return synchro.due_at or time.time() + self._settings.probe_seconds

    async def _remove(self, name: str) -> None:
        if synchro := self.synchros.pop(name, None):
            await synchro.close()
        await self._inventory.migrate()
        record = (await self._inventory.catalog()).clusters.get(name)
        if synchro or record:
            storage = self._new_storage(name, record.uid if record else "", {}, lambda: None)
            await storage.load()
            await storage.purge()
            self._events.emit("cluster_removed", "was removed, with all that was stored", cluster=name)

    async def _set_finalizer(self, whole: Json, *, present: bool) -> bool:
        """False if the object has changed meanwhile."""
        finalizers = whole["metadata"].get("finalizers", [])
        if (CLUSTER_FINALIZER in finalizers) == present:
            return True
        wanted = (
            [*finalizers, CLUSTER_FINALIZER] if present else [f for f in finalizers if f != CLUSTER_FINALIZER]
        )
        cluster = Declared.read(HUB, whole)
        written = await self._pedia_clusters.write(cluster, {"metadata": {"finalizers": wanted}})
        if written and present:
            self._events.emit("cluster_added", "is now followed", cluster=cluster.key.name)
        return written is not None

    async def _report(self, known: Declared, found: Findings) -> bool:
        """Whether it wrote. Findings are never put on a spec other than the one that they came from."""
        for _ in range(WRITE_ATTEMPTS):
            cluster = self._pedia_clusters.get(known.key)
            if cluster is None or (cluster.uid, cluster.generation) != (known.uid, known.generation):
                return False
            if (patch := status_patch(cluster, found, time.time())) is None:
                return False
            if await self._pedia_clusters.write_status(cluster, patch):
                return True
        raise NotYet("its status keeps being changed by somebody else")

    async def _leave(self, name: str, synchro: Synchro, why: str = "cluster-synchro stops") -> None:
        """A replica that has lost its lease says nothing, since another may lead already."""
        await synchro.close()
        cluster = self._pedia_clusters.get(Key(HUB, "", name))
        if self._is_leading() and cluster and cluster.uid == synchro.uid:
            self._events.emit("cluster_not_ready", why, cluster=name, reason="Shutdown")
            with contextlib.suppress(KubeError, NotYet, TimeoutError):
                async with asyncio.timeout(LAST_STATUS_SECONDS):
                    await self._report(cluster, synchro.shut_down())
