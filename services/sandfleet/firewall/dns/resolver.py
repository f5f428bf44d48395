"""Asks the name servers. It never reads /etc/hosts, and nothing but a clean name decides what it sends."""

import asyncio
import socket
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import dns.exception
import dns.flags
import dns.message
import dns.rcode
from dns.rdatatype import RdataType

from sandfleet.firewall.context import Context
from sandfleet.firewall.policy import DNS_PORT
from sandfleet.firewall.sockets import marked_socket

ADDRESS_TYPES = (RdataType.A, RdataType.AAAA)
MAX_ADDRESSES = 16  # So many of either type fit in a plain UDP answer, but for the longest names.
MAX_CACHED = 512
MAX_LOOKUPS = 256
MAX_CACHE_SECONDS = 30
MISSING_SECONDS = 2
ATTEMPT_SECONDS = 1.5
ATTEMPTS = 3


class ResolutionError(Exception):
    """No name server gave an answer."""


class Answer(NamedTuple):
    exists: bool
    addresses: tuple[str, ...]
    expires_at: float


_Key = tuple[str, RdataType]


class Resolver:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._cache: dict[_Key, Answer] = {}
        self._lookups: dict[_Key, asyncio.Task[Answer | None]] = {}
        self._cached_from = self._servers()

    async def resolve(self, name: str, kind: RdataType) -> Answer:
        """The addresses at the end of the name's aliases."""
        if self._cached_from != self._servers():
            self._cached_from = self._servers()
            self._cache.clear()
        if (cached := self._cache.get((name, kind))) and cached.expires_at > time.monotonic():
            return cached
        if (name, kind) not in self._lookups:
            if len(self._lookups) >= MAX_LOOKUPS:
                raise ResolutionError
            # Both types are always asked for, so that the choice tells the outside nothing.
            for key in ((name, each) for each in ADDRESS_TYPES):
                if key not in self._lookups:
                    self._lookups[key] = asyncio.create_task(self._look_up(key))
        if answer := await asyncio.shield(self._lookups[name, kind]):
            return answer
        raise ResolutionError

    async def _look_up(self, key: _Key) -> Answer | None:
        try:
            servers = self._servers()
            response = await self.ask(dns.message.make_query(f"{key[0]}.", key[1]), key[0])
            chain = response.resolve_chaining()  # type: ignore[attr-defined]
        except (ResolutionError, dns.exception.DNSException):
            return None
        finally:
            del self._lookups[key]
        addresses = tuple(record.address for record in chain.answer or ())[:MAX_ADDRESSES]
        seconds = min(chain.minimum_ttl, MAX_CACHE_SECONDS if addresses else MISSING_SECONDS)
        answer = Answer(response.rcode() != dns.rcode.NXDOMAIN, addresses, time.monotonic() + seconds)
        if servers == self._cached_from:
            self._cache.pop(key, None)
            self._cache[key] = answer
            if len(self._cache) > MAX_CACHED:
                del self._cache[next(iter(self._cache))]
        return answer

    async def ask(self, query: dns.message.Message, name: str) -> dns.message.Message:
        """The first answer that is not a failure. The rules may change between attempts."""
        for attempt in range(ATTEMPTS):
            servers = self._permitted_servers()
            if not servers or not self._context.policy.judge_lookup(name).allowed:
                break
            server = servers[attempt % len(servers)]
            with suppress(OSError, EOFError, dns.exception.DNSException):
                response = await _exchange(query, server, socket.SOCK_DGRAM)
                if response.flags & dns.flags.TC and self._permits(server, "tcp"):
                    response = await _exchange(query, server, socket.SOCK_STREAM)
                if response.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
                    return response
        raise ResolutionError

    def _servers(self) -> tuple[str, ...]:
        """An open sandbox asks the Pod's resolvers by itself, so the proxy does too."""
        policy = self._context.policy
        return policy.dns_servers if policy.is_closed and policy.dns_servers else self._context.resolvers

    def _permitted_servers(self) -> list[str]:
        return [server for server in self._servers() if self._permits(server, "udp")]

    def _permits(self, server: str, protocol: str) -> bool:
        if server in self._context.resolvers:
            return True
        verdict = self._context.policy.judge_dns_server(server, protocol)
        if not verdict.allowed:
            self._context.denials.record(protocol, verdict.source, address=server, port=DNS_PORT)
        return verdict.allowed


@cache
def resolver_of(context: Context) -> Resolver:
    """The proxy and the name server start apart, and share one cache."""
    return Resolver(context)


async def _exchange(query: dns.message.Message, server: str, kind: int) -> dns.message.Message:
    loop = asyncio.get_running_loop()
    with marked_socket(socket.AF_INET6 if ":" in server else socket.AF_INET, kind) as connection:
        async with asyncio.timeout(ATTEMPT_SECONDS):
            await loop.sock_connect(connection, (server, DNS_PORT))
            if kind == socket.SOCK_STREAM:
                await loop.sock_sendall(connection, query.to_wire(prepend_length=True))
                wire = await receive_framed(connection)
            else:
                await loop.sock_sendall(connection, query.to_wire())
                wire = await loop.sock_recv(connection, 2**16)
    response = dns.message.from_wire(wire)
    if not query.is_response(response):
        raise dns.exception.FormError
    return response


async def receive_framed(connection: socket.socket) -> bytes:
    """One message of DNS over TCP."""
    return await _receive_exactly(connection, int.from_bytes(await _receive_exactly(connection, 2)))


async def _receive_exactly(connection: socket.socket, count: int) -> bytes:
    received = bytearray()
    while len(received) < count:
        if not (data := await asyncio.get_running_loop().sock_recv(connection, count - len(received))):
            raise EOFError
        received += data
    return bytes(received)
