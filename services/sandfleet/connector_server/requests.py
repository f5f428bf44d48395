"""Reads a caller's CONNECT, and decides where it may go."""

import asyncio
import base64
import socket
from collections.abc import Callable
from dataclasses import dataclass

import h11

from sandfleet.link.refusals import BadRequest, ConnectorError, Unauthenticated, printable
from sandfleet.link.targets import API_SERVER, API_SESSION, API_TARGETS, SESSION_HEADER, split_target
from sandfleet.messages.labels import is_subdomain
from sandfleet.resources.fleet.connector import Enrolment
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.clusters.dialing import CLUSTER_HEADER, FORWARDED_HEADER, admits

MAX_HEAD_BYTES = 4096
HEAD_SECONDS = 5


@dataclass(frozen=True, slots=True)
class Call:
    cluster: str
    target: str
    is_forwarded: bool = False


async def read_head(connection: socket.socket) -> bytes:
    """Raises OSError."""
    loop, head = asyncio.get_running_loop(), b""
    async with asyncio.timeout(HEAD_SECONDS):
        while b"\r\n\r\n" not in head:
            if len(head) == MAX_HEAD_BYTES:
                raise BadRequest(f"a request's head may have {MAX_HEAD_BYTES} bytes at most")
            if not (more := await loop.sock_recv(connection, MAX_HEAD_BYTES - len(head))):
                raise ConnectionResetError
            head += more
    return head


def authorise(head: bytes, keyring: Keyring, enrolment_of: Callable[[str], Enrolment | None]) -> Call:
    """Raises `BadRequest` or `Unauthenticated`."""
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(head)
    try:
        request = parser.next_event()
    except h11.RemoteProtocolError:
        raise BadRequest("the request is not HTTP/1.1") from None
    if not isinstance(request, h11.Request) or request.method != b"CONNECT":
        raise BadRequest("only CONNECT is served")
    if parser.trailing_data[0]:
        raise BadRequest("nothing may be sent before the answer to CONNECT")
    headers = {name.decode(): value.decode("ascii", "replace") for name, value in request.headers}
    scheme, _, proof = headers.get("proxy-authorization", "").partition(" ")
    if scheme.lower() == "basic":
        cluster, password = _login(proof)
        if (enrolment := enrolment_of(cluster)) and enrolment.admits_to_api(password):
            return Call(cluster, API_SESSION if SESSION_HEADER.lower() in headers else API_SERVER)
        raise Unauthenticated("no member has this name and password, and a connector that carries API calls")
    cluster, target = headers.get(CLUSTER_HEADER.lower(), ""), request.target.decode("ascii", "replace")
    if scheme.lower() != "bearer" or not is_subdomain(cluster) or not admits(keyring, proof, cluster, target):
        raise Unauthenticated("the caller has no signing key in common with the connector-server")
    if target not in API_TARGETS:
        split_target(target)
    return Call(cluster, target, FORWARDED_HEADER.lower() in headers)


def refusal_bytes(error: ConnectorError) -> bytes:
    """The reason is in the status line, which is all that most clients show of a proxy's answer."""
    challenge = 'Proxy-Authenticate: Basic realm="sandfleet"\r\n' if error.status == 407 else ""
    status = f"HTTP/1.1 {error.status} {printable(str(error))}"
    return f"{status}\r\n{challenge}Content-Length: 0\r\nConnection: close\r\n\r\n".encode()


def _login(proof: str) -> tuple[str, str]:
    try:
        name, _, password = base64.b64decode(proof, validate=True).decode().partition(":")
    except ValueError:
        return "", ""
    return name, password
