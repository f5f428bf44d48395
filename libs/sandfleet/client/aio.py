"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Generator
from typing import Any, Self, Unpack

from pydantic import PrivateAttr

from sandfleet.bus import Bus, NatsSecurity
from sandfleet.client.admin import AsyncAdmin
from sandfleet.client.agent_link import AgentLink, Http
from sandfleet.client.batch import AsyncBatch
from sandfleet.client.claiming import ClaimedSandbox, ClaimOptions, claim_request
from sandfleet.client.commands import Command, CommandResult, RunOptions, run
from sandfleet.client.connection import default_owner
from sandfleet.client.files import AsyncFiles
from sandfleet.client.link import Link
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import (
    Explanation,
    GetReply,
    ListReply,
    PoolInfo,
    PoolsReply,
    ReleaseReply,
    SandboxInfo,
)
from sandfleet.messages.requests import (
    ClaimRequest,
    ExplainRequest,
    ListRequest,
    PoolsRequest,
    ReleaseRequest,
    check_owner,
)
from sandfleet.messages.verbs import VERBS


class AsyncSandbox(ClaimedSandbox):
    """Each method brings its fields up to date."""

    _client: "AsyncClient" = PrivateAttr()

    @property
    def agent(self) -> AgentLink:
        return AgentLink(self._client._http, self)

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self.agent)

    async def run(self, command: Command, **options: Unpack[RunOptions]) -> CommandResult:
        """Text is a line for bash, and a list is a program and its arguments. Cancelling kills it."""
        return await run(self.agent, command, options)

    async def refresh(self) -> None:
        self._become(await self._client.get(self.id))

    async def extend(self, lifetime_seconds: float, *, shorten: bool = False) -> None:
        self._become(await self._client.extend(self.id, lifetime_seconds=lifetime_seconds, shorten=shorten))

    async def pause(
        self,
        *,
        after_seconds: float | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        self._become(
            await self._client.pause(
                self.id,
                after_seconds=after_seconds,
                accept_data_loss=accept_data_loss,
                timeout_seconds=timeout_seconds,
            )
        )

    async def resume(
        self,
        *,
        lifetime_seconds: float | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> None:
        self._become(
            await self._client.resume(
                self.id,
                lifetime_seconds=lifetime_seconds,
                accept_data_loss=accept_data_loss,
                timeout_seconds=timeout_seconds,
            )
        )

    async def update(self, *, image: str, timeout_seconds: float | None = None) -> None:
        self._become(await self._client.update(self.id, image=image, timeout_seconds=timeout_seconds))

    async def release(self) -> None:
        """Harmless if it has ended already."""
        try:
            await self._client.release(self.id)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()


class PendingClaim(Coroutine[Any, Any, AsyncSandbox]):
    """Await it to keep the sandbox, or use `async with` to release it on exit."""

    def __init__(self, claiming: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._claiming = claiming

    def __await__(self) -> Generator[Any, Any, AsyncSandbox]:
        return self._claiming.__await__()

    def send(self, value: Any) -> Any:
        return self._claiming.send(value)

    def throw(self, *error: Any) -> Any:
        return self._claiming.throw(*error)

    def close(self) -> None:
        self._claiming.close()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = await self._claiming
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.release()


class AsyncClient:
    """Acts as `owner` ($SANDFLEET_OWNER) on `nats_url` ($NATS_URL). Every failure is a `SandfleetError`.

    A method that takes a sandbox's id takes the id of its `claim` instead. Clients of many owners can
    share one `bus`, which stays its maker's to close.
    """

    def __init__(
        self,
        nats_url: str | None = None,
        *,
        owner: str | None = None,
        bus: Bus | None = None,
        security: NatsSecurity | None = None,
    ) -> None:
        self.owner = default_owner() if owner is None else owner
        check_owner(self.owner)
        self._link = Link(nats_url, self.owner, bus, security)
        self._http = Http()
        self._batches: set[asyncio.Task[None]] = set()
        self.admin = AsyncAdmin(self._link)

    async def __aenter__(self) -> Self:
        await self._link.connected()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Sandboxes stay claimed. A batch's claims that still wait are cancelled."""
        batches = [batch for batch in self._batches if batch.get_loop() is asyncio.get_running_loop()]
        for batch in batches:
            batch.cancel()
        await asyncio.gather(*batches, return_exceptions=True)
        await self._http.close()
        await self._link.close()

    @property
    def is_open(self) -> bool:
        return self._link.is_open or self._http.is_open

    def claim(self, pool: str, **options: Unpack[ClaimOptions]) -> PendingClaim:
        """Cancelling the wait cancels the claim, or releases the sandbox that it got meanwhile."""

        async def claiming() -> AsyncSandbox:
            return await self._claim(claim_request(pool, options), options.get("id") is not None)

        return PendingClaim(claiming())

    def claim_batch(self, pool: str, count: int, **options: Unpack[ClaimOptions]) -> AsyncBatch[AsyncSandbox]:
        """`count` claims with the ids `<batch>-0` and up. Name the `batch` to make it safe to repeat."""
        is_named = options.get("batch") is not None
        return AsyncBatch(
            self._link,
            lambda request, was_served: self._claim(request, is_named, was_served),
            self._batches,
            pool,
            count,
            options,
        )

    async def get(self, sandbox: str | None = None, *, claim: str | None = None) -> AsyncSandbox:
        return await self._about("get", sandbox, claim)

    async def extend(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        lifetime_seconds: float,
        shorten: bool = False,
    ) -> AsyncSandbox:
        """To `lifetime_seconds` from now. An end that is later stays, unless you `shorten` it."""
        return await self._about("extend", sandbox, claim, lifetimeSeconds=lifetime_seconds, shorten=shorten)

    async def pause(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        after_seconds: float | None = None,
        keep_seconds: float | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> AsyncSandbox:
        """Returns once its Pod is gone. Only its volumes are kept, so without any it is refused."""
        return await self._about(
            "pause",
            sandbox,
            claim,
            afterSeconds=after_seconds,
            keepSeconds=keep_seconds,
            acceptDataLoss=accept_data_loss,
            timeoutSeconds=timeout_seconds,
        )

    async def resume(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        lifetime_seconds: float | None = None,
        shorten: bool | None = None,
        accept_data_loss: bool | None = None,
        timeout_seconds: float | None = None,
    ) -> AsyncSandbox:
        """Returns once it runs again, with the same id, url and token."""
        return await self._about(
            "resume",
            sandbox,
            claim,
            lifetimeSeconds=lifetime_seconds,
            shorten=shorten,
            acceptDataLoss=accept_data_loss,
            timeoutSeconds=timeout_seconds,
        )

    async def update(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        image: str,
        timeout_seconds: float | None = None,
    ) -> AsyncSandbox:
        """Returns once its first container runs that image."""
        return await self._about("update", sandbox, claim, image=image, timeoutSeconds=timeout_seconds)

    async def explain(self, claim: str) -> Explanation:
        return await self._link.ask("explain", ExplainRequest.check({"claim": claim}), Explanation)

    async def release(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        selector: str | None = None,
        batch: str | None = None,
    ) -> ReleaseReply:
        fields = {"sandbox": sandbox, "claim": claim, "selector": selector, "batch": batch}
        return await self._link.release_all("release", ReleaseRequest.check(fields))

    async def pools(self, namespace: str | None = None) -> list[PoolInfo]:
        request, pools = PoolsRequest.check({"namespace": namespace}), []
        while True:
            page = await self._link.ask("pools", request, PoolsReply)
            pools += page.pools
            if not page.next_page_token:
                return pools
            request.page_token = page.next_page_token

    async def list(self, selector: str = "", *, batch: str | None = None) -> list[AsyncSandbox]:
        """All of the owner's sandboxes whose labels match, from however many pages."""
        request = ListRequest.check({"selector": selector, "batch": batch, "limit": 1000})
        return [self._handle(info) for info in await self._link.list_all("list", request)]

    async def scan(self) -> AsyncIterator[AsyncSandbox]:
        """All of the owner's sandboxes, with one page in memory at a time."""
        request = ListRequest(limit=1000)
        while True:
            page = await self._link.ask("list", request, ListReply)
            for info in page.sandboxes:
                yield self._handle(info)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def _claim(
        self, request: ClaimRequest, is_repeatable: bool, was_served: bool = False
    ) -> AsyncSandbox:
        sandbox = AsyncSandbox.from_result(
            await self._link.claim(request, is_repeatable=is_repeatable, was_served=was_served)
        )
        sandbox._client = self
        return sandbox

    async def _about(
        self, verb: str, sandbox: str | None, claim: str | None, **fields: object
    ) -> AsyncSandbox:
        request = VERBS[verb][0].check({"sandbox": sandbox, "claim": claim, **fields})
        return self._handle((await self._link.ask(verb, request, GetReply)).sandbox)

    def _handle(self, info: SandboxInfo) -> AsyncSandbox:
        sandbox = AsyncSandbox.model_construct(**vars(info))
        sandbox._client = self
        return sandbox
