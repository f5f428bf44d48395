"""Opens a connection into a member, by an HTTP CONNECT to a connector-server."""

import asyncio
import contextlib
import hmac
import socket
import time
from typing import Any

from sandfleet.link.refusals import ConnectorError, NoLink, refusal
from sandfleet.link.sockets import tune
from sandfleet.link.targets import join_target, split_target
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.settings import split_address

CLUSTER_HEADER = "Sandfleet-Cluster"
FORWARDED_HEADER = "Sandfleet-Forwarded"
# Always these bytes, so that a caller can read the reply and nothing after it.
ESTABLISHED = b"HTTP/1.1 200 OK\r\n\r\n"
DIAL_SECONDS = 10
CONNECT_SECONDS = 2
# A load balancer may pick a replica that has just gone.
TRIES = 3
RESOLVE_SECONDS = 30
MAX_REFUSAL_BYTES = 4096

_resolved: dict[str, tuple[float, list[Any]]] = {}


async def dial_through_connector(
    server_address: str, keyring: Keyring, cluster: str, ip: str, port: int
) -> socket.socket:
    """A connected, non-blocking socket to a port of a sandbox's Pod.

    Raises a `ConnectorError` of `sandfleet.link.refusals`, which is an OSError, within `DIAL_SECONDS`.
    It is a ConnectionRefusedError only if the Pod's port is closed.
    """
    target = join_target(ip, port)
    split_target(target)
    return await request_stream(server_address, keyring, cluster, target)


async def request_stream(
    server_address: str, keyring: Keyring, cluster: str, target: str, *, forwarded: bool = False
) -> socket.socket:
    """`forwarded` is for a replica that asks another, which then uses only its own links."""
    lines = [
        f"CONNECT {target} HTTP/1.1",
        f"Host: {target}",
        f"{CLUSTER_HEADER}: {cluster}",
        f"Proxy-Authorization: Bearer {','.join(stream_tokens(keyring, cluster, target))}",
        *([f"{FORWARDED_HEADER}: true"] if forwarded else []),
    ]
    request = "\r\n".join([*lines, "", ""]).encode()
    problem = ""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DIAL_SECONDS):
            for attempt in range(1 if forwarded else TRIES):
                try:
                    return await _ask(await _resolve(server_address, attempt), request)
                except ConnectorError:
                    raise
                except OSError as error:
                    _resolved.pop(server_address, None)
                    problem = error.strerror or str(error)
    raise NoLink(f"cannot reach the connector-server at {server_address}: {problem or 'no answer in time'}")


def stream_tokens(keyring: Keyring, cluster: str, target: str) -> list[str]:
    """One for each key. Each is good for this target alone, in case it reaches the wrong Pod."""
    return [each.hex() for each in keyring.derive(f"connector\0{cluster}\0{target}").values()]


def admits(keyring: Keyring, tokens: str, cluster: str, target: str) -> bool:
    """One key in common is enough, so keys can rotate."""
    given = tokens.encode(errors="replace").split(b",")
    expected = [each.encode() for each in stream_tokens(keyring, cluster, target)]
    return any(hmac.compare_digest(one, other) for one in given for other in expected)


async def _resolve(address: str, attempt: int) -> Any:
    until, found = _resolved.get(address, (0, []))
    if until < time.monotonic():
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)
        now = time.monotonic()
        for old in [name for name, (until, _) in _resolved.items() if until < now]:
            del _resolved[old]
        _resolved[address] = now + RESOLVE_SECONDS, found
    return found[attempt % len(found)]


async def _ask(server: Any, request: bytes) -> socket.socket:
    loop, connection = asyncio.get_running_loop(), socket.socket(server[0])
    try:
        tune(connection)
        async with asyncio.timeout(CONNECT_SECONDS):
            await loop.sock_connect(connection, server[4][:2])
        await loop.sock_sendall(connection, request)
        if (reply := await _read(connection, len(ESTABLISHED))) == ESTABLISHED:
            return connection
        reply += await _read(connection, MAX_REFUSAL_BYTES)
        status, _, reason = reply.partition(b"\r\n")[0].removeprefix(b"HTTP/1.1 ").partition(b" ")
        if len(status) == 3 and status.isdigit():
            raise refusal(int(status), reason)
        raise OSError("its answer is not HTTP" if reply else "it closed the connection")
    except BaseException:
        connection.close()
        raise


async def _read(connection: socket.socket, size: int) -> bytes:
    """Fewer bytes only if the connection ends."""
    data, loop = b"", asyncio.get_running_loop()
    while len(data) < size and (more := await loop.sock_recv(connection, size - len(data))):
        data += more
    return data
