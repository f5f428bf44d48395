"""Makes and connects the parts that keep reports."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sandfleet.bus import StreamSpec
from sandfleet.bus.permissions import owning
from sandfleet.claimer.reports import holdings
from sandfleet.claimer.reports.attempts import AttemptRecorder
from sandfleet.claimer.reports.calls import CallRecorder
from sandfleet.claimer.reports.incidents import IncidentRecorder
from sandfleet.claimer.reports.inquiries import Inquiries
from sandfleet.claimer.reports.journal import Journal
from sandfleet.claimer.reports.losses import REPORTS_CONFIG_MAP, StreamLosses
from sandfleet.claimer.reports.operations import ReportOperations
from sandfleet.claimer.reports.outages import OutageWatch
from sandfleet.claimer.reports.peaks import PeakReader
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.presenter import SandboxPresenter
from sandfleet.claimer.state.shares import Trimmer
from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import CONFIG_MAPS, EVENTS
from sandfleet.messages.replies import Reply
from sandfleet.messages.subjects import FAILED_REQUESTS, REPORTS, REPORTS_STREAM
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer

RULE = Rule(EVENTS, ("list",))  # To tell whether a node has run out of memory.
SYSTEM_RULE = Rule(CONFIG_MAPS, ("get", "patch"), names=(REPORTS_CONFIG_MAP,))
PUBLISHES = (f"{REPORTS}.>", holdings.SUBJECT, *owning(REPORTS_STREAM))
SUBSCRIBES = (holdings.SUBJECT, FAILED_REQUESTS)
FIRST_BYTES = 16 << 20


@dataclass(frozen=True)
class Reports:
    attempts: AttemptRecorder
    incidents: IncidentRecorder
    calls: CallRecorder
    handlers: dict[str, Callable[[str, Any], Awaitable[Reply]]]


def start_reports(
    runtime: Runtime[ClaimerSettings], presenter: SandboxPresenter, dialer: PodDialer, nats_clock: NatsClock
) -> Reports:
    settings, bus, spawn, now = runtime.settings, runtime.bus, runtime.spawn, clock.now
    index, clusters, size = presenter.finder.index, presenter.clusters, settings.report_megabytes << 20
    retention = settings.report_hours * 3600
    runtime.own_stream(
        StreamSpec(
            name=REPORTS_STREAM,
            subjects=(f"{REPORTS}.>",),
            replicas=settings.stream_replicas,
            latest_only=True,
            max_age_seconds=retention,
            max_bytes=size,
            first_bytes=min(size, FIRST_BYTES),
        )
    )
    trimmer = Trimmer(bus, REPORTS_STREAM, REPORTS, settings.owner_share)
    losses = StreamLosses(bus, runtime.kube(HUB), settings.system_namespace, now)
    journal = Journal(bus, trimmer, losses, now)
    peaks = PeakReader(journal, index, presenter.keys, dialer, spawn, now)
    attempts, inquiries = (
        AttemptRecorder(journal, nats_clock, now),
        Inquiries(runtime.kube, index, spawn, now),
    )
    outages = OutageWatch(bus, index, lambda: runtime.in_service.is_set() and runtime.loaded(HUB), now)
    incidents = IncidentRecorder(bus, journal, index, clusters, inquiries, peaks, outages, spawn, now)
    held = holdings.Holdings(bus, index, presenter, clusters, runtime.owns, partial(runtime.loaded, HUB))
    verbs = ReportOperations(bus, journal, losses, presenter.finder.endings, clusters, held, retention, now)
    index.cache.on_change(outages.on_sandbox_change)
    index.cache.on_change(incidents.on_sandbox_change)
    clusters.changed.connect(incidents.on_clusters_change)
    for work in (
        trimmer.run(),
        journal.run(),
        peaks.run(),
        held.serve(),
        incidents.gateways.run(),
        outages.run(),
    ):
        spawn(work)
    handlers: dict[str, Callable[[str, Any], Awaitable[Reply]]] = {
        "report": verbs.report,
        "batches": verbs.batches,
        "batch-begun": attempts.batch_begun,
        "batch-stopped": attempts.batch_stopped,
        "admin.report": verbs.report_for_admin,
        "admin.batches": verbs.batches_for_admin,
    }
    return Reports(attempts, incidents, CallRecorder(journal, index, now), handlers)
