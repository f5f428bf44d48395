"""The asyncio client."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self, Unpack

from sandfleet.bus import Bus, NatsSecurity
from sandfleet.client.activity import ActivityOptions, read_activity, read_waiting
from sandfleet.client.admin import AsyncAdmin
from sandfleet.client.agent_link import MAX_ANSWER_BYTES, Http
from sandfleet.client.announcements import (
    ExpectOptions,
    WarmingProgress,
    expect,
    get_announcement,
    wait_until_warm,
)
from sandfleet.client.batch import AsyncBatch
from sandfleet.client.claiming import ClaimedSandbox, claim_request
from sandfleet.client.connection import default_owner
from sandfleet.client.events import AsyncEvents
from sandfleet.client.link import Link
from sandfleet.client.losses import warn_of_loss
from sandfleet.client.options import (
    ClaimOptions,
    ExtendOptions,
    ForkOptions,
    Network,
    PauseOptions,
    ReleaseOptions,
    ResumeOptions,
    SnapshotOptions,
    WaitOptions,
    documents_options,
    on_wire,
    request_fields,
)
from sandfleet.client.reports import BatchesOptions, Report, ReportOptions, read_batches, read_report
from sandfleet.client.sandbox import AsyncSandbox, PendingClaim
from sandfleet.client.secrets import AsyncSecrets
from sandfleet.client.snapshots import Fork, Progress, fork, take_snapshot
from sandfleet.client.templates.calls import AsyncTemplates
from sandfleet.client.watching import SandboxChanges, Watch
from sandfleet.messages.activity import PoolActivity, WaitingClaims
from sandfleet.messages.announcements import (
    AnnouncementInfo,
    AnnouncementReply,
    AnnouncementRequest,
    AnnouncementsReply,
    AnnouncementsRequest,
)
from sandfleet.messages.network_verbs import DenialsReply, DenialsRequest
from sandfleet.messages.replies import (
    ClaimResult,
    Explanation,
    GetReply,
    ListReply,
    PoolInfo,
    PoolsReply,
    ReleaseReply,
    SandboxInfo,
)
from sandfleet.messages.reports import BatchesRequest, BatchInfo, ReportRequest
from sandfleet.messages.requests import (
    ClaimRequest,
    ExplainRequest,
    ListRequest,
    PoolsRequest,
    ReleaseRequest,
    check_owner,
)
from sandfleet.messages.snapshots import (
    DeleteSnapshotRequest,
    SnapshotInfo,
    SnapshotReply,
    SnapshotsReply,
    SnapshotsRequest,
)
from sandfleet.messages.verbs import VERBS


@documents_options
class AsyncClient:
    """Claims and manages the sandboxes of one owner.

    Every failure is a `SandfleetError`, and each method names its own codes. Any call can also raise
    `invalid` for a bad argument, `forbidden` if NATS refuses it, `overloaded`, or `unavailable` if NATS or
    the claimers do not answer. Where a method takes both, give the id of either the `sandbox` or its `claim`.
    """

    def __init__(
        self,
        nats_url: str | None = None,
        *,
        owner: str | None = None,
        bus: Bus | None = None,
        security: NatsSecurity | None = None,
        voucher: str | None = None,
        max_answer_bytes: int = MAX_ANSWER_BYTES,
    ) -> None:
        """Makes a client, which connects on first use. Raises `invalid` for a malformed owner.

        `nats_url` is by default $SANDFLEET_NATS_URL, else $NATS_URL, else this machine. `owner` is by default
        $SANDFLEET_OWNER, else "default". `security` holds TLS files and credentials, by default from the
        environment. Asyncio clients can share one `bus`, which they leave open. A `voucher` is for
        Sandfleet's own services, and names the API key that they act for in audit events. They also
        lower `max_answer_bytes`, which bounds each of an agent's answers but a file's content.
        """
        self.owner = default_owner() if owner is None else owner
        check_owner(self.owner)
        self._link = Link(nats_url, self.owner, bus, security, voucher)
        self._http = Http(max_answer_bytes)
        self._epochs: dict[str, str] = {}
        self._batches: set[asyncio.Task[None]] = set()
        self.admin = AsyncAdmin(self._link)
        self.events = AsyncEvents(self._link)
        self.secrets = AsyncSecrets(self._link)
        self.templates = AsyncTemplates(self._link)

    async def __aenter__(self) -> Self:
        await self._link.connected()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connections and cancels the waiting claims of batches. Sandboxes stay claimed."""
        batches = [batch for batch in self._batches if batch.get_loop() is asyncio.get_running_loop()]
        for batch in batches:
            batch.cancel()
        await asyncio.gather(*batches, return_exceptions=True)
        await self._http.close()
        await self._link.close()

    @property
    def is_open(self) -> bool:
        """Whether the client holds a connection that `close` would close."""
        return self._link.is_open or self._http.is_open

    def claim(self, pool: str | None = None, **options: Unpack[ClaimOptions]) -> PendingClaim:
        """Takes a sandbox from the SandboxSet named `pool`, which may set other defaults for the options.

        Cancelling the wait, or Ctrl-C, cancels the claim or releases the sandbox that it got meanwhile. Each
        volume to mount is a dict with pvName, mountPath and optionally readOnly. Raises `unknown_pool`,
        `no_stock` if the pool is empty and `wait` is false, `timeout`, `cancelled`, `conflict` if the id was
        used with other options, `forbidden` or `quota_exceeded` for the owner's limits, `data_loss`, and
        `SetupFailed` if the sandbox does not get ready.

        With a snapshot, `pool` is by default the snapshot's. That also raises `not_found`, `data_loss` for
        a damaged snapshot, and `wrong_state` if the pool can no longer give the snapshot's image.
        """

        async def claiming() -> AsyncSandbox:
            return await self._claim(claim_request(pool, options), options.get("id") is not None)

        return PendingClaim(claiming())

    def claim_batch(
        self, pool: str | None, count: int, **options: Unpack[ClaimOptions]
    ) -> AsyncBatch[AsyncSandbox]:
        """Returns a batch of `count` claims on `pool`, from 1 to 100,000, with the ids `<batch>-0` and up.

        Iterate over it for each claim's sandbox or error. Raises `invalid` if an `id` is given.
        """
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
        """Returns a sandbox as it is now, by its id or its `claim`.

        Raises `not_found` if the owner has no such `sandbox`. One that ended recently is still returned.
        """
        return await self._about("get", sandbox, claim)

    async def extend(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        lifetime_seconds: float,
        **options: Unpack[ExtendOptions],
    ) -> AsyncSandbox:
        """Keeps a `sandbox`, or that of a `claim`, for `lifetime_seconds` from now, and returns it.

        Raises `not_found`, `wrong_state` if it has ended, and `forbidden` beyond the owner's limit.
        """
        fields = request_fields(options, ExtendOptions)
        return await self._about("extend", sandbox, claim, lifetimeSeconds=lifetime_seconds, **fields)

    async def retain(
        self, sandbox: str | None = None, *, claim: str | None = None, paused_retention_seconds: float
    ) -> AsyncSandbox:
        """Keeps a `sandbox`, or that of a `claim`, for `paused_retention_seconds` after each pause.

        That holds for the present pause too. `FOREVER` sets no end but the owner's limit. Returns the
        sandbox. Raises `not_found`, and `wrong_state` if it has ended.
        """
        return await self._about("retain", sandbox, claim, pausedRetentionSeconds=paused_retention_seconds)

    async def pause(
        self, sandbox: str | None = None, *, claim: str | None = None, **options: Unpack[PauseOptions]
    ) -> AsyncSandbox:
        """Stops a `sandbox`, or that of a `claim`, and returns it once all that the mode keeps is safe.

        A pause that fails leaves it running. Raises `invalid` for a mode that it cannot keep, `data_loss` if
        no file would be kept, `quota_exceeded` or `unavailable` if its files cannot be saved, `not_found`,
        `wrong_state` if it has ended, and `timeout` if the wait ends first, in which case the pause goes on.
        """
        paused = await self._about("pause", sandbox, claim, **request_fields(options, PauseOptions))
        if paused.paused_at:  # One that had lost its Pod was paused already, and nothing new is saved.
            warn_of_loss(paused)
        return paused

    async def resume(
        self, sandbox: str | None = None, *, claim: str | None = None, **options: Unpack[ResumeOptions]
    ) -> AsyncSandbox:
        """Starts a paused `sandbox`, or that of a `claim`, and returns it once it runs.

        It keeps its id, URL and token. If it has lost its Pod, `lost` says what went with that, `saved_at`
        says how old its files are, and a warning is logged. Raises `data_loss` if a volume has been deleted
        or its saved files are damaged, `not_found`, `wrong_state` if it has ended, and `timeout` if the wait
        ends first, in which case the start goes on.
        """
        resumed = await self._about("resume", sandbox, claim, **request_fields(options, ResumeOptions))
        warn_of_loss(resumed)
        return resumed

    async def update(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        image: str,
        **options: Unpack[WaitOptions],
    ) -> AsyncSandbox:
        """Changes the first container's `image` in a `sandbox`, or that of a `claim`, and returns it.

        Raises `forbidden` if the pool does not allow the image, `setup_failed` if the image does not start,
        `not_found`, `wrong_state`, and `timeout` if the wait ends first.
        """
        fields = request_fields(options, WaitOptions)
        return await self._about("update", sandbox, claim, image=image, **fields)

    async def update_network(
        self, sandbox: str | None = None, *, claim: str | None = None, network: Network
    ) -> AsyncSandbox:
        """Replaces all `network` rules of a `sandbox`, or that of a `claim`, and returns it once they hold.

        So `{}` opens it. Raises `invalid` for a malformed rule, which leaves the old ones, `not_found`,
        `wrong_state`, and `timeout` if its firewall does not answer, in which case it gets them later.
        """
        fields = {"network": on_wire(network), "updateId": uuid.uuid4().hex}
        return await self._about("update-network", sandbox, claim, **fields)

    async def denials(self, sandbox: str | None = None, *, claim: str | None = None) -> DenialsReply:
        """Returns what a `sandbox`, or that of a `claim`, was denied in its present Pod, the latest first.

        The sandbox chose each host, so treat that as untrusted text. Raises `not_found` and `wrong_state`.
        """
        request = DenialsRequest.check({"sandbox": sandbox, "claim": claim})
        return await self._link.ask("denials", request, DenialsReply)

    async def snapshot(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        on_progress: Progress = None,
        **options: Unpack[SnapshotOptions],
    ) -> SnapshotInfo:
        """Saves the files of a running `sandbox`, or that of a `claim`, and returns the complete snapshot.

        Its processes stand still meanwhile, and are not saved. `on_progress` is called about once a second
        with the bytes so far. Without an id, cancelling the call cancels the save. Raises `not_found`,
        `wrong_state`, `quota_exceeded`, and `conflict` if the id was used for another sandbox or name.
        """
        fields = {"sandbox": sandbox, "claim": claim, **request_fields(options, SnapshotOptions)}
        return await take_snapshot(self._link, fields, on_progress)

    async def snapshots(
        self, *, sandbox: str | None = None, namespace: str | None = None
    ) -> list[SnapshotInfo]:
        """Returns the owner's snapshots, newest first: all, or those of a `sandbox` or in a `namespace`."""
        request = SnapshotsRequest.check({"sandbox": sandbox, "namespace": namespace, "limit": 500})
        pages = self._link.pages("snapshots", request, SnapshotsReply)
        return [snapshot async for page in pages for snapshot in page.snapshots]

    async def delete_snapshot(self, snapshot: str, *, namespace: str | None = None) -> SnapshotInfo:
        """Deletes the `snapshot` with this id or name, and returns it. Raises `not_found`.

        Claims that have begun to restore it go on. Only a name in several namespaces needs a `namespace`.
        """
        request = DeleteSnapshotRequest.check({"snapshot": snapshot, "namespace": namespace})
        return (await self._link.ask("delete-snapshot", request, SnapshotReply)).snapshot

    async def fork(
        self,
        sandbox: str | None = None,
        *,
        claim: str | None = None,
        count: int = 1,
        on_progress: Progress = None,
        **options: Unpack[ForkOptions],
    ) -> Fork[AsyncSandbox]:
        """Copies the files of a running `sandbox`, or that of a `claim`, into `count` new sandboxes.

        They inherit its variables, labels, annotations, port options, network rules and mounts, but no
        process. A child's failure is an entry of the result. `on_progress` is as for `snapshot`, whose errors
        this also raises. Without an id, cancelling the call releases the children.
        """
        fields = {"sandbox": sandbox, "claim": claim, "count": count, **request_fields(options, ForkOptions)}
        return await fork(self._link, fields, on_progress, self._claimed)

    async def expect(
        self, pool: str | None = None, *, count: int, **options: Unpack[ExpectOptions]
    ) -> AnnouncementInfo:
        """Announces `count` claims on `pool`, so that the fleet has their sandboxes warm in time.

        Returns at once. Raises `unknown_pool`, `not_found` for a template, `forbidden`, `quota_exceeded`
        with the name of the limit that it is over, and `conflict` if the id was used with other options.
        """
        return await expect(
            self._link, {"pool": pool, "count": count, **request_fields(options, ExpectOptions)}
        )

    async def announcement(self, id: str) -> AnnouncementInfo:
        """Returns the announcement with this `id` as it is now. Raises `not_found`."""
        return await get_announcement(self._link, id)

    async def announcements(self) -> list[AnnouncementInfo]:
        """Returns the owner's announcements, with those that have ended in the last hour."""
        pages = self._link.pages("announcements", AnnouncementsRequest(), AnnouncementsReply)
        return [announcement async for page in pages for announcement in page.announcements]

    async def wait_for_announcement(
        self, id: str, *, timeout_seconds: float | None = None, on_progress: WarmingProgress = None
    ) -> AnnouncementInfo:
        """Returns the announcement with this `id` once its sandboxes are ready, or have all been claimed.

        Raises `timeout` after `timeout_seconds`. Without those, it raises `no_stock` if the announcement is
        blocked when it is due. Both say why, and leave it in force. `on_progress` is called with each look at
        it. Also raises `not_found`, `quota_exceeded`, and `wrong_state` if it lapses or is cancelled.
        """
        return await wait_until_warm(self._link, id, timeout_seconds, on_progress)

    async def cancel_announcement(self, id: str) -> AnnouncementInfo:
        """Ends the announcement with this `id`, and returns it. Raises `not_found`."""
        request = AnnouncementRequest.check({"id": id})
        return (await self._link.ask("cancel-announcement", request, AnnouncementReply)).announcement

    async def explain(self, claim: str) -> Explanation:
        """Returns what the `claim` with this id is doing or how it ended. Raises `not_found`."""
        return await self._link.ask("explain", ExplainRequest.check({"claim": claim}), Explanation)

    async def release(self, sandbox: str | None = None, **options: Unpack[ReleaseOptions]) -> ReleaseReply:
        """Deletes the `sandbox` with this id, or else what exactly one of the options names.

        Returns the ids of the `released` sandboxes and the `cancelled` claims. Raises `not_found` for an
        unknown sandbox.
        """
        fields = {"sandbox": sandbox, **request_fields(options, ReleaseOptions)}
        return await self._link.release_all("release", ReleaseRequest.check(fields))

    async def report(self, batch: str, **options: Unpack[ReportOptions]) -> Report:
        """Returns what became of each claim of a `batch`, and whose doing that was.

        Raises `not_found` if nothing is kept of the batch.
        """
        request = ReportRequest.check({"batch": batch, **request_fields(options, ReportOptions)})
        return await read_report(self._link, "report", request)

    async def batches(self, **options: Unpack[BatchesOptions]) -> list[BatchInfo]:
        """Returns the owner's batches that have a report, the newest first."""
        request = BatchesRequest.check(request_fields(options, BatchesOptions))
        return await read_batches(self._link, "batches", request)

    async def pools(self, namespace: str | None = None) -> list[PoolInfo]:
        """Returns the stock of each pool in a `namespace`, by default in all that the owner may use."""
        request = PoolsRequest.check({"namespace": namespace})
        return [pool async for page in self._link.pages("pools", request, PoolsReply) for pool in page.pools]

    async def pool_activity(
        self, namespace: str | None = None, **options: Unpack[ActivityOptions]
    ) -> list[PoolActivity]:
        """Returns each pool's recent stock, claims and resizes, in a `namespace` or in all."""
        return await read_activity(self._link, "pool-activity", namespace, options)

    async def waiting(self, namespace: str | None = None) -> list[WaitingClaims]:
        """Returns the owner's claims that wait, in a `namespace` or in all, by pool and with the cause."""
        return await read_waiting(self._link, "waiting", namespace)

    async def list(self, selector: str = "", *, batch: str | None = None) -> list[AsyncSandbox]:
        """Returns the owner's sandboxes: all by default, or those of a label `selector` or a `batch`."""
        request = ListRequest.check({"selector": selector, "batch": batch, "limit": 1000})
        return [self._handle(info) for info in await self._link.list_all("list", request)]

    async def scan(self) -> AsyncIterator[AsyncSandbox]:
        """Yields all of the owner's sandboxes, with one page of up to 1,000 in memory at a time."""
        async for page in self._link.pages("list", ListRequest(limit=1000), ListReply):
            for info in page.sandboxes:
                yield self._handle(info)

    async def watch(
        self, selector: str = "", *, batch: str | None = None
    ) -> AsyncGenerator[SandboxChanges[AsyncSandbox]]:
        """Yields what `list` returns for this `selector` and `batch`, and from then on what changes.

        Quick changes are merged. One that emits no event, such as a label from kubectl, shows within 5
        seconds, and one more for every 200 sandboxes.
        """
        request = ListRequest.check({"selector": selector, "batch": batch, "limit": 1000})
        async with contextlib.aclosing(Watch(self._link, "list", request, self.owner).changes()) as watch:
            async for news in watch:
                yield SandboxChanges([*map(self._handle, news.changed)], news.gone, news.is_complete)

    async def _claim(
        self, request: ClaimRequest, is_repeatable: bool, was_served: bool = False
    ) -> AsyncSandbox:
        return self._claimed(
            await self._link.claim(request, is_repeatable=is_repeatable, was_served=was_served)
        )

    def _claimed(self, result: ClaimResult) -> AsyncSandbox:
        sandbox = AsyncSandbox.from_result(result)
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
        sandbox._is_passive = isinstance(info, ClaimedSandbox) and info._is_passive
        return sandbox
