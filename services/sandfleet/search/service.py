import asyncio
from typing import NoReturn

from sandfleet.inventory.model import InventoryError
from sandfleet.kube import HUB
from sandfleet.kube.resource import ACCESS_REVIEWS, TOKEN_REVIEWS
from sandfleet.messages import subjects
from sandfleet.runtime.http.hardening import public_runner
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.runtime.telemetry.health import StartError, listening
from sandfleet.runtime.telemetry.readiness import Gate
from sandfleet.search.certificate import Certificate
from sandfleet.search.fleet import FleetCache
from sandfleet.search.handler import Handler
from sandfleet.search.settings import SearchSettings
from sandfleet.search.watch import Watches

CHECK_SECONDS = 0.5
DRAIN_SECONDS = 4
MAX_LINE_BYTES = 32 << 10


async def run(runtime: Runtime[SearchSettings]) -> None:
    # Every command loads this module, and SQLAlchemy is slow to import.
    from sandfleet.inventory.reader import InventoryReader

    settings = runtime.settings
    certificate = Certificate(settings.tls_cert_file, settings.tls_key_file)
    try:
        reader = InventoryReader(settings.database_url.get_secret_value())
    except InventoryError as error:
        raise StartError(f"--database-url: {error}") from None
    runtime.readiness.stop_requiring_nats()
    gate = runtime.readiness.gate("the database")
    fleets = FleetCache(reader.catalog)
    watches = Watches(reader, fleets, settings)
    handler = Handler(runtime.kube(HUB), watches, settings)
    runner = public_runner(
        handler,
        max_open=settings.max_open + settings.max_watches,
        drain_seconds=DRAIN_SECONDS,
        line_bytes=MAX_LINE_BYTES,
    )
    runtime.spawn(certificate.follow())
    try:
        async with listening(runner, settings.listen, "queries", tls=certificate.context):
            try:
                await race(_report_readiness(gate, fleets), watches.feed.follow_hints(runtime.bus))
            finally:
                watches.stopping.set()  # Their callers go on at another replica.
    finally:
        await reader.close()


async def _report_readiness(gate: Gate, fleets: FleetCache) -> NoReturn:
    while True:
        try:
            await fleets.get()
            gate.open()
        except InventoryError as error:
            gate.close(error)
        await asyncio.sleep(CHECK_SECONDS)


SERVICE = Service(
    name="search",
    summary="Serves the inventory of all clusters to kubectl.",
    settings=SearchSettings,
    run=run,
    rules=(Rule(TOKEN_REVIEWS, ("create",)), Rule(ACCESS_REVIEWS, ("create",))),
    subscribes=(subjects.INVENTORY_CHANGED,),
)
