import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from nats.aio.msg import Msg
from prometheus_client import Gauge

from sandfleet.bus import BusError
from sandfleet.bus.permissions import reading
from sandfleet.gateway.admission import Admission
from sandfleet.gateway.claimers import Claimers
from sandfleet.gateway.dialing import Dialer
from sandfleet.gateway.drain import Drain
from sandfleet.gateway.exchanges import Exchanges
from sandfleet.gateway.forwarding import Forwarder
from sandfleet.gateway.handler import Handler
from sandfleet.gateway.relay import Relay
from sandfleet.gateway.routes import Routes
from sandfleet.gateway.settings import GatewaySettings
from sandfleet.gateway.uptime import answer_for_uptime
from sandfleet.gateway.waking import Waker
from sandfleet.messages import subjects
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.http.hardening import public_runner
from sandfleet.runtime.runtime import RETRY_SECONDS, Runtime
from sandfleet.runtime.sandboxes.pod_dialer import Connectors
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.runtime.telemetry.health import listening

LAST_SECONDS = 5  # For what is still open after SIGINT, or after the drain.

ROUTES = Gauge("sandfleet_gateway_routes", "Routes that this gateway knows.")
DRAINING = Gauge("sandfleet_gateway_draining", "1 once the gateway has been told to stop.")
FOLLOWING = Gauge("sandfleet_gateway_following", "1 while the routes are kept up to date from NATS.")


async def run(runtime: Runtime[GatewaySettings]) -> None:
    keys, routes = Keyring(runtime.settings.signing_keys.get_secret_value()), Routes(runtime.bus)
    connectors = Connectors(runtime.settings.connector_server, keys)
    claimers = Claimers(runtime.bus)
    relay = Relay(Dialer(keys, claimers, connectors), runtime.settings.idle_seconds)
    ROUTES.set_function(routes.__len__)
    gate = runtime.readiness.gate(f"stream {subjects.ROUTES_STREAM}, which the route-keeper makes")
    has_routes = asyncio.Event()

    def loaded() -> None:
        # Ready from now on: without NATS it still carries traffic to every sandbox that it knows.
        gate.open()
        runtime.readiness.stop_requiring_nats()
        FOLLOWING.set(1)
        has_routes.set()

    async def note_ending(message: Msg) -> None:
        routes.end(message.data.decode(errors="replace"))
        if message.reply:
            await runtime.bus.publish_best_effort(message.reply, b"")

    async def note_port_options(message: Msg) -> None:
        routes.expect_port_options(message.data.decode(errors="replace"))

    async def report_uptime() -> None:
        await has_routes.wait()
        await answer_for_uptime(runtime.bus)

    admission = Admission(keys, routes)
    exchanges = Exchanges(runtime.settings.max_open_per_sandbox)
    waker = Waker(runtime.bus, runtime.spawn, runtime.settings.max_held)
    forwarder = Forwarder(routes, relay, waker, exchanges, runtime.spawn, runtime.settings.wake_seconds)
    forwarder.failed.connect(lambda failure: runtime.spawn(claimers.tell(failure)))
    routes.revoked.connect(exchanges.disconnect)
    routes.state_changed.connect(forwarder.on_state_change)
    drain = Drain(runtime.settings)
    handler = Handler(runtime.settings, admission, routes, exchanges, forwarder, drain)
    runner = public_runner(handler, max_open=runtime.settings.max_open, drain_seconds=LAST_SECONDS)
    async with (
        contextlib.aclosing(relay),
        runtime.bus.subscription(subjects.ENDED, note_ending),
        runtime.bus.subscription(subjects.PORT_OPTIONS, note_port_options),
        listening(runner, runtime.settings.listen, "traffic"),
    ):
        runtime.spawn(_follow(routes, loaded))  # Also in a drain, so that a revocation still ends streams.
        with runtime.stopping.deferred():
            await race(runtime.stopping.asked.wait(), report_uptime())
            runtime.readiness.gate("its last requests to end, since it is stopping")
            DRAINING.set(1)
            await drain.run(runner, lambda: handler.open_requests, runtime.stopping.handing_over)
        await asyncio.Future()  # The stop cancels this, so that nothing interrupts the closing.


async def _follow(routes: Routes, loaded: Callable[[], None]) -> NoReturn:
    while True:
        try:
            await routes.follow(loaded)
        except BusError:
            FOLLOWING.set(0)
            await asyncio.sleep(RETRY_SECONDS)


SERVICE = Service(
    name="gateway",
    summary="Carries HTTP and WebSocket traffic to sandboxes.",
    settings=GatewaySettings,
    run=run,
    publishes=(
        subjects.INIT,
        subjects.WAKE,
        subjects.FAILED_REQUESTS,
        *reading(subjects.ROUTES_STREAM, f"{subjects.ROUTES}.>"),
    ),
    subscribes=(subjects.ENDED, subjects.PORT_OPTIONS, subjects.GATEWAY_UPTIME),
)
