"""Carries one HTTP exchange or WebSocket between a caller and a sandbox, without holding it in memory."""

import asyncio
import functools
from collections.abc import Callable

import aiohttp
from aiohttp import HttpVersion11, WSCloseCode, WSMsgType, web
from multidict import CIMultiDict
from yarl import URL

from sandfleet.envd.identity import ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.envd.waking import refuses_as_paused
from sandfleet.gateway.address import ID_HEADER, PORT_HEADER, Refusal
from sandfleet.gateway.agent_socket import Paused
from sandfleet.gateway.connection_pool import ConnectionPool, send_to
from sandfleet.gateway.dialing import Destination, Dialer
from sandfleet.gateway.exchanges import Exchange
from sandfleet.gateway.hosts import LocalView, mask_host
from sandfleet.messages.internal import Route
from sandfleet.messages.ports import masked_host
from sandfleet.runtime.http.hardening import MAX_HEADER_BYTES
from sandfleet.runtime.http.proxying import PER_CONNECTION, end_to_end, header_names, unsendable

MAX_WEBSOCKET_MESSAGE_BYTES = 16 << 20

_NOT_FOR_THE_AGENT = PER_CONNECTION | header_names(ID_HEADER, PORT_HEADER, "Expect", "X-Forwarded-Prefix")
_NOT_FOR_OTHER_PORTS = _NOT_FOR_THE_AGENT | header_names(ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER)
_HANDSHAKE = tuple(f"Sec-WebSocket-{part}" for part in ("Key", "Version", "Extensions", "Protocol", "Accept"))

Amend = Callable[[web.StreamResponse], None]
_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class Relay:
    """Raises only before the caller is answered: `Refusal`, `NotThere`, `ClientError` or `TimeoutError`."""

    def __init__(self, dialer: Dialer, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        session = functools.partial(
            aiohttp.ClientSession,
            connector=ConnectionPool(dialer),
            timeout=aiohttp.ClientTimeout(sock_read=idle_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            skip_auto_headers=("User-Agent", "Accept", "Accept-Encoding", "Content-Type"),
        )
        self._session = session()
        # Apart, since a middleware would slow every plain request.
        self._websockets = session(connector_owner=False, middlewares=(_refuse_redirected_handshakes,))

    async def aclose(self) -> None:
        await self._websockets.close()
        await self._session.close()

    async def carry(self, exchange: Exchange, route: Route, amend: Amend) -> web.StreamResponse:
        """`amend` gets an HTTP answer before its headers are sent."""
        assert route.ip
        request, address, is_owner = exchange.request, exchange.address, exchange.is_owners
        is_for_agent = route.agent and address.is_agents
        port = AGENT_PORT if is_for_agent else address.port
        headers = end_to_end(request.headers, _NOT_FOR_THE_AGENT if is_for_agent else _NOT_FOR_OTHER_PORTS)
        if problem := unsendable(headers):
            raise Refusal(400, problem)
        if is_for_agent:
            headers.update(address.agent_tokens)
        headers["X-Forwarded-For"] = ", ".join([*headers.getall("X-Forwarded-For", []), request.remote or ""])
        headers.setdefault("X-Forwarded-Proto", request.scheme)
        if address.prefix:
            headers["X-Forwarded-Prefix"] = address.prefix
        if "Host" not in headers:
            headers["Host"] = f"[{route.ip}]:{port}" if ":" in route.ip else f"{route.ip}:{port}"
        scheme = "https" if port in (route.https_ports or ()) and not is_for_agent else "http"
        view = LocalView(scheme, port, address.prefix)
        mask = None if is_for_agent else route.mask_request_host
        if mask:
            mask_host(headers, masked_host(mask, port))
        exposed = route.expose_localhost_ports
        to = Destination(route, port, not is_owner, loopback=is_owner if exposed is None else exposed)
        host = send_to(to, on_loopback=None if mask else view.rewrite_request)
        url = URL(f"{scheme}://{host}:{port}{address.target}", encoded=True)
        if "Upgrade" in request.headers and web.WebSocketResponse().can_prepare(request).ok:
            return await self._carry_websocket(exchange, url, headers)
        return await self._carry_http(exchange, route, url, headers, view, amend)

    async def _carry_http(
        self,
        exchange: Exchange,
        route: Route,
        url: URL,
        headers: CIMultiDict[str],
        view: LocalView,
        amend: Amend,
    ) -> web.StreamResponse:
        request, upload = exchange.request, exchange.upload
        body, is_for_agent = upload.body(), route.agent and exchange.address.is_agents
        # A streamed body cannot be sent twice, so it waits until the agent has said that it is not paused.
        asks_first = is_for_agent and route.auto_resume and not (body is None or isinstance(body, bytes))
        async with self._session.request(
            request.method, url, headers=headers, data=body, expect100=bool(asks_first), allow_redirects=False
        ) as upstream:
            if is_for_agent and refuses_as_paused(upstream.status, upstream.headers):
                upstream.close()
                raise Paused
            answered = end_to_end(upstream.headers)
            if problem := unsendable(answered):
                raise Refusal(502, f"in the sandbox's answer, {problem}")
            view.rewrite_answer(answered)
            upload.decide(wanted=upstream.status < 300)
            # An answer that has arrived whole goes out in one write, and writes are most of a request's cost.
            whole = upstream.content.read_nowait() if upstream.content.is_eof() else b""
            response = (
                web.Response(status=upstream.status, headers=answered, body=whole)
                if whole
                else web.StreamResponse(status=upstream.status, headers=answered)
            )
            amend(response)
            if request.version < HttpVersion11 or not request.content.at_eof():
                response.force_close()  # The body may have no length, or the caller's may be unread.
            if whole:
                return response
            exchange.is_answered, exchange.is_endless = True, "Content-Length" not in answered
            try:
                await response.prepare(request)
                async for chunk in upstream.content.iter_any():
                    async with asyncio.timeout(self._idle_seconds):
                        await response.write(chunk)
                await response.write_eof()
            except (aiohttp.ClientError, OSError):
                # Breaking the connection is the only way left to say that the body is incomplete.
                if request.transport:
                    request.transport.abort()
            return response

    async def _carry_websocket(
        self, exchange: Exchange, url: URL, headers: CIMultiDict[str]
    ) -> web.StreamResponse:
        offered = ",".join(headers.getall("Sec-WebSocket-Protocol", []))
        for name in _HANDSHAKE:
            headers.popall(name, None)
        async with self._websockets.ws_connect(
            url,
            headers=headers,
            protocols=[protocol.strip() for protocol in offered.split(",") if protocol.strip()],
            autoping=False,
            max_msg_size=MAX_WEBSOCKET_MESSAGE_BYTES,
        ) as upstream:
            caller = web.WebSocketResponse(
                protocols=[upstream.protocol] if upstream.protocol else (),
                autoping=False,
                compress=False,
                max_msg_size=MAX_WEBSOCKET_MESSAGE_BYTES,
            )
            exchange.is_answered = exchange.is_endless = True
            await caller.prepare(exchange.request)
            pumps = [asyncio.create_task(_pump(*ends)) for ends in ((caller, upstream), (upstream, caller))]
            try:
                await asyncio.wait(pumps)
            finally:
                for pump in pumps:
                    pump.cancel()
            return caller


async def _refuse_redirected_handshakes(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """`ws_connect` follows redirects, which would let a sandbox send the gateway to any address."""
    response = await send(request)
    if response.status != 101:
        response.close()
        if request.url.port == AGENT_PORT and refuses_as_paused(response.status, response.headers):
            raise Paused
        raise aiohttp.WSServerHandshakeError(response.request_info, (), status=response.status)
    return response


async def _pump(source: _Socket, sink: _Socket) -> None:
    code, reason = int(WSCloseCode.GOING_AWAY), ""
    try:
        while True:
            message = await source.receive()
            if message.type in (WSMsgType.TEXT, WSMsgType.BINARY, WSMsgType.PING, WSMsgType.PONG):
                payload = message.data.encode() if message.type is WSMsgType.TEXT else bytes(message.data)
                await sink.send_frame(payload, message.type)
                continue
            if message.type is WSMsgType.CLOSE:
                code, reason = message.data or WSCloseCode.OK, message.extra or ""
            break
    except (aiohttp.ClientError, OSError):
        pass
    await sink.close(code=code, message=reason.encode())
