"""Requests that a service passes on to an API server, with its own credentials."""

import socket
import sys
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from sandfleet.kube import Kube
from sandfleet.kube.client import explain_failure
from sandfleet.kube.credentials import Credentials
from sandfleet.kube.refusals import Refusal
from sandfleet.link.targets import SESSION_HEADER
from sandfleet.runtime.http.hardening import MAX_HEADER_BYTES

CONNECT_SECONDS = 10
PROBE_SECONDS = 10
UNANSWERED_PROBES = 3


@dataclass
class Outgoing:
    """A request to send to the API server."""

    method: str
    target: str
    """The path and query, encoded."""
    headers: CIMultiDict[str]
    body: bytes | AsyncIterable[bytes] | None = None
    is_session: bool = False
    """Whether its connection serves it alone and cannot be resumed. A connector that stops waits for it."""

    @property
    def proxy_headers(self) -> dict[str, str]:
        return {SESSION_HEADER: "true"} if self.is_session else {}

    def headers_with(self, credentials: Credentials) -> CIMultiDict[str]:
        if credentials.impersonation and any(
            name.lower().startswith("impersonate-") for name in self.headers
        ):
            raise Refusal(403, "a request cannot impersonate, since the proxy's kubeconfig already does")
        headers = self.headers.copy()
        headers.update(credentials.headers)
        return headers


def unreachable(credentials: Credentials, error: Exception) -> Refusal:
    return Refusal(502, explain_failure(credentials, error))


class Upstream:
    def __init__(self, kube: Kube, idle_seconds: float) -> None:
        self.credentials = kube.credentials
        self._renew = kube.renew
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_probing_socket),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=idle_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
        )

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def send(self, outgoing: Outgoing) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = await self.credentials()
        try:
            answer = await self._session.request(
                outgoing.method,
                URL(credentials.server + outgoing.target, encoded=True),
                headers=outgoing.headers_with(credentials),
                data=outgoing.body,
                ssl=credentials.tls,
                server_hostname=credentials.server_name,
                proxy=credentials.proxy,
                proxy_headers=outgoing.proxy_headers,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise unreachable(credentials, error) from error
        async with answer:
            if answer.status == 401:
                await self._renew(credentials)  # For the caller's next try, since the body is spent.
            yield answer


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    opened = socket.socket(*address[:3])
    send_probes(opened)
    return opened


def send_probes(opened: socket.socket) -> None:
    """The caller's own pings may end here, so a stream from a vanished server would merely look quiet."""
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PROBE_SECONDS)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PROBE_SECONDS)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, UNANSWERED_PROBES)
