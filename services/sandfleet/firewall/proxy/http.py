"""Forwards HTTP/1.1, one request at a time. h11 reads every head, and writes it anew."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Protocol

import h11

from sandfleet.firewall.proxy import heads
from sandfleet.firewall.proxy.heads import RefusedError
from sandfleet.firewall.proxy.relay import relay, relay_chunks, tunnel
from sandfleet.firewall.proxy.streams import Stream

MAX_HEAD_BYTES = 2**16
HEAD_SECONDS = 30
IDLE_SECONDS = 600


class Upstream(Protocol):
    """The server's side of one client's connection."""

    async def open(self, request: h11.Request) -> tuple[Stream, Mapping[str, str]]:
        """The connection that may take this request, and the headers to set. It raises `RefusedError`."""

    def close(self) -> None:
        """The next request needs a new connection."""

    def note_upgrade(self, added: Mapping[str, str]) -> None:
        """The connection lives on after a request that had these headers."""


async def forward_requests(client: Stream, upstream: Upstream) -> None:
    """Until the client should be sent the end. An `OSError` means that it should be reset."""
    while True:
        async with asyncio.timeout(IDLE_SECONDS):
            client.unread = await client.receive()
        try:
            if not client.unread or not await _Exchange(client, upstream).run():
                return
        except h11.ProtocolError:
            raise ConnectionError("a peer broke HTTP") from None


class _Peer:
    """h11 for one exchange. It is never reused, so a body of known length can bypass it."""

    def __init__(self, stream: Stream, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream, self._http = stream, h11.Connection(role, MAX_HEAD_BYTES)

    async def receive(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self.stream.receive())
        return event

    async def send(self, event: h11.Event) -> None:
        await self.stream.send(self._http.send(event) or b"")

    def detach(self) -> Stream:
        """The stream, from where h11 has stopped."""
        self.stream.unread = self._http.trailing_data[0] + self.stream.unread
        return self.stream

    async def send_body(self, sink: "_Peer", length: int | None) -> None:
        """Without a length, h11 frames it anew, and trailers are dropped."""
        if length is not None:
            await relay(self.detach(), sink.stream, length)
            return
        while isinstance(event := await self.receive(), h11.Data):
            await sink.send(event)
        self.detach()
        await sink.send(h11.EndOfMessage())


class _Exchange:
    """One request and its response."""

    def __init__(self, client: Stream, upstream: Upstream) -> None:
        self._client, self._upstream = _Peer(client, h11.SERVER), upstream
        self._request_is_sent = False

    async def run(self) -> bool:
        """Whether the client may send another."""
        request = None
        try:
            request = await self._read_request()
            stream, added = await self._upstream.open(request)
            server = _Peer(stream, h11.CLIENT)
            await server.send(heads.rewrite(request, added))
            response = await self._converse(request, server, hide_alternatives=bool(added))
        except RefusedError as refusal:
            await self._refuse(refusal, with_body=not request or request.method != b"HEAD")
            return False
        if response is None:
            self._upstream.note_upgrade(added)
            await tunnel(self._client.stream, server.detach())
            return False
        if not heads.keeps_alive(response) or heads.may_leave_body_unread(request, response.status_code):
            self._upstream.close()
        closes = heads.has_token(response, b"connection", b"close")
        return self._request_is_sent and heads.keeps_alive(request) and not closes

    async def _read_request(self) -> h11.Request:
        try:
            async with asyncio.timeout(HEAD_SECONDS):
                request = await self._client.receive()
        except h11.RemoteProtocolError as error:
            raise RefusedError(error.error_status_hint, "the request is not valid HTTP/1.1") from None
        assert isinstance(request, h11.Request)
        return request

    async def _converse(
        self, request: h11.Request, server: _Peer, *, hide_alternatives: bool
    ) -> h11.Response | None:
        """Both ways at once, since a server may answer before it has the body. None after an upgrade."""
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._send_request_body(request, server))
                response = await self._send_response(request, server, hide_alternatives)
                sending.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return response

    async def _send_request_body(self, request: h11.Request, server: _Peer) -> None:
        client = self._client.stream
        with suppress(OSError):
            length = heads.content_length(request) if heads.has_body(request) else 0
            await self._client.send_body(server, length)
            self._request_is_sent = True
            client.unread = await client.receive()
            if client.unread:
                return
        # The server learns that the client has left. What it has answered by now is still passed on.
        await server.stream.send_end()

    async def _send_response(
        self, request: h11.Request, server: _Peer, hide_alternatives: bool
    ) -> h11.Response | None:
        while isinstance(head := await server.receive(), h11.InformationalResponse):
            if request.http_version == b"1.1":
                await self._client.send(
                    h11.InformationalResponse(
                        status_code=head.status_code, reason=head.reason, headers=head.headers
                    )
                )
            if head.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                return None
        if not isinstance(head, h11.Response):
            raise ConnectionError("the server left without an answer")
        # Alt-Svc would lead the client to another port or to QUIC, where no header is set.
        fields = [
            (name, value)
            for name, value in head.headers.raw_items()
            if not (hide_alternatives and name.lower() == b"alt-svc")
        ]
        await self._client.send(
            h11.Response(status_code=head.status_code, reason=head.reason, headers=fields)
        )
        is_empty = request.method == b"HEAD" or head.status_code in (204, 304)
        if not is_empty and heads.field(head, b"transfer-encoding") and request.http_version == b"1.1":
            await relay_chunks(server.detach(), self._client.stream)
        else:
            await server.send_body(self._client, 0 if is_empty else heads.content_length(head))
        return head

    async def _refuse(self, refusal: RefusedError, *, with_body: bool) -> None:
        body = f"Sandfleet's firewall: {refusal}.\n".encode()
        fields = [
            ("Content-Type", "text/plain; charset=utf-8"),
            ("Content-Length", str(len(body))),
            ("Connection", "close"),
        ]
        reason = HTTPStatus(refusal.status).phrase
        await self._client.send(h11.Response(status_code=refusal.status, reason=reason, headers=fields))
        if with_body:
            await self._client.stream.send(body)
