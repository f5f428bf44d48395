"""The server's two ports, and how it stops without cutting off what it carries."""

import asyncio
import contextlib

import structlog

from sandfleet.bus import Bus
from sandfleet.connector_server.listener import Listener
from sandfleet.connector_server.members import MAX_HANDSHAKES, Members
from sandfleet.connector_server.metrics import DRAINING
from sandfleet.connector_server.proxy import MAX_UNAUTHENTICATED, Proxy
from sandfleet.connector_server.replicas import Replicas
from sandfleet.connector_server.settings import ServerSettings
from sandfleet.messages import subjects
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.tasks import race, wait_for_event

CHECK_SECONDS = 0.05

log = structlog.get_logger()


class Server:
    """It listens from the moment it is made."""

    def __init__(self, settings: ServerSettings, bus: Bus, members: Members) -> None:
        self._settings = settings
        self._bus = bus
        self._members = members
        self._replicas = Replicas(bus, settings.instance, members)
        keyring = Keyring(settings.signing_keys.get_secret_value())
        self._proxy = Proxy(keyring, members, self._replicas, settings.max_streams_per_member)
        self.links = Listener(settings.listen, "links", members.accept, max_unauthenticated=MAX_HANDSHAKES)
        self.calls = Listener(
            settings.proxy_listen, "calls", self._proxy.serve, max_unauthenticated=MAX_UNAUTHENTICATED
        )

    async def run(self, stop: asyncio.Event, handing_over: asyncio.Event) -> None:
        """After `stop`, returns when the last session or connection to a sandbox ends, or the time is up."""
        try:
            async with self._bus.subscription(subjects.LINKS, self._replicas.receive):
                reporting = self._replicas.report(self.calls.host, self.calls.port)
                await race(reporting, self._take_calls(stop, handing_over))
            await self._finish_streams()
            await asyncio.gather(*(link.close() for link in self._members.links()))
        finally:
            for link in self._members.links():
                link.abort("the server has stopped")
            await self.links.aclose()
            await self.calls.aclose()

    async def _take_calls(self, stop: asyncio.Event, handing_over: asyncio.Event) -> None:
        """Its links serve every replica until the connectors have had time to replace them."""
        await stop.wait()
        log.info("draining", streams=self._proxy.awaited_streams, seconds=self._settings.drain_seconds)
        self.links.stop_listening()
        self._replicas.is_draining = True
        DRAINING.set(1)
        self._members.drain()
        await wait_for_event(handing_over, self._delay_seconds)
        self.calls.stop_listening()

    async def _finish_streams(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_seconds - self._delay_seconds):
                while self._proxy.awaited_streams:
                    await asyncio.sleep(CHECK_SECONDS)
        log.info("drained", cut_off=self._proxy.awaited_streams)

    @property
    def _delay_seconds(self) -> float:
        return min(self._settings.drain_delay_seconds, self._settings.drain_seconds)
