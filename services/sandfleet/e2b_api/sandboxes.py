"""E2B's calls on sandboxes, for the holder of one key."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from sandfleet.client import AsyncSandbox, Code, LogEntry, SandfleetError, State
from sandfleet.client.agent_link import AgentLink
from sandfleet.client.monitoring import read_logs, read_usage
from sandfleet.e2b_api import monitoring, pausing, sizes, snapshots, views
from sandfleet.e2b_api.bodies import (
    DEFAULT_TIMEOUT_SECONDS,
    Connect,
    NetworkUpdate,
    NewFork,
    NewSandbox,
    NewSnapshot,
    Pause,
    Retention,
    Timeout,
)
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.claiming import Create
from sandfleet.e2b_api.creating import BATCH_KEY
from sandfleet.e2b_api.errors import ApiError, no_such_sandbox
from sandfleet.e2b_api.listing import Listing
from sandfleet.e2b_api.views import metadata_of
from sandfleet.messages.subjects import is_identifier

AGENT_SECONDS = 15
SAVE_SECONDS = 3600
PAUSE_SECONDS = 600
BATCH_CONCURRENCY = 20
BATCH_AGENT_SECONDS = 5
RECENT_SECONDS = 120  # Allows for a node whose clock is behind ours.
# A sandbox's owner can replace its agent, and must not fill the memory of a service that all owners share.
MAX_METRICS_BYTES = 1 << 20
MAX_LOG_BYTES = 4 << 20


class Sandboxes:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._settings = caller.settings
        self._client = caller.client
        self._namespace = caller.namespace
        self._wait = caller.wait

    async def create(self, request: web.Request) -> web.Response:
        """If the caller leaves, this is cancelled, and the client then withdraws the claim."""
        new = NewSandbox.parse(await request.read())
        sandbox = await Create(self._caller, new, request.headers.get("Idempotency-Key")).run()
        return web.json_response(views.connection(sandbox, self._settings.domain), status=201)

    async def create_snapshot(self, request: web.Request) -> web.Response:
        asked, sandbox, owner = (
            NewSnapshot.parse(await request.read()),
            await self._find(request),
            self._client.owner,
        )
        if sandbox.state == State.PAUSED:
            raise ApiError(404, f"sandbox {sandbox.id} is paused; connect to it first")
        self._wait.seconds = SAVE_SECONDS
        name = (snapshots.reference_in(asked.name, owner) or asked.name) if asked.name else None
        snapshot = await sandbox.take_snapshot(id=self._request_id(request), name=name)
        return web.json_response(snapshots.view(snapshot, owner), status=201)

    async def list_snapshots(self, request: web.Request) -> web.Response:
        owned, owner = await self._client.snapshots(namespace=self._namespace), self._client.owner
        page, token = snapshots.page(owned, request.query, owner)
        headers = {"X-Next-Token": token} if token else None
        return web.json_response([snapshots.view(each, owner) for each in page], headers=headers)

    async def fork(self, request: web.Request) -> web.Response:
        asked, sandbox = NewFork.parse(await request.read()), await self._find(request)
        self._wait.seconds = SAVE_SECONDS + self._settings.create_seconds
        made = await sandbox.fork(
            asked.count,
            id=self._request_id(request),
            batch=sandbox.batch if BATCH_KEY in metadata_of(sandbox) else None,
            timeout_seconds=self._settings.create_seconds,
            lifetime_seconds=asked.timeout or DEFAULT_TIMEOUT_SECONDS,
        )
        entries = [snapshots.fork_entry(child, self._settings.domain) for child in made.children]
        return web.json_response(entries, status=201)

    def _request_id(self, request: web.Request) -> str | None:
        return snapshots.request_id(self._namespace, request.headers.get("Idempotency-Key"))

    async def connect(self, request: web.Request) -> web.Response:
        """Resumes a paused sandbox for its timeout, and never shortens a running one's."""
        asked, sandbox = Connect.parse(await request.read()), await self._find(request)
        pausing.check_connect(asked, sandbox)
        if refusal := sizes.refusal(asked, sandbox.size):
            raise refusal
        seconds = asked.timeout or DEFAULT_TIMEOUT_SECONDS
        if sandbox.state not in (State.PAUSED, State.STARTING):
            try:
                await sandbox.extend(seconds)  # Its answer shows a pause that has begun meanwhile.
            except SandfleetError as error:
                if error.code != Code.FORBIDDEN or asked.timeout:  # Our default must not lock anybody out.
                    raise
        was_paused = sandbox.state == State.PAUSED
        if was_paused or sandbox.state == State.STARTING:
            await sandbox.resume(
                lifetime_seconds=seconds,
                shorten=True,
                drop_memory=was_paused and not asked.memory,
                roll_back=not asked.memory,
                timeout_seconds=self._settings.create_seconds,
            )
        view = views.connection(sandbox, self._settings.domain)
        return web.json_response(view, status=201 if was_paused else 200)

    async def describe(self, request: web.Request) -> web.Response:
        return web.json_response(views.detail(await self._find(request), self._settings.domain))

    async def list_page(self, request: web.Request) -> web.Response:
        page, token = await Listing.parse(request.query).page(self._all())
        headers = {"X-Next-Token": token} if token else None
        return web.json_response([views.listed(sandbox) for sandbox in page], headers=headers)

    async def list_running(self, request: web.Request) -> web.Response:
        """The first generation has no pages, and leaves out the paused."""
        found = await Listing.parse(request.query).matching(self._all())
        return web.json_response(
            [views.listed(sandbox) for sandbox in found if sandbox.state != State.PAUSED]
        )

    async def set_timeout(self, request: web.Request) -> web.Response:
        asked, sandbox = Timeout.parse(await request.read()), await self._find(request)
        if sandbox.state == State.PAUSED:  # It would become the time at which it is deleted.
            raise ApiError(409, f"sandbox {sandbox.id} is paused; connect to it with a timeout")
        await sandbox.extend(max(asked.timeout, 0.001), shorten=True)
        return web.Response(status=204)

    async def kill(self, request: web.Request) -> web.Response:
        """Also one that has failed, whose object and volumes are still there."""
        sandbox = await self._find_even_if_ended(request)
        if not (await self._client.release(sandbox.id)).released:
            raise no_such_sandbox(sandbox.id)
        return web.Response(status=204)

    async def pause(self, request: web.Request) -> web.Response:
        asked, sandbox = Pause.parse(await request.read()), await self._find(request)
        if sandbox.state == State.PAUSED:
            raise ApiError(409, f"sandbox {sandbox.id} is paused already")
        self._wait.seconds = PAUSE_SECONDS
        try:
            await sandbox.pause(
                mode=pausing.mode_of_pause(asked.memory, sandbox), timeout_seconds=PAUSE_SECONDS
            )
        except SandfleetError as error:
            if ApiError.of(error).status not in (404, 409):
                raise
            await self._find(request)
            raise ApiError(400, str(error)) from error  # The SDKs take those for "gone" and "paused already".
        return web.Response(status=204)

    async def set_paused_retention(self, request: web.Request) -> web.Response:
        if not (seconds := Retention.parse(await request.read()).retention_seconds):
            raise ApiError(400, "pausedRetentionSeconds: give a number, or null for ever")
        await (await self._find(request)).retain(seconds)
        return web.Response(status=204)

    async def update_network(self, request: web.Request) -> web.Response:
        asked, sandbox = NetworkUpdate.parse(await request.read()), await self._find(request)
        await sandbox.update_network(asked.as_rules())
        return web.Response(status=204)

    async def metrics(self, request: web.Request) -> web.Response:
        """The agent keeps them, so a paused sandbox has none."""
        sandbox = await self._find(request)
        if sandbox.state == State.PAUSED:
            return web.json_response([])
        span = {name: request.query[name] for name in ("start", "end") if name in request.query}
        async with asyncio.timeout(AGENT_SECONDS):
            samples = await read_usage(self._agent(sandbox, MAX_METRICS_BYTES), span)
        return web.json_response([sample.plain() for sample in samples])

    async def latest_metrics(self, request: web.Request) -> web.Response:
        """Leaves out each sandbox that is unknown, does not run or does not answer."""
        turns, latest = asyncio.Semaphore(BATCH_CONCURRENCY), {}
        span = {"start": str(time.time() - RECENT_SECONDS)}

        async def read(sandbox_id: str) -> None:
            async with turns:
                sandbox = await self._in_reach(sandbox_id)
                if sandbox and sandbox.state == State.RUNNING:
                    with contextlib.suppress(SandfleetError, TimeoutError):
                        async with asyncio.timeout(BATCH_AGENT_SECONDS):
                            if samples := await read_usage(self._agent(sandbox, MAX_METRICS_BYTES), span):
                                latest[sandbox_id] = samples[-1].plain()

        reads = map(read, monitoring.sandbox_ids(request.query))
        for error in filter(None, await asyncio.gather(*reads, return_exceptions=True)):
            raise error
        return web.json_response({"sandboxes": latest})

    async def logs(self, request: web.Request) -> web.Response:
        entries = await self._log_entries(request, monitoring.LOG_PARAMETERS)
        return web.json_response({"logs": list(map(monitoring.entry_view, entries))})

    async def log_lines(self, request: web.Request) -> web.Response:
        """The first generation of `logs`."""
        entries = await self._log_entries(request, monitoring.OLD_LOG_PARAMETERS)
        lines = list(map(monitoring.line_view, entries))
        return web.json_response({"logs": lines, "logEntries": list(map(monitoring.entry_view, entries))})

    async def _log_entries(self, request: web.Request, parameters: Mapping[str, str]) -> list[LogEntry]:
        """No error for a sandbox that has stopped, since E2B's command asks once more after the end."""
        query, sandbox = (
            monitoring.log_query(request.query, parameters),
            await self._find_even_if_ended(request),
        )
        if not sandbox.token or sandbox.state == State.PAUSED:
            return []
        try:
            async with asyncio.timeout(AGENT_SECONDS):
                return await read_logs(self._agent(sandbox, MAX_LOG_BYTES), query)
        except SandfleetError:
            if (await self._find_even_if_ended(request)).state in (State.PAUSED, State.ENDED):
                return []
            raise

    def _agent(self, sandbox: AsyncSandbox, max_answer_bytes: int) -> AgentLink:
        if gateway := self._settings.gateway_url:
            sandbox.url = f"{gateway.rstrip('/')}/sandboxes/{sandbox.id}"
        return AgentLink(self._caller.http, sandbox, max_answer_bytes)

    async def _find(self, request: web.Request) -> AsyncSandbox:
        sandbox = await self._find_even_if_ended(request)
        if not sandbox.token:
            why = f": it has ended ({sandbox.reason})" if sandbox.reason else ""
            raise ApiError(404, f"{no_such_sandbox(sandbox.id)}{why}")
        return sandbox

    async def _find_even_if_ended(self, request: web.Request) -> AsyncSandbox:
        """Another key's sandbox gets the very answer that an unknown one does."""
        if not (sandbox := await self._in_reach(request.match_info["id"])):
            raise no_such_sandbox(request.match_info["id"])
        return sandbox

    async def _in_reach(self, sandbox_id: str) -> AsyncSandbox | None:
        try:
            sandbox = await self._client.get(sandbox_id) if is_identifier(sandbox_id) else None
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
            sandbox = None
        return sandbox if sandbox and views.is_in_reach(sandbox, self._namespace) else None

    def _all(self) -> AsyncIterator[AsyncSandbox]:
        return (each async for each in self._client.scan() if views.is_visible(each, self._namespace))
