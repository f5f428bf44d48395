"""Calls to one agent, all on the one connection over which it has named its Pod."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
import orjson
from yarl import URL

from sandfleet.envd.identity import ACCESS_TOKEN_HEADER, Identity
from sandfleet.envd.messages import MOUNT_SECONDS, Init, Metric, Mount
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.envd.signing import SIGNATURE_HEADER, Signer

CALL_SECONDS = 5
MAX_ANSWER_BYTES = 2**20
MAX_MESSAGE_CHARS = 500


class AgentError(Exception):
    """The message may quote the agent, which runs beside untrusted code."""


class AgentUnavailable(AgentError):
    """Nothing answers yet, or another Pod does, or the connection broke. Connect again."""


class AgentRefused(AgentError):
    """The same call would fail again."""


@asynccontextmanager
async def connect(host: str, pod_uid: str, *, port: int = AGENT_PORT) -> AsyncIterator["AgentConnection"]:
    """Enters once the agent there has reported `pod_uid`.

    async with connect(ip, pod_uid) as agent:
        if not agent.identity.initialised:
            await agent.init(Signer(keyring), {"sandboxId": ..., "accessToken": ...})
    """
    async with aiohttp.ClientSession(
        URL.build(scheme="http", host=host, port=port),
        connector=aiohttp.TCPConnector(limit=1),
        trace_configs=[_refuse_second_connection()],
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    ) as session:
        headers, _ = await _call(session, "GET", "/health")
        identity = Identity.from_headers(headers)
        if not identity or identity.pod_uid != pod_uid:
            raise AgentUnavailable(f"what answers at {host}:{port} is not the agent of Pod {pod_uid}")
        yield AgentConnection(session, identity)


class AgentConnection:
    def __init__(self, session: aiohttp.ClientSession, identity: Identity) -> None:
        self._session = session
        self.identity = identity  # As of when the connection was made.

    async def init(self, signer: Signer, init: Init) -> None:
        await self._post_signed(signer, "/init", init, CALL_SECONDS)

    async def mount(self, signer: Signer, mount: Mount) -> None:
        """After init."""
        await self._post_signed(signer, "/mount", mount, MOUNT_SECONDS + CALL_SECONDS)

    async def metrics(self, token: str, *, start: int | None = None, end: int | None = None) -> list[Metric]:
        query = {name: value for name, value in (("start", start), ("end", end)) if value is not None}
        headers = {ACCESS_TOKEN_HEADER: token}
        _, body = await _call(self._session, "GET", "/metrics", params=query, headers=headers)
        with suppress(orjson.JSONDecodeError):
            if isinstance(metrics := orjson.loads(body), list):
                return metrics
        raise AgentRefused("the agent's answer to /metrics is not a JSON array")

    async def _post_signed(self, signer: Signer, path: str, message: Init | Mount, seconds: float) -> None:
        body = orjson.dumps(message)
        headers = {SIGNATURE_HEADER: signer.sign(path, self.identity.pod_uid, body)}
        await _call(self._session, "POST", path, seconds, data=body, headers=headers)


def _refuse_second_connection() -> aiohttp.TraceConfig:
    """aiohttp would reconnect by itself, perhaps to another Pod that has the address by now."""
    has_connected = False

    async def on_connecting(*_: object) -> None:
        nonlocal has_connected
        if has_connected:
            raise AgentUnavailable("the connection to the agent has closed")
        has_connected = True

    trace = aiohttp.TraceConfig()
    trace.on_connection_create_start.append(on_connecting)
    return trace


async def _call(
    session: aiohttp.ClientSession, method: str, path: str, seconds: float = CALL_SECONDS, **options: Any
) -> tuple[Mapping[str, str], bytes]:
    timeout = aiohttp.ClientTimeout(total=seconds)
    body = b""
    try:
        async with session.request(method, path, timeout=timeout, allow_redirects=False, **options) as answer:
            async for chunk in answer.content.iter_any():
                if len(body := body + chunk) > MAX_ANSWER_BYTES:
                    raise AgentRefused(f"the agent's answer to {path} is over {MAX_ANSWER_BYTES} bytes")
    except TimeoutError:
        raise AgentUnavailable(f"the agent did not answer {path} within {seconds:g} s") from None
    except aiohttp.ClientError as error:
        raise AgentUnavailable(f"cannot reach the agent for {path}: {error}") from None
    if answer.status >= 300:
        failure = AgentUnavailable if answer.status == 503 or path == "/health" else AgentRefused
        raise failure(f"the agent answered {path} with {answer.status}: {_reason(body)}")
    return answer.headers, body


def _reason(body: bytes) -> str:
    try:
        text = str(orjson.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return "".join(char if char.isprintable() else " " for char in text[:MAX_MESSAGE_CHARS])
