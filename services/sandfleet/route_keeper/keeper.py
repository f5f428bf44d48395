"""Keeps the route stream equal to the Sandboxes, in both directions."""

import asyncio
from collections.abc import Callable

from prometheus_client import Counter
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError, LatestValueWriter, StreamSpec
from sandfleet.kube import HUB, Key, clock
from sandfleet.messages import subjects
from sandfleet.messages.internal import ROUTES_COMPLETE, Route
from sandfleet.messages.replies import State
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.fleet.offloading import source_by_name
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.route_keeper.settings import RouteKeeperSettings
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.clusters.members import MemberClusters
from sandfleet.runtime.controller.reconciler import Reconciler
from sandfleet.runtime.election.shard_replica import ShardReplica
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import race, wait_for_event

TOMBSTONE_SECONDS = 600
SETTLE_CHECK_SECONDS = 0.05
NEW_CLUSTER_CHECK_SECONDS = 2

WRITES = Counter("sandfleet_route_writes", "Routes published, by state.", ["state"])


def route_of(sandbox: Sandbox, now: float, *, is_direct: bool) -> Route | None:
    """Depends on neither claim nor pool, so it exists while the sandbox is warm and outlives its pool."""
    state = sandbox.state(now)
    if state is State.ENDED or (state is State.STARTING and not sandbox.locked):
        return None
    return Route(
        id=sandbox.id,
        state=state,
        version=sandbox.version,
        cluster=sandbox.key.cluster,
        namespace=sandbox.key.namespace,
        name=sandbox.key.name,
        ip=sandbox.ip if state is State.RUNNING else None,
        connector=not is_direct or None,
        pod_uid=sandbox.pod_uid,
        owner=sandbox.owner,
        agent=sandbox.runs_agent or None,
        firewall=bool(sandbox.firewall) or None,
        previews=sandbox.previews,
        expose_localhost_ports=sandbox.ports.expose_localhost_ports,
        mask_request_host=sandbox.ports.mask_request_host,
        https_ports=sandbox.ports.https_ports,
        token_generation=sandbox.token_generation or None,
        auto_resume=sandbox.auto_resume or None,
        pauses_when_idle=bool(sandbox.idle_seconds) or None,
    )


def _same(wanted: Route | None, published: Route | None) -> bool:
    if wanted is None or published is None:
        return wanted is published
    return vars(wanted) == vars(published) | {"version": wanted.version}


def _summarize(body: bytes) -> Route | None:
    """A tombstone has an id and no name; the marker has neither."""
    try:
        route = Route.model_validate_json(body)
    except ValidationError:
        return None
    return route if route.name or not route.id else None


def _subject(sandbox_id: str) -> str:
    return f"{subjects.ROUTES}.{subjects.token(sandbox_id)}"


def _marker_subject(cluster: str, selector: str) -> str:
    if (cluster, selector) == (HUB, ""):
        return ROUTES_COMPLETE
    return f"{ROUTES_COMPLETE}-{subjects.request_tag(f'{cluster}/{selector}'.encode())}"


class RouteKeeper:
    """Its keys are (cluster, namespace, sandbox id): a Sandbox that is made again is another route."""

    def __init__(
        self,
        settings: RouteKeeperSettings,
        bus: Bus,
        replica: ShardReplica,
        clusters: Clusters,
        members: MemberClusters,
        sandboxes: Cache[Sandbox],
    ) -> None:
        self._settings = settings
        self._bus = bus
        self._replica = replica
        self._clusters = clusters
        self._members = members
        self._sandboxes = sandboxes
        self.due: Signal[[Key]] = Signal()
        self._routed: set[str] = set()
        """The clusters that have had routes in this round."""
        self._deleted: set[str] = set()
        """The ids of those with a route whose deletion we have seen, which needs no confirmation."""
        self._by_id = sandboxes.index(lambda sandbox: sandbox.id)
        self._table = self._new_table()
        self._outdated = asyncio.Event()

    def clusters(self) -> set[str]:
        return {*self._routed, *self._clusters}

    def _new_table(self) -> LatestValueWriter[Route]:
        stream = StreamSpec(
            name=subjects.ROUTES_STREAM,
            subjects=(f"{subjects.ROUTES}.>",),
            replicas=self._settings.stream_replicas,
            latest_only=True,
        )
        return LatestValueWriter(self._bus, stream, f"{subjects.ROUTES}.>", TOMBSTONE_SECONDS)

    async def load_and_keep(self, loop: Reconciler, ready: Callable[[], object]) -> None:
        """Each round starts from what the stream really holds, which is the repair."""
        self._table.clear()
        self._deleted.clear()
        self._table = self._new_table()
        self._outdated.clear()
        await self._table.load(_summarize, None if self._replica.is_whole else self._is_mine)
        self._routed = {route.cluster for route in self._table.live.values() if route.id}
        ready()
        await race(self._until_repair(), loop.run(), self._table.maintain(), self._mark_complete(loop))

    async def _until_repair(self) -> None:
        """Reading a large stream back is costly, and finds nothing unless somebody else has changed it."""
        while not await wait_for_event(self._outdated, self._settings.repair_seconds):
            if not self._routed.issubset(self._clusters) or not await self._table.is_exact():
                return
            now = clock.now()
            for sandbox in self._sandboxes.values():
                if sandbox.expired(now):  # This alone changes a route without an event.
                    self.due.emit(sandbox.key._replace(name=sandbox.id))

    def has_left(self, cluster: str) -> bool:
        """As opposed to a member that cannot be reached, whose routes stay."""
        return self._members.has_left(cluster) and self._replica.leading and self._members.cache.fresh(HUB)

    def _is_mine(self, body: bytes) -> bool:
        """Markers, and tombstones that name no namespace, are every shard's."""
        try:
            namespace = Route.model_validate_json(body).namespace
        except ValidationError:
            return True
        return not namespace or self._replica.owns(source_by_name(namespace))

    async def _mark_complete(self, loop: Reconciler) -> None:
        """Until they see this, gateways keep the routes that they knew before NATS lost them."""
        selector = str(self._replica.slice.of_namespaces)
        while True:
            due = [name for name in self._clusters if _marker_subject(name, selector) not in self._table.live]
            await asyncio.sleep(SETTLE_CHECK_SECONDS if due else NEW_CLUSTER_CHECK_SECONDS)
            for cluster in due:
                if loop.settled(cluster) and not self._outdated.is_set():
                    marker = Route(id="", state="complete", cluster=cluster, complete_for=selector or None)
                    await self._table.write(_marker_subject(cluster, selector), marker.encode(), marker)

    def keys(self) -> set[Key]:
        published = {
            Key(route.cluster, route.namespace, route.id) for route in self._table.live.values() if route.id
        }
        return published | {sandbox.key._replace(name=sandbox.id) for sandbox in self._sandboxes.values()}

    def on_change(self, old: Sandbox | None, new: Sandbox | None) -> None:
        if old and not (new and new.uid == old.uid):
            if _subject(old.id) in self._table.live and self._sandboxes.is_gone(old.key, old.uid):
                self._deleted.add(old.id)
            self.due.emit(Key(old.key.cluster, old.key.namespace, old.id))
        if new:
            self._deleted.discard(new.id)
            self.due.emit(Key(new.key.cluster, new.key.namespace, new.id))

    def on_member_change(self, old: Member | None, new: Member | None) -> None:
        if new and (old is None or old.has_connector != new.has_connector):
            for key in self.keys():
                if key.cluster == new.name:
                    self.due.emit(key)

    async def while_stale(self, key: Key) -> None:
        """A member that has just got a connector may stay silent, and must not be dialled meanwhile."""
        published, member = self._table.live.get(_subject(key.name)), self._members.get(key.cluster)
        if (
            published
            and not published.connector
            and member
            and member.has_connector
            and self._replica.leading
        ):
            route = published.model_copy(update={"connector": True})
            await self._publish(route, route)

    async def reconcile(self, key: Key) -> None:
        published, sandbox = self._table.live.get(_subject(key.name)), self._by_id.first(key.name)
        is_behind = published and (sandbox is None or sandbox.version < published.version)
        if key.name in self._deleted:
            self._deleted.remove(key.name)
        elif published and is_behind and not self.has_left(key.cluster):
            # Our cache may be behind that of whoever published the route.
            found = await self._sandboxes.get_live(Key(key.cluster, published.namespace, published.name))
            sandbox = found if found and found.id == key.name else self._by_id.first(key.name)
        now = clock.now()
        wanted = route_of(sandbox, now, is_direct=self._members.is_direct(key.cluster)) if sandbox else None
        if _same(wanted, published):
            return
        self._routed.add(key.cluster)
        state = sandbox.state(now) if sandbox else State.ENDED
        await self._publish(wanted or Route(id=key.name, state=state, namespace=key.namespace), wanted)

    async def _publish(self, message: Route, kept: Route | None) -> None:
        try:
            await self._table.write(_subject(message.id), message.encode(), kept)
            WRITES.labels(message.state).inc()
        except BusError:
            self._outdated.set()
