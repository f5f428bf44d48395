"""Keeps the connector's links to the hub."""

import asyncio
import contextlib
import random
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import structlog

from sandfleet.connector.credentials import LinkCredentials
from sandfleet.connector.metrics import FAILED_DIALS
from sandfleet.connector.settings import ConnectorSettings
from sandfleet.link.ends import MemberEnd
from sandfleet.link.limits import Budget
from sandfleet.link.tls import HANDSHAKE_SECONDS, peer_fingerprint
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.settings import split_address
from sandfleet.runtime.signals import KeyedEvents
from sandfleet.runtime.tasks import Spawn

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 5
# A link that has ended sooner counts as a failed dial.
STEADY_SECONDS = 2
CHECK_SECONDS = 0.05
_NOT_TRUSTED = "what answers there has a certificate that is not in ca.crt"

log = structlog.get_logger()

Connect = Callable[[str], Awaitable[socket.socket]]


class _Link(MemberEnd):
    def __init__(
        self, budget: Budget, changed: Callable[[], object], connect: Connect, credentials: LinkCredentials
    ) -> None:
        super().__init__(budget, changed, connect)
        self.own, self.context, self._trusted = credentials.own, credentials.context, credentials.trusted
        self.peer = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.peer = peer_fingerprint(transport)
        if self.peer not in self._trusted:
            self.abort(_NOT_TRUSTED)


class Links:
    def __init__(
        self, settings: ConnectorSettings, credentials: LinkCredentials, connect: Connect, spawn: Spawn
    ) -> None:
        self._settings = settings
        self._credentials = credentials
        self._connect = connect
        self._spawn = spawn
        self._budget = Budget()
        self._waiters: KeyedEvents[None] = KeyedEvents()
        self._links: set[_Link] = set()
        self.problem = "it is being dialled"
        """Of the last dial."""

    @property
    def ready(self) -> int:
        return sum(link.is_ready and not link.peer_drains for link in self._links)

    @property
    def open_streams(self) -> int:
        return sum(len(link.streams) for link in self._links)

    def review(self) -> None:
        self._waiters.notify(None)

    async def keep_one(self) -> NoReturn:
        """A link is replaced when it closes, when its server stops, and when the credentials change."""
        failures, outdated = 0, None
        while True:
            try:
                link = await self._dial()
            except ConnectionError as error:
                FAILED_DIALS.inc()
                if self.problem != str(error):
                    log.warning("cannot link", hub=self._settings.hub, why=str(error))
                self.problem = str(error)
            else:
                if outdated:
                    self._spawn(self._retire(outdated))
                began = time.monotonic()
                await self._use(link)
                outdated = link if link.is_ready and not link.peer_drains else None
                if time.monotonic() - began > STEADY_SECONDS:
                    failures = 0
            pause = backoff_seconds(failures, first=FIRST_PAUSE_SECONDS, longest=LONGEST_PAUSE_SECONDS)
            failures += 1
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def drain(self) -> None:
        """Returns when the last session or connection to a sandbox has ended, or the time is up."""
        log.info("draining", open_streams=self.open_streams, seconds=self._settings.drain_seconds)
        await asyncio.gather(*map(self._retire, list(self._links)))
        log.info("drained")

    def abort(self) -> None:
        for link in list(self._links):
            link.abort("the connector has stopped")

    async def _use(self, link: _Link) -> None:
        def is_over() -> bool:
            is_outdated = link.own != self._credentials.own or link.peer not in self._credentials.trusted
            return not link.is_ready or link.peer_drains or is_outdated

        await self._until(is_over)

    async def _retire(self, link: _Link) -> None:
        link.drain()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.drain_seconds):
                await asyncio.wait([link.closed], timeout=self._settings.drain_delay_seconds)
                while link.holds_up_drain:
                    await asyncio.sleep(CHECK_SECONDS)
        await link.close()

    async def _dial(self) -> _Link:
        """Raises ConnectionError, whose text names the cause."""
        link = _Link(self._budget, self.review, self._connect, self._credentials)
        host, port = split_address(self._settings.hub)
        try:
            async with asyncio.timeout(2 * HANDSHAKE_SECONDS):
                await asyncio.get_running_loop().create_connection(
                    lambda: link, host, port, ssl=link.context, ssl_handshake_timeout=HANDSHAKE_SECONDS
                )
                await self._until(lambda: link.is_ready or link.closed.done())
        except BaseException as error:
            link.abort("the dial has failed")
            if isinstance(error, OSError | UnicodeError):
                raise ConnectionError(_explain(error)) from None
            raise
        if not link.is_ready:
            # In TLS 1.3 a client hears of its certificate's refusal only after its own handshake has ended.
            refused = f"the hub does not list the certificate {link.own[:16]}, or has too many links of it"
            raise ConnectionError(_NOT_TRUSTED if link.closed.result() == _NOT_TRUSTED else refused)
        log.info("linked", hub=self._settings.hub, certificate=link.own)
        self._links.add(link)
        link.closed.add_done_callback(lambda _: self._note_closing(link))
        return link

    def _note_closing(self, link: _Link) -> None:
        self._links.discard(link)
        self.problem = link.closed.result()
        log.info("link closed", why=self.problem)

    async def _until(self, is_met: Callable[[], bool]) -> None:
        with self._waiters.watching(None) as changed:
            while not is_met():
                changed.clear()
                await changed.wait()


def _explain(error: OSError | UnicodeError) -> str:
    if isinstance(error, UnicodeError):
        return "--hub has no valid host name"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{_NOT_TRUSTED}, or not valid now ({error.verify_message})"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return error.strerror or str(error) or "the connection was closed during the TLS handshake"
