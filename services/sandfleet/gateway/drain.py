"""How a gateway stops without cutting off what it carries."""

import asyncio
import contextlib
from collections.abc import Callable, Collection

import structlog
from aiohttp import web

from sandfleet.bounded.http import Runner
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.gateway.address import Address
from sandfleet.gateway.settings import GatewaySettings
from sandfleet.runtime.tasks import wait_for_event

# A caller that has just had its answer often sends its next request at once, and must not meet a close.
LINGER_SECONDS = 0.5
CHECK_SECONDS = 0.05
_NEW_STREAMS = ("/process.Process/Start", "/process.Process/Connect")

log = structlog.get_logger()


class Drain:
    """A load balancer takes a moment to notice, so new work is refused only after a delay."""

    def __init__(self, config: GatewaySettings) -> None:
        self._config = config
        self._earlier_connections: Collection[web.RequestHandler] | None = None
        self.has_begun = False

    def refuses(self, request: web.BaseRequest) -> bool:
        """A kept connection gets one more request, since its caller could not know. That answer closes it."""
        return self._earlier_connections is not None and request.protocol not in self._earlier_connections

    async def run(
        self, runner: Runner, open_requests: Callable[[], int], handing_over: asyncio.Event
    ) -> None:
        """Returns when the last caller has had its answer, or the time is up."""
        self.has_begun = True
        log.info("draining", open_requests=open_requests(), seconds=self._config.drain_seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._config.drain_seconds):
                await wait_for_event(handing_over, self._config.drain_delay_seconds)
                runner.close_idle_connections(after_seconds=LINGER_SECONDS)
                # With no other replica, only this port can take a command's input or its kill.
                while open_requests() and not handing_over.is_set():
                    if self._earlier_connections is None:
                        self._earlier_connections = set(runner.connections)
                    await wait_for_event(handing_over, CHECK_SECONDS)
                await runner.stop_listening()
                while open_requests() or runner.connections:
                    await asyncio.sleep(CHECK_SECONDS)
        log.info("drained", cut_off=open_requests())


def serves_a_running_command(address: Address) -> bool:
    is_about_commands = address.port == AGENT_PORT and address.first_segment == "process.Process"
    return is_about_commands and not address.target.startswith(_NEW_STREAMS)
