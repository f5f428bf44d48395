from prometheus_client import REGISTRY

from sandfleet.bus import StreamSpec
from sandfleet.bus.permissions import owning, reading
from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.frontends.claim_queue import ClaimQueueConsumer
from sandfleet.claimer.frontends.nats_api import Api
from sandfleet.claimer.frontends.owner_gauges import OwnerGauges
from sandfleet.claimer.frontends.sandbox_claims.controller import SandboxClaims
from sandfleet.claimer.operations import history
from sandfleet.claimer.operations.release import Releases
from sandfleet.claimer.operations.revoker import Revoker
from sandfleet.claimer.parts import Parts
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.record_store import KEPT_SECONDS
from sandfleet.claimer.state.unstored import RELEASES_CONFIG_MAP
from sandfleet.kube import HUB
from sandfleet.kube.resource import CONFIG_MAPS, EVENTS, NODES, SECRETS, VOLUMES
from sandfleet.messages import subjects
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys import agent_keys
from sandfleet.resources.keys.secret_access import VOLUME_SECRETS_ROLE
from sandfleet.resources.names import (
    SANDBOX_CLAIMS,
    SANDBOX_OWNERS,
    SANDBOX_SETS,
    SANDBOX_TEMPLATES,
    SANDBOXES,
)
from sandfleet.runtime.rbac import Rule, keeping_role
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import availability, endings
from sandfleet.runtime.service import Service


async def run(runtime: Runtime[ClaimerSettings]) -> None:
    settings, parts = runtime.settings, Parts(runtime)
    running, releases = ActiveClaims(parts), Releases(parts)
    intake = ClaimQueueConsumer(parts, running, releases)
    sandbox_claims = runtime.cache(SANDBOX_CLAIMS, Declared.read, where=HUB.__eq__)
    sandbox_claims.on_change(SandboxClaims(parts, running, releases, sandbox_claims).on_change)
    parts.hosts.changed.connect(lambda: running.wake_in(None))
    parts.pools.places_changed.connect(running.wake_in)
    runtime.count_queue(lambda: parts.room.claims)
    REGISTRY.register(OwnerGauges(parts.holdings, running))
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
    runtime.spawn(runtime.keep_running(f"stream {subjects.RECORDS_STREAM}", running.keep_records))
    runtime.spawn(running.janitor.loop.run())
    runtime.spawn(Revoker(parts).run())
    runtime.spawn(parts.peers.listen())
    runtime.spawn(parts.results_trimmer.run())
    runtime.spawn(parts.events_trimmer.run())
    runtime.spawn(parts.nats_clock.follow())
    runtime.spawn(parts.restoring.serve_gateways())
    runtime.spawn(Api(parts, intake).run())
    runtime.spawn(
        availability.report_serving(runtime, lambda: parts.hosts.reachable() if runtime.loaded(HUB) else ())
    )
    await intake.run()


SERVICE = Service(
    name="claimer",
    summary="Hands out sandboxes, also for SandboxClaims, and answers every later request about them.",
    settings=ClaimerSettings,
    run=run,
    serves_hosts=True,
    host_probe_seconds=1,
    event_source="claimer",
    reconciles=True,
    caches=(SANDBOXES, SANDBOX_SETS, SANDBOX_CLAIMS, SANDBOX_OWNERS, NODES),
    rules=(
        Rule(SANDBOXES, ("get", "list", "create", "patch", "delete")),
        Rule(SANDBOX_SETS, ("get",)),
        Rule(SANDBOX_TEMPLATES, ("get",)),
        Rule(SANDBOX_CLAIMS, ("get", "delete")),
        Rule(SANDBOX_CLAIMS, ("patch",), "status"),
        Rule(EVENTS, ("create", "patch")),
        Rule(VOLUMES, ("get",)),
        Rule(SANDBOX_OWNERS, ("get",)),
    ),
    system_rights=(
        Rule(SECRETS, ("get",), names=(agent_keys.SECRET_NAME,)),
        Rule(SECRETS, ("create",)),
        Rule(CONFIG_MAPS, ("get", "patch"), names=(RELEASES_CONFIG_MAP,)),
        Rule(CONFIG_MAPS, ("create",)),
        keeping_role(VOLUME_SECRETS_ROLE),
    ),
    secret_verbs=("get", "create"),  # Claims' envVars.
    secret_roles=(VOLUME_SECRETS_ROLE,),
    publishes=(
        "_R_.>",  # replies into another account
        *(
            f"{prefix}.>"
            for prefix in (subjects.RESULT, subjects.FORWARDED_CLAIMS, subjects.RECORDS, subjects.PEERS)
        ),
        subjects.ENDED,
        f"{subjects.E2B_REPLICAS}.*",
        availability.SUBJECT,
        *endings.PUBLISHES,
        *history.PUBLISHES,
        # To count and trim the events of an owner that is over its share.
        *reading(subjects.EVENTS_STREAM, f"{subjects.EVENTS}.>"),
        f"$JS.API.STREAM.PURGE.{subjects.EVENTS_STREAM}",
        *owning(subjects.CLAIMS_STREAM),
        *owning(subjects.RESULTS_STREAM),
        *owning(subjects.RECORDS_STREAM),
        *owning(subjects.ENDINGS_STREAM),
    ),
    subscribes=(f"{subjects.API}.>", f"{subjects.ADMIN}.*", f"{subjects.PEERS}.*", subjects.INIT),
)
