"""Passes one stream on to a member's API server. The member's headers and redirects never reach the hub's."""

import asyncio
import contextlib

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from sandfleet.kube import Denied, Kube, KubeError
from sandfleet.kube.errors import error_for
from sandfleet.kube.refusals import Refusal
from sandfleet.kubelet_api.calls import LOG, Call
from sandfleet.kubelet_api.copies import Mirror
from sandfleet.runtime.http import tunnel
from sandfleet.runtime.http.proxying import header_names
from sandfleet.runtime.http.upstream import Outgoing, Upstream

USER_AGENT = "sandfleet-kubelet-api"
# What the two ends need to agree on a protocol.
_HANDSHAKE = header_names(
    "X-Stream-Protocol-Version",
    *(f"Sec-WebSocket-{name}" for name in ("Key", "Accept", "Version", "Protocol", "Extensions")),
)
_UPGRADE = header_names("Connection", "Upgrade")


async def relay(
    request: web.BaseRequest, call: Call, mirror: Mirror, member: Kube, idle_seconds: float
) -> web.StreamResponse:
    headers = CIMultiDict([pair for pair in request.headers.items() if pair[0].lower() in _HANDSHAKE])
    headers["User-Agent"] = USER_AGENT
    outgoing = Outgoing(request.method, call.target_in(mirror.namespace), headers, is_session=True)
    if call.subresource == LOG:
        async with contextlib.aclosing(Upstream(member, idle_seconds)) as upstream:
            return await _relay_log(request, outgoing, upstream, mirror.member, idle_seconds)
    upgrade = request.headers["Upgrade"]
    async with tunnel.offering(upgrade, outgoing, await member.credentials()) as answer:
        if answer.status != tunnel.SWITCHING_PROTOCOLS:
            raise refusal_for(mirror.member, error_for(answer.status, await answer.refusal_body()))
        answer.head = handshake_alone(answer.head)
        return await tunnel.splice(request, answer, idle_seconds)


def handshake_alone(head: bytes) -> bytes:
    """The head of a member's 101, without the headers that the upgrade does not need."""
    kept = [
        line
        for line in head.splitlines()[1:]
        if line.partition(b":")[0].decode("latin-1").lower() in _HANDSHAKE | _UPGRADE
    ]
    return b"\r\n".join([b"HTTP/1.1 101 Switching Protocols", *kept, b"", b""])


def refusal_for(member: str, error: KubeError) -> Refusal:
    if isinstance(error, Denied):
        advice = f"repeat `sandfleet clusters add` for {member}, which grants it"
        return Refusal(403, f"the hub's account in {member} lacks a right: {advice}. It says: {error}")
    return Refusal(error.status if error.status in (400, 403) else 502, f"{member}: {error}")


async def _relay_log(
    request: web.BaseRequest, outgoing: Outgoing, upstream: Upstream, member: str, idle_seconds: float
) -> web.StreamResponse:
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(tunnel.HANDSHAKE_SECONDS):
                answer = await stack.enter_async_context(upstream.send(outgoing))
                if answer.status != 200:
                    raise refusal_for(member, error_for(answer.status, await _start_of(answer)))
        except (aiohttp.ClientError, OSError) as error:
            raise Refusal(502, f"{member}: {str(error) or 'no answer in time'}") from None
        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        response.force_close()
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                async with asyncio.timeout(idle_seconds):
                    await response.write(chunk)
            await response.write_eof()
        except (aiohttp.ClientError, OSError):
            if request.transport:  # A log that merely ended here could pass for a whole one.
                request.transport.abort()
        return response


async def _start_of(answer: aiohttp.ClientResponse) -> bytes:
    try:
        return await answer.content.readexactly(tunnel.MAX_REFUSAL_BYTES)
    except asyncio.IncompleteReadError as whole:
        return whole.partial
