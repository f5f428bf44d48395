"""One connection that was redirected to the proxy: where it may go, and how it gets there."""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import h11

from sandfleet.firewall.context import Context
from sandfleet.firewall.dns.names import clean_name
from sandfleet.firewall.dns.resolver import ADDRESS_TYPES, ResolutionError, resolver_of
from sandfleet.firewall.policy import HTTP_PORT, Verdict, patterns_of
from sandfleet.firewall.proxy import heads, hello
from sandfleet.firewall.proxy.heads import RefusedError
from sandfleet.firewall.proxy.http import HEAD_SECONDS, forward_requests
from sandfleet.firewall.proxy.relay import tunnel
from sandfleet.firewall.proxy.streams import Stream, TcpStream, TlsStream
from sandfleet.firewall.proxy.tls import client_context, server_context
from sandfleet.firewall.sockets import marked_socket

CONNECT_SECONDS = 15
NEXT_ADDRESS_SECONDS = 3
MAX_ATTEMPTS = 4
SILENCE_SECONDS = 0.25
KEEPALIVE_SECONDS = 60


class Route(NamedTuple):
    address: str
    name: str | None  # Only if the firewall itself resolved it to this address.


class Connection:
    def __init__(self, context: Context, client: TcpStream, address: str, port: int) -> None:
        """The address is the one that the client dialled."""
        self._context, self._client, self._address, self._port = context, client, address, port
        self._host: str | None = None
        self._route: Route | None = None
        self._socket: TcpStream | None = None
        self._server: Stream | None = None  # That socket, or TLS over it.
        self._is_intercepted = self._is_tunnel = False
        self._upgraded_with: set[str] = set()

    async def serve(self) -> None:
        """An `OSError` means that the client should be reset."""
        if self._port == HTTP_PORT:
            await forward_requests(self._client, self)
        else:
            await self._serve_https()
        self.close()
        await self._client.linger()

    def still_passes(self) -> bool:
        """After the rules have changed."""
        if self._route and not self._judge(self._route).allowed:
            return False
        if self._is_tunnel:
            # A tunnel cannot be given headers, but the client's next connection can.
            return not self._headers()
        return self._upgraded_with <= {name.lower() for name in self._headers()}

    def abort(self) -> None:
        for stream in filter(None, (self._client, self._socket)):
            stream.reset_on_close()

    def close(self) -> None:
        """The server's side."""
        if self._socket:
            self._socket.socket.close()
        self._route = self._socket = self._server = None

    def note_upgrade(self, added: Mapping[str, str]) -> None:
        self._upgraded_with = {name.lower() for name in added}

    async def open(self, request: h11.Request) -> tuple[Stream, Mapping[str, str]]:
        host = heads.host_of(request, self._port)
        if self._is_intercepted and host != self._host:
            self._record("Host differs from the TLS server name", host, self._address)
            raise RefusedError(403, f"this connection is to {self._host}, so Host must name it")
        is_reusable = self._socket and self._socket.is_quiet() and self._server and not self._server.unread
        if host != self._host or not is_reusable:
            self.close()
            self._host = host
            await self._connect(await self._routes())
            if self._is_intercepted:
                await self._verify_server()
        assert self._server
        return self._server, self._headers() if self._is_intercepted else {}

    async def _serve_https(self) -> None:
        try:
            if not await self._server_speaks_first():
                async with asyncio.timeout(HEAD_SECONDS):
                    self._host = clean_name(await hello.server_name(self._client) or "")
            routes = await self._routes()
            if self._host and self._headers():
                self.close()
                await self._intercept(self._host)
                return
            self._is_tunnel = True
            if self._route not in routes:
                await self._connect(routes)
        except RefusedError as refusal:
            await self._client.send(hello.alert(is_denial=refusal.status == 403))
            return
        assert self._server
        await tunnel(self._client, self._server)

    async def _server_speaks_first(self) -> bool:
        """An address that the rules allow may serve anything on this port, also to a client that waits."""
        direct = Route(self._address, None)
        with suppress(TimeoutError):
            async with asyncio.timeout(SILENCE_SECONDS):
                await self._client.readable()
                return False
        if not self._judge(direct).allowed:
            return False
        await self._connect([direct])
        assert self._socket
        waits = [asyncio.create_task(stream.readable()) for stream in (self._client, self._socket)]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await asyncio.wait(waits)
        return waits[0] not in done

    async def _intercept(self, host: str) -> None:
        self._is_intercepted = True
        client = TlsStream(self._client, server_context(self._context.configuration["authoritySeed"], host))
        async with asyncio.timeout(HEAD_SECONDS):
            await client.handshake()
        await forward_requests(client, self)
        async with asyncio.timeout(HEAD_SECONDS):
            await client.send_end()

    async def _verify_server(self) -> None:
        assert self._socket
        server = TlsStream(self._socket, client_context(), self._host)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await server.handshake()
        except ssl.SSLCertVerificationError as error:
            reason = f"the certificate of {self._host} is not trusted: {error.verify_message.rstrip('.')}"
            raise RefusedError(502, reason) from None
        except OSError:
            raise RefusedError(502, f"the TLS handshake with {self._host} failed") from None
        self._server = server

    async def _routes(self) -> list[Route]:
        """Where the connection may go. A name is looked up only if the sandbox could do that itself."""
        direct, host = Route(self._address, None), self._host
        verdict = self._judge(direct)
        is_resolvable = host is not None and self._context.policy.judge_lookup(host).allowed
        # Headers go to the name's own addresses. Where those cannot be known, the certificate must do.
        if verdict.allowed and not (is_resolvable and self._headers()):
            return [direct]
        if host is None or not is_resolvable:
            raise self._denial(verdict, self._address)
        denied, kinds = None, ADDRESS_TYPES[::-1] if ":" in self._address else ADDRESS_TYPES
        for kind in kinds:
            with suppress(ResolutionError):
                addresses = (await resolver_of(self._context).resolve(host, kind)).addresses
                routes = [Route(each, host) for each in sorted(addresses, key=self._address.__ne__)]
                if allowed := [route for route in routes if self._judge(route).allowed]:
                    return allowed
                denied = denied or next(iter(routes), None)
        if denied:
            raise self._denial(self._judge(denied), denied.address)
        if not verdict.allowed and not self._context.policy.is_closed:
            raise self._denial(verdict, self._address)
        raise RefusedError(502, f"no address was found for {host}")

    async def _connect(self, routes: list[Route]) -> None:
        loop, routes = asyncio.get_running_loop(), routes[:MAX_ATTEMPTS]
        for route in routes:
            self.close()
            if not (verdict := self._judge(route)).allowed:
                raise self._denial(verdict, route.address)
            with suppress(OSError):
                made = marked_socket(socket.AF_INET6 if ":" in route.address else socket.AF_INET)
                # From here on, a change of the rules finds this route.
                self._route = route
                self._server = self._socket = TcpStream(made)
                made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
                async with asyncio.timeout(CONNECT_SECONDS if route is routes[-1] else NEXT_ADDRESS_SECONDS):
                    return await loop.sock_connect(made, (route.address, self._port))
        raise RefusedError(502, f"cannot connect to {self._host or self._address}")

    def _headers(self) -> Mapping[str, str]:
        if self._port == HTTP_PORT or self._host is None:
            return {}
        headers = self._context.configuration.get("headers", {})
        return next((headers[pattern] for pattern in patterns_of(self._host) if pattern in headers), {})

    def _judge(self, route: Route) -> Verdict:
        return self._context.policy.judge("tcp", route.address, self._port, route.name)

    def _denial(self, verdict: Verdict, address: str) -> RefusedError:
        self._record(verdict.source, self._host, address)
        place = f"{self._host} ({address})" if self._host else address
        return RefusedError(403, f"{place} is denied by {verdict.source}")

    def _record(self, source: str, host: str | None, address: str) -> None:
        self._context.denials.record("tcp", source, host=host, address=address, port=self._port)
