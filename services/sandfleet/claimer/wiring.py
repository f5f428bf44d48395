"""Makes the claimer's parts, and connects them."""

from dataclasses import replace
from functools import partial

from sandfleet.bus import StreamSpec
from sandfleet.claimer.agent_setup.initializer import AgentInitializer
from sandfleet.claimer.agent_setup.preparer import Preparer
from sandfleet.claimer.agent_setup.reinitializer import AgentReinitializer
from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.allocation.checks import ClaimChecks
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.lock_collector import LockCollector
from sandfleet.claimer.allocation.locker import Locker
from sandfleet.claimer.allocation.outcomes import Outcomes
from sandfleet.claimer.allocation.restorer import Restorer
from sandfleet.claimer.allocation.runner import ClaimRunner
from sandfleet.claimer.allocation.setup import Setup
from sandfleet.claimer.allocation.sources.new import NewSource
from sandfleet.claimer.allocation.sources.source import SandboxSource
from sandfleet.claimer.allocation.sources.warm import WarmSource
from sandfleet.claimer.audit.wiring import start_audit
from sandfleet.claimer.frontends.claim_queue import ClaimQueueConsumer
from sandfleet.claimer.frontends.forks import Forks
from sandfleet.claimer.frontends.nats_api import Handler, NatsApi
from sandfleet.claimer.frontends.owner_gauges import OwnerGauges
from sandfleet.claimer.frontends.queue_routing import QUEUED
from sandfleet.claimer.frontends.sandbox_claims.controller import SandboxClaims
from sandfleet.claimer.model.record import KEPT_SECONDS, ClaimKey
from sandfleet.claimer.model.sandbox import read_sandbox
from sandfleet.claimer.model.snapshot import read_snapshot
from sandfleet.claimer.model.steps import Source
from sandfleet.claimer.network.wiring import start_firewalls
from sandfleet.claimer.operations.activity import Activity
from sandfleet.claimer.operations.announcement_keeper import AnnouncementKeeper
from sandfleet.claimer.operations.announcements import AnnouncementOperations
from sandfleet.claimer.operations.audit_recovery import AuditRecovery
from sandfleet.claimer.operations.ending_recorder import EndingRecorder
from sandfleet.claimer.operations.event_search import EventSearch
from sandfleet.claimer.operations.history import history
from sandfleet.claimer.operations.idle_timer import IdleTimer
from sandfleet.claimer.operations.lifecycle import LifecycleOperations
from sandfleet.claimer.operations.network import NetworkOperations
from sandfleet.claimer.operations.pause_driver import PauseDriver
from sandfleet.claimer.operations.pause_timer import PauseTimer
from sandfleet.claimer.operations.queries import Queries
from sandfleet.claimer.operations.release import Releases
from sandfleet.claimer.operations.revoker import Revoker
from sandfleet.claimer.operations.snapshots import SnapshotOperations
from sandfleet.claimer.operations.wakes import Wakes
from sandfleet.claimer.reports.wiring import start_reports
from sandfleet.claimer.scheduling.rate_limit import FairRateLimiter
from sandfleet.claimer.scheduling.stock import Stock
from sandfleet.claimer.scheduling.wait_limits import WaitLimits
from sandfleet.claimer.secrets import wiring as secrets_wiring
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.sharding.wiring import Sharding
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.claimer.state.demand import DemandMeter
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.owners import Owners, owner_of
from sandfleet.claimer.state.peers import (
    BatchReleased,
    ClaimCancelled,
    ClaimReleased,
    SandboxDeleted,
    SandboxWritten,
    UnstoredEnding,
    UnstoredRelease,
)
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.presenter import SandboxPresenter
from sandfleet.claimer.state.recent_releases import RecentReleases
from sandfleet.claimer.state.relist import Relister
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.claimer.state.shares import Trimmer
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.claimer.state.templates import Templates
from sandfleet.claimer.state.unstored import Endings, UnstoredReleases
from sandfleet.claimer.state.warm_stock import WarmStock
from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import NODES
from sandfleet.messages import subjects
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.resources.keys.secret_access import NamespacedSecrets
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import (
    ANNOUNCEMENTS,
    CHECKPOINTS,
    SANDBOX_CLAIMS,
    SANDBOX_OWNERS,
    SANDBOX_SETS,
    SANDBOXES,
    TEMPLATE_BUILDS,
)
from sandfleet.resources.sandboxes.announcement import Announcement
from sandfleet.resources.sandboxes.nodes import Node
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.templates.objects import BuildSummary
from sandfleet.runtime.clusters.link_watch import LinkWatch
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import availability
from sandfleet.runtime.sandboxes.pod_dialer import Connectors, PodDialer
from sandfleet.runtime.tasks import race

WORKERS = 4
# A SandboxClaim's reconcile lasts for as long as its claims wait, which may be minutes.
CLAIM_WORKERS = 10_000
IDLE_WORKERS = 64  # Each may wait for an agent.


async def run(runtime: Runtime[ClaimerSettings]) -> None:
    settings, bus, events, now = runtime.settings, runtime.bus, runtime.events, clock.now
    kube, connections, spawn = runtime.kube, runtime.clusters, runtime.spawn
    has_caches = partial(runtime.loaded, HUB)

    def is_serving() -> bool:
        return runtime.in_service.is_set() and has_caches()

    async def wait_until_serving() -> None:
        await runtime.in_service.wait()
        await runtime.wait_until(has_caches)

    # State, which both halves share.
    sharding = Sharding(runtime)
    keys, nats_clock = Keyring(settings.signing_keys.get_secret_value()), NatsClock(bus)
    peers = sharding.peers()
    sandboxes = sharding.cache(SANDBOXES, partial(read_sandbox, keys))
    nodes = runtime.cache(NODES, Node.read)
    claim_objects = runtime.cache(SANDBOX_CLAIMS, Declared.read, where=HUB.__eq__)
    owners = Owners(settings, runtime.cache(SANDBOX_OWNERS, Declared.read, where=HUB.__eq__))
    pool_objects = sharding.cache(SANDBOX_SETS, Pool.read)
    index = SandboxIndex(sandboxes, spawn)
    links = LinkWatch(bus)
    clusters = ClusterSelection(
        connections, runtime.hosts, links, runtime.loaded, runtime.wait_until, events, sandboxes
    )
    pools = Pools(
        kube, runtime.can_write, settings.hub_namespaces, pool_objects, index, clusters, runtime.owns
    )
    # An owner's builds, snapshots and announcements span namespaces, so every shard has them all.
    builds = runtime.cache(
        TEMPLATE_BUILDS, BuildSummary.read, where=HUB.__eq__, optional=True, all_shards=True
    )
    templates = Templates(bus, spawn, builds, pools, owners)
    stock = WarmStock(
        sandboxes, nodes, partial(Stock, settings.lock_concurrency, pools.current_revision, now)
    )
    ended, relister = Endings(bus, peers), Relister(sandboxes, clusters)
    records, relist_claimed = sharding.records(sandboxes, clusters, relister)
    unstored = UnstoredReleases(kube(HUB), settings.system_namespace, peers, nats_clock)
    recent = RecentReleases(peers, nats_clock)
    finder = SandboxFinder(index, relister, clusters, records, ended, now)
    audit = start_audit(runtime, keys, index.by_id.first)
    writer = SandboxWriter(kube, bus, sandboxes, peers, ended, now, audit.sandboxes)
    checkpoints = runtime.cache(CHECKPOINTS, read_snapshot, where=HUB.__eq__, optional=True, all_shards=True)
    presenter = SandboxPresenter(
        keys, settings.gateway_url.rstrip("/"), settings.domain, owners, clusters, finder, checkpoints, now
    )
    signer = AgentKeys(kube(HUB), settings.system_namespace)
    secrets = NamespacedSecrets(kube(HUB), runtime.service.name, settings.system_namespace)
    dialer = PodDialer(Connectors(settings.connector_server, keys), runtime.hosts.is_direct)
    agents = AgentInitializer(kube, settings.system_namespace, keys, pools, signer, secrets, dialer)
    snapshots = Snapshots(kube(HUB), bus, checkpoints, spawn, now)
    preparer = Preparer(index, writer, pools, snapshots, signer, dialer, clusters.lacks_link, events, spawn)
    owner_secrets = secrets_wiring.start_secrets(runtime, owners, keys, audit)
    headers = owner_secrets.headers
    firewalls = start_firewalls(runtime, index, pools, signer, dialer, owner_secrets)
    pusher = firewalls.pusher

    # Allocation.
    quota = sharding.connect(finder, owners, snapshots, firewalls.reporter)
    create_limit = FairRateLimiter(settings.creates_per_second)
    limits = WaitLimits(settings.max_waiting, settings.max_waiting_megabytes << 20, settings.owner_share)
    demand = DemandMeter(bus)
    sources: dict[Source, SandboxSource] = {
        Source.WARM: WarmSource(pools, stock.by_cluster, clusters, demand),
        Source.NEW: NewSource(kube, sandboxes, pools, clusters, owners, quota, create_limit),
    }
    checks = ClaimChecks(
        owners, pools, agents, quota, records, unstored, recent, bus, nats_clock, headers, firewalls.policies
    )
    locker = Locker(keys, sandboxes, writer, quota, headers)
    setup = Setup(index, writer, agents, preparer, pusher)
    outcomes = Outcomes(presenter, nats_clock, demand, pusher)
    restorer = Restorer(kube, snapshots, pools, setup)
    runner = ClaimRunner(
        index, clusters, checks, sources, locker, setup, restorer, outcomes, nats_clock, templates
    )
    claims = ActiveClaims(runner, lambda claim: ClaimRun(claim, records, limits, events, now))
    collector = LockCollector(connections, events, index, records, writer, claims.is_running, now)

    # Operations on sandboxes that were handed out.
    reinitializer = AgentReinitializer(bus, events, spawn, index, agents, pusher.push, now)
    revoker, pause_timer = Revoker(owners, index, writer, events), PauseTimer(sandboxes, writer, owners, now)
    pause_driver = PauseDriver(index, writer, owners, snapshots, agents, preparer, pusher, events, spawn, now)
    ending_recorder = EndingRecorder(bus, connections, events, ended, now)
    reports = start_reports(runtime, presenter, dialer, nats_clock)
    queries = Queries(index, finder, presenter, pools, stock.by_cluster, owners, bus)
    releases = Releases(
        connections,
        runtime.can_write,
        events,
        index,
        finder,
        writer,
        relister,
        records,
        unstored,
        recent,
        peers,
        reports.incidents.before_release,
        reports.attempts.on_forced,
    )
    lifecycle = LifecycleOperations(
        queries.get, index, finder, writer, presenter, owners, pools, reinitializer, pause_driver, events, now
    )
    network = NetworkOperations(lifecycle, pusher, firewalls.denials, headers)
    wakes = Wakes(bus, spawn, index, lifecycle, now)
    idle_timer = IdleTimer(bus, sandboxes, keys, dialer, owners, writer, events, now)
    saving = SnapshotOperations(queries.get, index, owners, snapshots, audit.sandboxes)
    forks = Forks(saving, snapshots, claims, releases, finder, presenter, agents, nats_clock, spawn, now)
    announced = runtime.cache(
        ANNOUNCEMENTS, Announcement.read, where=HUB.__eq__, optional=True, all_shards=True
    )
    announcing = AnnouncementOperations(kube(HUB), announced, owners, pools, templates, now)
    announcement_keeper = AnnouncementKeeper(announced, owners, templates, now)
    event_search = EventSearch(bus, nats_clock, audit.log)
    activity = Activity(bus, owners, pools, index, nats_clock, claims.waiting_runs, now)
    handlers: dict[str, Handler] = {
        "get": queries.get,
        "list": queries.list_sandboxes,
        "explain": queries.explain,
        **dict.fromkeys(("pools", "admin.pools"), queries.list_pools),
        **dict.fromkeys(("pool-activity", "admin.pool-activity"), activity.of_pools),
        **dict.fromkeys(("waiting", "admin.waiting"), activity.waiting),
        "history": partial(history, bus, nats_clock),
        "events": event_search.of_owner,
        "release": releases.release,
        "extend": lifecycle.extend,
        "retain": lifecycle.retain,
        "pause": lifecycle.pause,
        "resume": lifecycle.resume,
        "update": lifecycle.update,
        "update-network": network.update,
        "denials": network.denials,
        "snapshot": saving.take,
        "snapshots": saving.list_snapshots,
        "delete-snapshot": saving.delete,
        "fork": forks.fork,
        "expect": announcing.expect,
        "announcement": announcing.get,
        "announcements": announcing.list_announcements,
        "cancel-announcement": announcing.cancel,
        **owner_secrets.handlers,
        **reports.handlers,
        "admin.get": queries.get_for_admin,
        "admin.list": queries.list_for_admin,
        "admin.events": event_search.of_all,
        "admin.release": replace(releases, by_whom=" by an administrator").force,
    }

    recovery = AuditRecovery(bus, audit.sandboxes, finder, writer, runtime.owns, runtime.loaded, now)

    # Frontends.
    results_trimmer = Trimmer(bus, subjects.RESULTS_STREAM, subjects.RESULT, settings.owner_share)
    events_trimmer = Trimmer(bus, subjects.EVENTS_STREAM, subjects.EVENTS, settings.owner_share)
    queue = ClaimQueueConsumer(
        settings,
        bus,
        events,
        spawn,
        wait_until_serving,
        claims,
        releases,
        records,
        limits,
        keys,
        nats_clock,
        results_trimmer,
        events_trimmer,
        audit,
        sharding.router,
    )
    api = NatsApi(
        bus,
        spawn,
        has_caches,
        settings.stale_seconds,
        handlers,
        queue,
        clusters,
        events_trimmer,
        audit.callers,
        sharding.router,
        runtime.retiring,
        reports.calls.watch,
    )
    sharding.shards.on(QUEUED, queue.receive_passed_on)
    for verb in handlers:
        sharding.shards.on(verb, partial(api.receive, verb))
    controller = SandboxClaims(
        settings,
        events,
        runtime.recorder,
        claim_objects,
        claims,
        releases,
        records,
        index,
        pools,
        nats_clock,
        now,
    )
    runtime.collect(OwnerGauges(index, claims, now))
    runtime.collect(demand)
    runtime.count_queue(lambda: limits.claims)

    # Each reconciler, by the signal that brings its keys.
    reconciler = partial(runtime.reconciler, workers=WORKERS, now=now)
    loops = {
        collector.due: reconciler(
            collector.reconcile, keys=collector.keys, while_stale=collector.hide_if_unreachable
        ),
        ending_recorder.due: reconciler(ending_recorder.reconcile, name="endings", keys=ending_recorder.keys),
        pause_timer.due: reconciler(pause_timer.reconcile, name="pauses", keys=pause_timer.keys),
        idle_timer.due: reconciler(
            idle_timer.reconcile, name="idle", keys=idle_timer.keys, workers=IDLE_WORKERS
        ),
        announcement_keeper.due: reconciler(
            announcement_keeper.reconcile, name="announcements", keys=announcement_keeper.keys
        ),
        controller.due: reconciler(
            controller.reconcile, name="sandbox-claims", keys=claim_objects.keys, workers=CLAIM_WORKERS
        ),
    }

    # Who hears of what.
    for part in (
        index,
        clusters,
        stock,
        preparer,
        reinitializer,
        ending_recorder,
        collector,
        pause_timer,
        idle_timer,
        pause_driver,
        claims,
        revoker,
        audit.sandboxes,
        recovery,
    ):
        sandboxes.on_change(part.on_sandbox_change)
    checkpoints.on_change(snapshots.on_change)
    announced.on_change(announcing.on_change)
    announced.on_change(announcement_keeper.on_change)
    builds.on_change(announcement_keeper.on_build_change)
    owners.cache.on_change(announcement_keeper.on_owner_change)
    nodes.on_change(stock.on_node_change)
    claim_objects.on_change(controller.on_change)
    owners.cache.on_change(revoker.on_owner_change)
    pools.cache.on_change(pools.on_pool_change)
    pools.gone.connect(stock.on_pool_gone)
    pools.places_changed.connect(claims.wake_all)
    connections.health_changed.connect(clusters.review)
    links.changed.connect(clusters.review_all)
    runtime.hosts.cache.on_change(clusters.on_member_change)
    clusters.changed.connect(claims.wake_all)
    records.opened.connect(claims.wake_all)  # Each writes its record again, if that was lost.
    claims.finished.connect(collector.on_claim_finished)
    firewalls.denials.reported.connect(events_trimmer.note)
    claims.served.connect(audit.sandboxes.claimed)
    checkpoints.on_change(recovery.on_snapshot_change)
    builds.on_change(lambda old, new: audit.shares.note(new.owner) if new and not old else None)
    records.opened.connect(audit.log.forget)
    for may_have_missed in records.opened, audit.log.overflowed:
        may_have_missed.connect(recovery.sweep_soon)
    runtime.caches.changed.connect(lambda: recovery.on_caches_change(connections))
    audit.rules.follow("SandboxOwner", owners.cache, owner_of)
    audit.rules.follow("TrafficPolicy", firewalls.policies.of_namespaces)
    audit.rules.follow("GlobalTrafficPolicy", firewalls.policies.of_fleet)
    claims.begun_in_batch.connect(reports.attempts.on_begun)
    claims.ended_in_batch.connect(reports.attempts.on_ended)
    queue.rejected.connect(reports.attempts.on_rejected)
    controller.stopped.connect(reports.attempts.on_stopped)
    forks.stopped.connect(reports.attempts.on_stopped)
    ending_recorder.recorded_in_batch.connect(reports.incidents.on_gone)
    limits.slot_taken.connect(queue.review_room)
    peers.on(SandboxWritten, index.on_written_by_peer)
    peers.on(SandboxDeleted, index.on_deleted_by_peer)
    peers.on(ClaimCancelled, lambda news: claims.wake(ClaimKey(news.owner, news.claim)))
    peers.on(ClaimReleased, recent.remember)
    peers.on(BatchReleased, claims.on_batch_released)
    peers.on(UnstoredEnding, ended.remember)
    peers.on(UnstoredRelease, unstored.remember)

    async def learn_what_nats_may_have_lost() -> None:
        await relist_claimed()
        await unstored.load()

    _own_streams(runtime)
    keep_records = partial(records.keep, learn_what_nats_may_have_lost)
    spawn(runtime.keep_running(f"stream {subjects.RECORDS_STREAM}", keep_records))
    for due, loop in loops.items():
        due.connect(loop.enqueue)
        spawn(loop.run())
    for worker in revoker, results_trimmer, events_trimmer, demand, recovery:
        spawn(worker.run())
    spawn(activity.run())
    spawn(peers.listen())
    spawn(links.follow())
    spawn(templates.follow_news())
    spawn(nats_clock.follow())
    sharding.serve_gateways(subjects.INIT, reinitializer.answer_gateway)
    sharding.serve_gateways(subjects.WAKE, wakes.answer_gateway)
    sharding.take_requests(api.run)
    spawn(
        availability.report_serving(
            runtime, lambda: clusters.served() if is_serving() else (), idle_timer.on_serving
        )
    )
    spawn(queue.keep_parked_messages())
    await race(
        runtime.keep_running(f"stream {subjects.CLAIMS_STREAM}", queue.consume), runtime.retiring.wait()
    )


def _own_streams(runtime: Runtime[ClaimerSettings]) -> None:
    settings = runtime.settings
    for name, prefix, max_bytes in (
        (subjects.RESULTS_STREAM, subjects.RESULT, settings.stream_bytes),
        (subjects.ENDINGS_STREAM, subjects.ENDINGS, settings.endings_bytes),
    ):
        runtime.own_stream(
            StreamSpec(
                name=name,
                subjects=(f"{prefix}.>",),
                replicas=settings.stream_replicas,
                latest_only=True,
                max_age_seconds=KEPT_SECONDS,
                max_bytes=max_bytes,
                first_bytes=settings.stream_bytes,
            )
        )
