"""Makes the hub's API calls under the connector's own account, for a hub that has no token of this cluster.

It ends the hub's TLS, checks the hub's token on each request, and puts its own in that place. Answers and
upgraded connections pass as plain bytes.
"""

import asyncio
import contextlib
import functools
import hmac
import socket
import ssl
from pathlib import Path

import h11
import structlog
from yarl import URL

from sandfleet.kube import CredentialsError, Kube, KubeError
from sandfleet.kube.resource import NAMESPACES
from sandfleet.kube.tls import load_pair
from sandfleet.link.refusals import Unreachable
from sandfleet.link.tls import HANDSHAKE_SECONDS
from sandfleet.resources.fleet.connector import (
    CERTIFICATE_KEY,
    PRIVATE_KEY_KEY,
    RELAY_TOKEN_KEY,
    password_hash,
)
from sandfleet.runtime.http.hardening import MAX_HEADER_BYTES
from sandfleet.runtime.tasks import Spawn, race
from sandfleet.runtime.telemetry.health import StartError

CHUNK_BYTES = 64 << 10
_UNAUTHORIZED = b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

log = structlog.get_logger()

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


async def refuse_the_hub_itself(kube: Kube, hub_id: str) -> None:
    """Whoever registered this member could not look at it, so the connector does."""
    try:
        own = await kube.call("GET", NAMESPACES.path("", "kube-system"))
    except KubeError as error:
        raise StartError(f"cannot tell whether this cluster is the hub itself: {error}") from None
    if own["metadata"]["uid"] == hub_id:
        raise StartError("this cluster is the hub itself, which cannot be its own member")


class ApiRelay:
    def __init__(self, kube: Kube, directory: Path, spawn: Spawn) -> None:
        self._kube = kube
        self._directory = directory
        self._spawn = spawn

    async def in_front_of(self, api_server: socket.socket) -> socket.socket:
        """Takes over a connection to the API server, and returns the one to give to the hub."""
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(api_server)
            try:
                context, token_hash = self._read_files()
                credentials = await self._kube.credentials()
                upstream = await asyncio.open_connection(
                    sock=api_server,
                    ssl=credentials.tls,
                    server_hostname=credentials.server_name or URL(credentials.server).raw_host,
                    ssl_handshake_timeout=HANDSHAKE_SECONDS,
                )
                on_failure.pop_all()
                on_failure.callback(upstream[1].transport.abort)
                ours, theirs = socket.socketpair()
            except (OSError, ValueError, CredentialsError, KubeError) as error:
                raise Unreachable(f"the connector cannot relay to its API server: {error}") from None
            on_failure.pop_all()
        theirs.setblocking(False)
        self._spawn(self._serve(ours, context, token_hash, upstream))
        return theirs

    def _read_files(self) -> tuple[ssl.SSLContext, str]:
        """For each connection, since they change after a revocation."""
        names = CERTIFICATE_KEY, PRIVATE_KEY_KEY, RELAY_TOKEN_KEY
        certificate, key, token_hash = ((self._directory / name).read_bytes() for name in names)
        return _server_context(certificate + b"\n" + key), token_hash.decode("ascii").strip()

    async def _serve(
        self, connection: socket.socket, context: ssl.SSLContext, token_hash: str, upstream: Connection
    ) -> None:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(CHUNK_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)  # uvloop returns its own TLS layer in place of this.
        try:
            transport, _ = await loop.connect_accepted_socket(
                lambda: protocol,
                connection,
                ssl=context,
                ssl_handshake_timeout=2 * HANDSHAKE_SECONDS,
            )
            with contextlib.closing(asyncio.StreamWriter(transport, protocol, reader, loop)) as writer:
                await race(
                    self._pass_requests((reader, writer), upstream[1], token_hash), _copy(upstream[0], writer)
                )
        except (OSError, h11.ProtocolError, CredentialsError, KubeError) as error:
            # Not its text, which may quote a header.
            log.debug("a relayed connection has ended", error=type(error).__name__)
        except Exception:  # It would otherwise end every link.
            log.exception("a relayed connection has failed")
        finally:
            upstream[1].transport.abort()

    async def _pass_requests(self, hub: Connection, server: asyncio.StreamWriter, token_hash: str) -> None:
        reader, unread, is_upgrade = hub[0], b"", False
        while not is_upgrade:
            # A pair for each request, since they never see the answers.
            incoming, outgoing = h11.Connection(h11.SERVER, MAX_HEADER_BYTES), h11.Connection(h11.CLIENT)
            if unread:
                incoming.receive_data(unread)
            while not isinstance(event := incoming.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    incoming.receive_data(await reader.read(CHUNK_BYTES))
                elif isinstance(event, h11.Data):
                    await _send(server, outgoing.send(event))
                elif not isinstance(event, h11.Request):
                    return
                elif not _shows_token(event, token_hash):
                    await _send(hub[1], _UNAUTHORIZED)
                    return
                else:
                    is_upgrade = any(name == b"upgrade" for name, _ in event.headers)
                    await _send(server, outgoing.send(await self._as_our_own(event)))
            await _send(server, outgoing.send(event))
            unread = incoming.trailing_data[0]
        await _send(server, unread)
        await _copy(reader, server)

    async def _as_our_own(self, request: h11.Request) -> h11.Request:
        own = [(name.encode(), value.encode()) for name, value in (await self._kube.credentials()).headers]
        kept = [each for each in request.headers.raw_items() if each[0].lower() != b"authorization"]
        return h11.Request(method=request.method, target=request.target, headers=[*kept, *own])


def _shows_token(request: h11.Request, token_hash: str) -> bool:
    token = dict(request.headers).get(b"authorization", b"").removeprefix(b"Bearer ")
    return hmac.compare_digest(password_hash(token.decode(errors="replace")), token_hash)


@functools.lru_cache(maxsize=1)
def _server_context(pair: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    load_pair(context, pair)
    return context


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(CHUNK_BYTES):
        await _send(writer, chunk)


async def _send(writer: asyncio.StreamWriter, data: bytes) -> None:
    """What is for a closed connection is dropped. Its reader ends the relay, after what it still has."""
    if not writer.is_closing():
        with contextlib.suppress(OSError):
            writer.write(data)
            await writer.drain()
