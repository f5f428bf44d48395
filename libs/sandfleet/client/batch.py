"""Many claims that are made, followed and released as one."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from sandfleet.client.claiming import ClaimedSandbox, claim_request
from sandfleet.client.link import Link
from sandfleet.client.options import ClaimOptions
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ReleaseReply, Reply
from sandfleet.messages.reports import MAX_BATCH_CLAIMS, BatchBegunRequest, BatchStoppedRequest
from sandfleet.messages.requests import ClaimRequest, ListRequest, ReleaseRequest, Request

MAX_COUNT = MAX_BATCH_CLAIMS
TELL_SECONDS = 2
# Well within an owner's share of the claims that may wait at a claimer.
IN_FLIGHT = 1000
# Leaves room in a claim id for "-99999".
MAX_NAME_CHARS = 57

S = TypeVar("S", bound=ClaimedSandbox)


@dataclass(frozen=True)
class BatchResult(Generic[S]):
    """One claim's outcome: a sandbox or an error."""

    claim: str
    sandbox: S | None = None
    error: SandfleetError | None = None


class AsyncBatch(Generic[S]):
    """Iterate for the results as they arrive. `async with` releases everything on exit.

    After a failure no further claims are sent, and those that were not get that same error.
    """

    def __init__(
        self,
        link: Link,
        claim: Callable[[ClaimRequest, bool], Awaitable[S]],
        running: set[asyncio.Task[None]],
        pool: str | None,
        count: int,
        options: ClaimOptions,
    ) -> None:
        if isinstance(count, bool) or not isinstance(count, int) or not 1 <= count <= MAX_COUNT:
            raise SandfleetError(Code.INVALID, f"count: must be a whole number from 1 to {MAX_COUNT}")
        if options.get("id") is not None:
            raise SandfleetError(Code.INVALID, "id: a batch's claims are named after it; give batch instead")
        given = options.get("batch")
        self.name = f"b-{secrets.token_hex(6)}" if given is None else given
        self.count = count
        self.earlier: set[str] | None = set() if given is None else None
        """Its claims that had a sandbox before it began. No claim is sent while this is None."""
        self._request = claim_request(pool, options | {"batch": self.name})
        if len(self.name) > MAX_NAME_CHARS:
            raise SandfleetError(Code.INVALID, f"batch: may have {MAX_NAME_CHARS} characters at most")
        self._link = link
        self._claim = claim
        self._running = running
        self._sending: asyncio.Task[None] | None = None
        self._unanswered = set(range(count))
        self._results: asyncio.Queue[BatchResult[S]] = asyncio.Queue()
        self._failure: SandfleetError | None = None
        self._may_have_lost = self._has_reported = False

    async def __aenter__(self) -> Self:
        self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.release()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> BatchResult[S]:
        self._start()
        if self._results.empty() and not self._unanswered:
            raise StopAsyncIteration
        return await self._results.get()

    async def release(self) -> ReleaseReply:
        """Releases the batch's sandboxes, cancels its waiting claims, and returns the ids of both."""
        self._failure = self._failure or _cancelled()
        try:
            await self._report_stop()
            return await self._link.release_all("release", ReleaseRequest(batch=self.name))
        finally:
            if self._sending:  # Each claim that is still unanswered withdraws itself.
                self._sending.cancel()
                await asyncio.wait([self._sending])

    def _start(self) -> None:
        if self._sending is None:
            self._sending = asyncio.create_task(self._send())
            self._running.add(self._sending)
            self._sending.add_done_callback(self._finish)

    async def _send(self) -> None:
        if self.earlier is None:
            held = await self._link.list_all("list", ListRequest(batch=self.name, limit=1000))
            self.earlier = {sandbox.claim for sandbox in held}
        if self.count > 1:
            await self._tell("batch-begun", BatchBegunRequest(batch=self.name, count=self.count))
        # Alone, so that a bad image, volume or snapshot spends two sandboxes and not two for each claim.
        alone = 1 if self._request.may_spend_sandboxes else 0
        await self._send_each(range(alone))
        await self._send_each(range(alone, self.count))
        await self._report_stop()

    async def _report_stop(self) -> None:
        """So that the claims which no claimer has seen have rows in the batch's report too."""
        failure = self._failure
        if failure and self._sending and (self._unanswered or self._may_have_lost) and not self._has_reported:
            stop = BatchStoppedRequest.at(failure.info, self.name, self.count, self._request.namespace)
            self._has_reported |= await self._tell("batch-stopped", stop)

    async def _tell(self, verb: str, request: Request) -> bool:
        """Whether a claimer has heard it. The batch goes on either way."""
        with contextlib.suppress(SandfleetError, TimeoutError):
            async with asyncio.timeout(TELL_SECONDS):
                await self._link.ask(verb, request, Reply, patience_seconds=0)
                return True
        return False

    async def _send_each(self, indexes: range) -> None:
        unsent = iter(indexes)

        async def worker() -> None:
            for index in unsent:
                if not self._failure:
                    await self._send_one(index)

        async with asyncio.TaskGroup() as workers:
            for _ in indexes[:IN_FLIGHT]:
                workers.create_task(worker())

    async def _send_one(self, index: int) -> None:
        request = self._request.model_copy(update={"id": self._id(index)})
        try:
            sandbox = await self._claim(request, request.id in (self.earlier or ()))
            sandbox.check_unspent("batch name")
            self._answer(index, sandbox=sandbox)
        except SandfleetError as error:
            self._failure = self._failure or error
            self._may_have_lost |= error.code in (Code.UNAVAILABLE, Code.OVERLOADED)
            self._answer(index, error=error)

    def _finish(self, sending: asyncio.Task[None]) -> None:
        self._running.discard(sending)
        cause = self._failure or _cancelled()
        if not sending.cancelled() and (unexpected := sending.exception()):
            internal = SandfleetError(Code.UNAVAILABLE, f"internal error: {unexpected!r}")
            cause = unexpected if isinstance(unexpected, SandfleetError) else internal
        # A copy, since a reserved sandbox belongs to one claim.
        error = SandfleetError(cause.code, cause.message, cause.retryable)
        for index in sorted(self._unanswered):
            self._answer(index, error=error)

    def _answer(self, index: int, sandbox: S | None = None, error: SandfleetError | None = None) -> None:
        self._unanswered.remove(index)
        self._results.put_nowait(BatchResult(self._id(index), sandbox, error))

    def _id(self, index: int) -> str:
        return f"{self.name}-{index}"


def _cancelled() -> SandfleetError:
    return SandfleetError(Code.CANCELLED, "the batch was released, or its client closed")
