"""E2B's calls on sandboxes, for the holder of one key."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import web

from sandfleet.client import AsyncClient, AsyncSandbox, Code, SandfleetError, State
from sandfleet.client.agent_link import AgentLink, Http
from sandfleet.e2b_api import views
from sandfleet.e2b_api.bodies import DEFAULT_TIMEOUT_SECONDS, Connect, KeepingNoMemory, NewSandbox, Timeout
from sandfleet.e2b_api.creating import claim_once, claim_options, keyless_claim_id
from sandfleet.e2b_api.errors import ApiError, no_such_sandbox, unsupported
from sandfleet.e2b_api.listing import Listing
from sandfleet.e2b_api.settings import E2bApiSettings
from sandfleet.messages.replies import Feature
from sandfleet.messages.subjects import is_identifier

METRICS_SECONDS = 15
# A sandbox's owner can replace its agent, and must not fill the memory of a service that all owners share.
MAX_METRICS_BYTES = 1 << 20


@dataclass
class Wait:
    """How long a call may wait. A create can ask for more than the others get."""

    seconds: float


class Sandboxes:
    def __init__(
        self, settings: E2bApiSettings, http: Http, client: AsyncClient, namespace: str, wait: Wait
    ) -> None:
        self._settings = settings
        self._http = http
        self._client = client
        self._namespace = namespace
        self._wait = wait

    async def create(self, request: web.Request) -> web.Response:
        """If the caller leaves, this is cancelled, and the client then withdraws the claim."""
        new = NewSandbox.parse(await request.read())
        options = claim_options(new, self._namespace, self._settings.create_seconds)
        self._wait.seconds = max(self._wait.seconds, options["timeout_seconds"] or 0)
        if key := request.headers.get("Idempotency-Key"):
            sandbox = await claim_once(self._client, new.template_id, options, key)
        else:
            sandbox = await self._client.claim(new.template_id, **(options | {"id": keyless_claim_id()}))
        return web.json_response(views.connection(sandbox, self._settings.domain), status=201)

    async def connect(self, request: web.Request) -> web.Response:
        """Resumes a paused sandbox for its timeout, and never shortens a running one's."""
        asked, sandbox = Connect.parse(await request.read()), await self._find(request)
        seconds, was_paused = asked.timeout or DEFAULT_TIMEOUT_SECONDS, sandbox.state == State.PAUSED
        if sandbox.state in (State.PAUSED, State.STARTING):
            sandbox = await self._client.resume(
                sandbox.id,
                lifetime_seconds=seconds,
                shorten=True,
                timeout_seconds=self._settings.create_seconds,
            )
        else:
            try:
                await sandbox.extend(seconds)
            except SandfleetError as error:
                if error.code != Code.FORBIDDEN or asked.timeout:  # Our default must not lock anybody out.
                    raise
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
        if sandbox.state == State.PAUSED:  # It would become the time at which its volumes are deleted.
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
        KeepingNoMemory.parse(await request.read())
        sandbox = await self._find(request)
        if sandbox.state == State.PAUSED:
            raise ApiError(409, f"sandbox {sandbox.id} is paused already")
        if Feature.DISK_ONLY_PAUSE not in (sandbox.features or ()):
            raise unsupported(
                f"pause in pool {sandbox.pool}",
                "a pause keeps volumes but not memory, and the pool does not set spec.agent.diskOnlyPause",
            )
        try:
            await self._client.pause(sandbox.id, timeout_seconds=self._settings.create_seconds)
        except SandfleetError as error:
            if error.code != Code.WRONG_STATE:
                raise
            await self._find(request)
            raise ApiError(400, str(error)) from error  # The SDKs take a 409 for "paused already".
        return web.Response(status=204)

    async def metrics(self, request: web.Request) -> web.Response:
        """The agent keeps them, so a paused sandbox has none."""
        sandbox = await self._find(request)
        if sandbox.state == State.PAUSED:
            return web.json_response([])
        if gateway := self._settings.gateway_url:
            sandbox.url = f"{gateway.rstrip('/')}/sandboxes/{sandbox.id}"
        span = {name: request.query[name] for name in ("start", "end") if name in request.query}
        agent = AgentLink(self._http, sandbox, MAX_METRICS_BYTES)
        async with asyncio.timeout(METRICS_SECONDS):
            return web.json_response(await agent.fetch("GET", "metrics", params=span))

    async def _find(self, request: web.Request) -> AsyncSandbox:
        sandbox = await self._find_even_if_ended(request)
        if not sandbox.token:
            why = f": it has ended ({sandbox.reason})" if sandbox.reason else ""
            raise ApiError(404, f"{no_such_sandbox(sandbox.id)}{why}")
        return sandbox

    async def _find_even_if_ended(self, request: web.Request) -> AsyncSandbox:
        """Another key's sandbox gets the very answer that an unknown one does."""
        sandbox_id = request.match_info["id"]
        try:
            sandbox = await self._client.get(sandbox_id) if is_identifier(sandbox_id) else None
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
            sandbox = None
        if sandbox is None or not views.is_in_reach(sandbox, self._namespace):
            raise no_such_sandbox(sandbox_id)
        return sandbox

    def _all(self) -> AsyncIterator[AsyncSandbox]:
        return (each async for each in self._client.scan() if views.is_visible(each, self._namespace))
