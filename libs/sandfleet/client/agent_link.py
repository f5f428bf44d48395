"""Calls to a sandbox's agent, through the gateway."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import aiohttp
import orjson

from sandfleet import tracing
from sandfleet.client.claiming import ClaimedSandbox
from sandfleet.envd.frames import END_FLAG, HEADER, STREAM_CONTENT_TYPE, frame
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.envd.waking import PASSIVE
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Feature

CONNECT_SECONDS = 10
KEEPALIVE_SECONDS = 30
SILENCE_SECONDS = 3 * KEEPALIVE_SECONDS
MAX_ANSWER_BYTES = 64 << 20
MAX_MESSAGE_CHARS = 1000

# By HTTP status, and by Connect's name.
_CODES: dict[object, Code] = {
    **dict.fromkeys((400, 413, "invalid_argument", "failed_precondition"), Code.INVALID),
    **dict.fromkeys((401, 403, "unauthenticated", "permission_denied"), Code.FORBIDDEN),
    **dict.fromkeys((404, "not_found"), Code.NOT_FOUND),
    **dict.fromkeys((409, "already_exists"), Code.CONFLICT),
    **dict.fromkeys((429, "resource_exhausted"), Code.OVERLOADED),
    **dict.fromkeys((504, "deadline_exceeded"), Code.TIMEOUT),
    **dict.fromkeys((501, "unimplemented"), Code.WRONG_STATE),
    "data_loss": Code.DATA_LOSS,
    507: Code.QUOTA_EXCEEDED,
}

Message = dict[str, Any]


class Http:
    """One client's connections to gateways, opened on first use."""

    def __init__(self, max_answer_bytes: int = MAX_ANSWER_BYTES) -> None:
        self.max_answer_bytes = max_answer_bytes
        self._session: aiohttp.ClientSession | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._session is None or self._loop is not asyncio.get_running_loop():  # A new loop, or a fork.
            self._loop = asyncio.get_running_loop()
            self._session = aiohttp.ClientSession(
                # No limit: a command holds a connection, and its input and its kill need others.
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            )
        return self._session

    async def close(self) -> None:
        session, self._session = self._session, None
        if session and self._loop is asyncio.get_running_loop():
            await session.close()


class AgentLink:
    """HTTP and Connect calls to one agent. It runs beside untrusted code, so answers are bounded."""

    def __init__(self, http: Http, sandbox: ClaimedSandbox, max_answer_bytes: int | None = None) -> None:
        self._http = http
        self._max_answer_bytes = max_answer_bytes or http.max_answer_bytes
        self._sandbox = sandbox

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, *, headers: dict[str, str] | None = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        sandbox = self._sandbox
        url, headers = sandbox.url_for(AGENT_PORT, path), sandbox.headers | (headers or {})
        if Feature.AGENT not in (sandbox.features or ()):
            message = f"sandbox {sandbox.id} is from pool {sandbox.pool}, which does not run the agent"
            raise SandfleetError(Code.WRONG_STATE, message)
        try:
            # Until the answer begins: a stream is read in the caller's own time.
            with tracing.child(f"agent {method}", kind="client") as span:
                response = await self._http.session.request(
                    method, url, headers=headers, allow_redirects=False, **options
                )
                span.describe_http(method, path, response.status)
            async with response:
                if response.status >= 300:
                    raise _failure(await read_all(response, self._max_answer_bytes), response.status)
                yield response
        except aiohttp.ClientError as error:
            cause = str(error) or type(error).__name__
            raise SandfleetError(
                Code.UNAVAILABLE, f"lost touch with sandbox {sandbox.id}: {cause}"
            ) from error

    async def fetch(self, method: str, path: str, **options: Any) -> Any:
        async with self.request(method, path, **options) as response:
            return _parsed(await read_all(response, self._max_answer_bytes))

    async def call(
        self, procedure: str, message: Message, user: str | None = None, **options: Any
    ) -> Message:
        headers = _as_user(user) | {"Content-Type": "application/json"}
        return dict(await self.fetch("POST", procedure, data=_encoded(message), headers=headers, **options))

    async def stream(
        self,
        procedure: str,
        message: Message,
        user: str | None,
        timeout_seconds: float | None,
        *,
        wakes: bool = True,
    ) -> AsyncGenerator[Message]:
        headers = {"Content-Type": STREAM_CONTENT_TYPE, "Keepalive-Ping-Interval": str(KEEPALIVE_SECONDS)}
        if not wakes:
            headers |= PASSIVE
        if timeout_seconds is not None:
            headers["Connect-Timeout-Ms"] = str(max(round(timeout_seconds * 1000), 1))
        _encoded(message)
        async with self.request(
            "POST", procedure, data=frame(message), headers=headers | _as_user(user)
        ) as response:
            while True:
                flags, size = HEADER.unpack(await _exactly(response, HEADER.size))
                if size > self._max_answer_bytes:
                    raise SandfleetError(Code.UNAVAILABLE, f"the agent sent a message of {size} bytes")
                body = _parsed(await _exactly(response, size))
                if not flags & END_FLAG:
                    yield body
                elif "error" in body:
                    raise _failure(orjson.dumps(body["error"]), 500)
                else:
                    await response.content.read(1)  # So that the connection can be used again.
                    return


async def read_all(response: aiohttp.ClientResponse, limit: int = MAX_ANSWER_BYTES) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > limit:
            raise SandfleetError(Code.INVALID, f"the answer is over {limit >> 20} MiB")
    return bytes(body)


async def _exactly(response: aiohttp.ClientResponse, size: int) -> bytes:
    try:
        return await response.content.readexactly(size)
    except asyncio.IncompleteReadError:
        raise SandfleetError(Code.UNAVAILABLE, "the agent's answer broke off") from None


def _as_user(user: str | None) -> dict[str, str]:
    credentials = base64.b64encode(f"{user}:".encode(errors="replace")).decode()
    return {"Authorization": f"Basic {credentials}"} if user else {}


def _encoded(message: Message) -> bytes:
    try:
        return orjson.dumps(message)
    except orjson.JSONEncodeError as error:
        raise SandfleetError(Code.INVALID, f"the request cannot be sent as JSON: {error}") from None


def _parsed(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        raise SandfleetError(Code.UNAVAILABLE, "the agent's answer is not JSON") from None


def _failure(body: bytes, status: int) -> SandfleetError:
    try:
        error = orjson.loads(body)
        code, message = _CODES.get(error["code"]), str(error["message"])[:MAX_MESSAGE_CHARS]
    except (ValueError, LookupError, TypeError):
        code, message = _CODES.get(status), f"HTTP {status}"
    if status == 502 and "was not found" in message:
        code = Code.WRONG_STATE
    return SandfleetError(code or Code.UNAVAILABLE, message)
