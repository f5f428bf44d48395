from sandfleet.bus import StreamSpec
from sandfleet.claimer.api import Api
from sandfleet.claimer.claim import Parts
from sandfleet.claimer.cold import ColdStarts
from sandfleet.claimer.holdings import Holdings
from sandfleet.claimer.intake import Intake
from sandfleet.claimer.pools import Pools
from sandfleet.claimer.records import KEPT_SECONDS, Records
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.stock import WaitingRoom
from sandfleet.claimer.verbs import Verbs
from sandfleet.messages import subjects
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Rule, Service, owning


async def run(runtime: Runtime[ClaimerSettings]) -> None:
    settings = runtime.settings
    max_bytes = settings.stream_megabytes << 20
    records = Records(runtime.bus, settings.stream_replicas, max_bytes)
    holdings = Holdings(runtime, records)
    room = WaitingRoom(settings.max_waiting, settings.max_waiting_megabytes << 20, settings.owner_share)
    parts = Parts(runtime, records, holdings, Pools(runtime, holdings), ColdStarts(runtime, holdings), room)
    verbs = Verbs(parts)
    intake = Intake(parts, verbs)
    runtime.queues.append(lambda: room.claims)
    runtime.own_stream(
        StreamSpec(
            name=subjects.RESULTS_STREAM,
            subjects=(f"{subjects.RESULT}.>",),
            replicas=settings.stream_replicas,
            latest_only=True,
            max_age_seconds=KEPT_SECONDS,
            max_bytes=max_bytes,
        )
    )
    runtime.spawn(holdings.listen_to_peers(intake.wake))
    runtime.spawn(Api(runtime, verbs, intake).run())
    await intake.run()


SERVICE = Service(
    name="claimer",
    summary="Hands out sandboxes and answers every later request about them.",
    settings=ClaimerSettings,
    run=run,
    reconciles=True,
    caches=(SANDBOXES, SANDBOX_SETS),
    rules=(
        Rule(SANDBOXES, ("get", "list", "create", "patch", "delete")),
        Rule(SANDBOX_SETS, ("get",)),
        Rule(SANDBOX_TEMPLATES, ("get",)),
    ),
    publishes=(
        "_R_.>",  # replies into another account
        *(
            f"{prefix}.>"
            for prefix in (subjects.RESULT, subjects.FORWARDED_CLAIMS, subjects.RECORDS, subjects.PEERS)
        ),
        *owning(subjects.CLAIMS_STREAM),
        *owning(subjects.RESULTS_STREAM),
        *owning(subjects.RECORDS_STREAM),
    ),
    subscribes=(f"{subjects.API}.>", f"{subjects.PEERS}.*"),
)
