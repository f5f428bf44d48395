"""Calls to one agent, all on the one connection over which it has named its Pod."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import aiohttp
import orjson
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from sandfleet import tracing
from sandfleet.envd import frames, pauses, preparation, snapshots, waking
from sandfleet.envd.dial import Dial
from sandfleet.envd.identity import ACCESS_TOKEN_HEADER, Identity
from sandfleet.envd.messages import MOUNT_SECONDS, Init, Metric, Mount, PeakUse
from sandfleet.envd.pod import AGENT_PORT
from sandfleet.envd.signing import SIGNATURE_HEADER, Signer

CALL_SECONDS = 5
MAX_ANSWER_BYTES = 2**20
MAX_MESSAGE_CHARS = 500
_TRANSFER: dict[str, Any] = {
    "timeout": aiohttp.ClientTimeout(),  # A transfer has limits of its own.
    "allow_redirects": False,
    "read_bufsize": snapshots.MAX_FRAME_BYTES,
}
_TRANSFER_PROBLEMS = {
    snapshots.SAVE_PATH: "the agent could not save the sandbox's files",
    snapshots.RESTORE_PATH: "the agent could not restore the files",
}


class AgentError(Exception):
    """The message may quote the agent, which runs beside untrusted code."""


class AgentUnavailable(AgentError):
    """Nothing answers yet, or another Pod does, or the connection broke. Connect again."""


class StillPreparing(AgentUnavailable):
    """The sandbox's ready command has yet to pass. The agent has waited, so ask again at once."""


class AgentRefused(AgentError):
    """The same call would fail again."""


class AgentTooOld(AgentRefused):
    """It is from a release that lacks the route, or its Pod is."""


class NotIdle(AgentRefused):
    """The sandbox has been used since it was found idle, and is not frozen."""


class ContainerRestarted(AgentRefused):
    """What a pause had frozen is gone."""


@asynccontextmanager
async def connect(
    host: str, pod_uid: str, *, port: int = AGENT_PORT, dial: Dial | None = None
) -> AsyncIterator["AgentConnection"]:
    """Enters once the agent there has reported `pod_uid`.

    async with connect(ip, pod_uid) as agent:
        if not agent.identity.initialised:
            await agent.init(Signer(keyring), {"sandboxId": ..., "accessToken": ...})
    """
    async with aiohttp.ClientSession(
        URL.build(scheme="http", host=host, port=port),
        connector=_Dialing(dial, host, port) if dial else aiohttp.TCPConnector(limit=1),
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
        self.why_no_processes: str | None = None  # After a save that asked for them.

    async def init(self, signer: Signer, init: Init) -> None:
        await self._post_signed(signer, "/init", init, CALL_SECONDS)

    async def prepare(self, signer: Signer, *, lenient: bool) -> preparation.Prepared:
        if not self.identity.stage:
            raise AgentTooOld("its agent is from a release without preparations; give its pool a newer image")
        if self.identity.stage == preparation.Stage.LACKS_FILES:
            raise AgentUnavailable("its agent waits for its files")
        path, order = preparation.PREPARE_PATH, preparation.Prepare(lenient=lenient)
        began = time.monotonic()
        try:
            _, body = await self._post_signed(signer, path, order, preparation.ANSWER_SECONDS + CALL_SECONDS)
        except StillPreparing as error:
            if time.monotonic() - began < preparation.ANSWER_SECONDS / 2:
                raise AgentUnavailable(str(error)) from None
            raise
        with suppress(ValueError, LookupError, TypeError):
            answer = orjson.loads(body)
            problem = _shown(str(answer["problem"])) if answer["problem"] else None
            return preparation.Prepared(usable=answer["usable"] is True, problem=problem)
        raise AgentRefused(f"the agent's answer to {path} has no outcome")

    async def mount(self, signer: Signer, mount: Mount) -> None:
        """After init."""
        await self._post_signed(signer, "/mount", mount, MOUNT_SECONDS + CALL_SECONDS)

    async def freeze(self, signer: Signer, pause: str, generation: int, idle_seconds: int = 0) -> None:
        order = pauses.Freeze(pause=pause, generation=generation, frozen=True, idleSeconds=idle_seconds)
        await self._order(signer, order)

    async def thaw(self, signer: Signer, pause: str, generation: int) -> None:
        await self._order(signer, pauses.Freeze(pause=pause, generation=generation, frozen=False))

    async def idle_seconds(self, token: str) -> float:
        _, body = await _call(self._session, "GET", waking.IDLE_PATH, headers={ACCESS_TOKEN_HEADER: token})
        with suppress(ValueError, LookupError, TypeError):
            if 0 <= (seconds := orjson.loads(body)["seconds"]) < 2**53:
                return float(seconds)
        raise AgentRefused(f"the agent's answer to {waking.IDLE_PATH} has no number of seconds")

    async def metrics(self, token: str, *, start: int | None = None, end: int | None = None) -> list[Metric]:
        query = {name: value for name, value in (("start", start), ("end", end)) if value is not None}
        headers = {ACCESS_TOKEN_HEADER: token}
        _, body = await _call(self._session, "GET", "/metrics", params=query, headers=headers)
        with suppress(orjson.JSONDecodeError):
            if isinstance(metrics := orjson.loads(body), list):
                return metrics
        raise AgentRefused("the agent's answer to /metrics is not a JSON array")

    async def peak(self, token: str) -> PeakUse:
        """It does not count as a use of the sandbox."""
        headers = {ACCESS_TOKEN_HEADER: token, **waking.PASSIVE}
        _, body = await _call(self._session, "GET", "/peak", headers=headers)
        with suppress(ValueError, LookupError, TypeError):
            found = orjson.loads(body)
            memory, cpus, seconds = found["memoryBytes"], found["cpus"], found["cpuSeconds"]
            if 1 <= memory < 2**53 and 0 <= cpus < 2**20 and 0 <= seconds < 2**53:
                return PeakUse(memoryBytes=int(memory), cpus=float(cpus), cpuSeconds=float(seconds))
        raise AgentRefused("the agent's answer to /peak has no figures")

    async def save(
        self, signer: Signer, *, volumes: bool, for_pause: bool = False, processes: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """A snapshot, in pieces of up to 1 MiB. It is whole only if this ends without an error.

        The sandbox's processes stand still until then, so close the generator to give up. Nothing here
        limits the size.
        """
        path, query = snapshots.SAVE_PATH, f"volumes={'true' if volumes else 'false'}"
        query += "&pause=true" * for_pause + "&processes=true" * processes
        headers = self._sign_transfer(signer, path, query)
        deadline = time.monotonic() + snapshots.MAX_SECONDS
        with _reaching(path, snapshots.STALL_SECONDS):
            async with asyncio.timeout(snapshots.STALL_SECONDS):
                answer = await self._session.post(f"{path}?{query}", headers=headers, **_TRANSFER)
            async with answer:
                if answer.status != 200:
                    async with asyncio.timeout(CALL_SECONDS):
                        raise _failure(path, answer.status, await _read(answer, path))
                if processes:
                    outcome = (
                        answer.headers.get(snapshots.PROCESSES_HEADER) or "the agent is too old for CRIU"
                    )
                    self.why_no_processes = None if outcome == snapshots.SAVED else _shown(unquote(outcome))
                while (data := await _next_data(answer.content)) is not None:
                    if time.monotonic() > deadline:
                        raise AgentRefused(f"the snapshot took over {snapshots.MAX_SECONDS} s")
                    if data:
                        yield data
                    else:
                        await asyncio.sleep(0)  # There may be no end of these.

    async def restore(
        self,
        signer: Signer,
        snapshot: AsyncIterable[bytes],
        *,
        for_pause: bool = False,
        processes: bool = False,
    ) -> None:
        """Into a fresh sandbox of the same image, which must not be used if this fails.

        An error of `snapshot` is raised as it is. The agent reports no success before `snapshot` has ended.
        """
        path, query = snapshots.RESTORE_PATH, "pause=true" * for_pause + "&processes=true" * processes
        headers = self._sign_transfer(signer, path, query)
        source_error: Exception | None = None
        deadline = time.monotonic() + snapshots.MAX_SECONDS
        stall = asyncio.timeout(snapshots.STALL_SECONDS)
        has_ended = False

        async def pieces() -> AsyncIterator[bytes]:
            nonlocal source_error, has_ended
            try:
                async for piece in snapshot:
                    if time.monotonic() > deadline:
                        raise AgentRefused(f"the restore took over {snapshots.MAX_SECONDS} s")
                    with suppress(RuntimeError):  # The call is over already.
                        stall.reschedule(asyncio.get_running_loop().time() + snapshots.STALL_SECONDS)
                    yield piece
            except Exception as error:
                source_error = error
                raise
            has_ended = True

        try:
            with _reaching(path, snapshots.STALL_SECONDS):
                async with (
                    stall,
                    self._session.post(
                        f"{path}?{query}", data=pieces(), headers=headers, **_TRANSFER
                    ) as answer,
                ):
                    body = await _read(answer, path)
        except AgentError as error:
            raise source_error or error from None
        if source_error:
            raise source_error
        if answer.status != 204:
            raise _failure(path, answer.status, body)
        if not has_ended:
            raise AgentRefused("the agent reported a restore before it had the whole snapshot")

    async def _order(self, signer: Signer, order: pauses.Freeze) -> None:
        self._check_has_snapshots()
        headers, _ = await self._post_signed(signer, pauses.FREEZE_PATH, order, pauses.FREEZE_SECONDS)
        if not (identity := Identity.from_headers(headers)) or identity.paused != order["frozen"]:
            raise AgentUnavailable("the agent has had a later order")

    def _check_has_snapshots(self) -> None:
        if not self.identity.snapshots:
            raise AgentTooOld(
                "the sandbox's agent is from a release without snapshots; give its pool a newer image"
            )

    def _sign_transfer(self, signer: Signer, path: str, query: str) -> dict[str, str]:
        self._check_has_snapshots()
        text = snapshots.signed_text(self.identity.boot, query)
        return {SIGNATURE_HEADER: signer.sign(path, self.identity.pod_uid, text)}

    async def _post_signed(
        self, signer: Signer, path: str, message: Mapping[str, object], seconds: float
    ) -> tuple[Mapping[str, str], bytes]:
        body = orjson.dumps(message)
        headers = {SIGNATURE_HEADER: signer.sign(path, self.identity.pod_uid, body)}
        return await _call(self._session, "POST", path, seconds, data=body, headers=headers)


class _Dialing(aiohttp.BaseConnector):
    def __init__(self, dial: Dial, host: str, port: int) -> None:
        super().__init__(limit=1)
        self._dial, self._address = dial, (host, port)

    async def _create_connection(self, *_: Any, **__: Any) -> ResponseHandler:
        try:
            connection = await self._dial(*self._address)
        except OSError as error:
            raise AgentUnavailable(f"cannot reach the agent: {error}") from None
        return (await asyncio.get_running_loop().create_connection(self._factory, sock=connection))[1]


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
    with _reaching(path, seconds):
        async with session.request(method, path, timeout=timeout, allow_redirects=False, **options) as answer:
            body = await _read(answer, path)
        if answer.status >= 300:
            raise _failure(path, answer.status, body)
    return answer.headers, body


@contextmanager
def _reaching(path: str, seconds: float) -> Iterator[None]:
    try:
        with tracing.child(f"agent {path}", kind="client"):
            yield
    except TimeoutError:
        raise AgentUnavailable(f"the agent did not answer {path} within {seconds:g} s") from None
    except aiohttp.ClientError as error:
        raise AgentUnavailable(f"cannot reach the agent for {path}: {error}") from None


async def _read(answer: aiohttp.ClientResponse, path: str) -> bytes:
    body = b""
    async for chunk in answer.content.iter_any():
        if len(body := body + chunk) > MAX_ANSWER_BYTES:
            raise AgentRefused(f"the agent's answer to {path} is over {MAX_ANSWER_BYTES} bytes")
    return body


def _failure(path: str, status: int, body: bytes) -> AgentError:
    kind = AgentUnavailable if status == 503 or path == "/health" else AgentRefused
    if path == preparation.PREPARE_PATH and status == 503:
        return StillPreparing(_reason(body))
    if path == pauses.FREEZE_PATH:
        kind = {
            pauses.RESTARTED_STATUS: ContainerRestarted,
            waking.NOT_IDLE_STATUS: NotIdle,
            501: AgentTooOld,
        }.get(status, kind)
    problem = _TRANSFER_PROBLEMS.get(path) or f"the agent answered {path} with {status}"
    return kind(f"{problem}: {_reason(body)}")


async def _next_data(content: aiohttp.StreamReader) -> bytes | None:
    """None once the agent has said that the snapshot is whole."""
    try:
        async with asyncio.timeout(snapshots.STALL_SECONDS):
            flags, length = frames.HEADER.unpack(await content.readexactly(frames.HEADER.size))
            if flags not in (snapshots.DATA_FLAG, frames.END_FLAG) or length > snapshots.MAX_FRAME_BYTES:
                raise AgentRefused("what the agent sent is not a snapshot")
            body = await content.readexactly(length)
    except (asyncio.IncompleteReadError, aiohttp.ClientError):
        raise AgentUnavailable("the agent's connection ended before the snapshot was whole") from None
    if flags == snapshots.DATA_FLAG:
        return body
    if body == b"{}":
        return None
    with suppress(ValueError, LookupError, TypeError):
        body = orjson.dumps(orjson.loads(body)["error"])
    raise AgentRefused(f"{_TRANSFER_PROBLEMS[snapshots.SAVE_PATH]}: {_reason(body)}")


def _reason(body: bytes) -> str:
    try:
        text = str(orjson.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace")
    return _shown(text)


def _shown(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text[:MAX_MESSAGE_CHARS])
