"""The administrator's calls."""

from collections.abc import AsyncGenerator
from typing import Unpack

from sandfleet.bus import BusError
from sandfleet.client.activity import ActivityOptions, read_activity, read_waiting
from sandfleet.client.connection import as_sandfleet_error
from sandfleet.client.events import AsyncEvents
from sandfleet.client.link import Link
from sandfleet.client.options import AdminReleaseOptions, documents_options, request_fields
from sandfleet.client.reports import BatchesOptions, Report, ReportOptions, read_batches, read_report
from sandfleet.client.watching import SandboxChanges, Watch
from sandfleet.messages.activity import PoolActivity, WaitingClaims
from sandfleet.messages.fleet import FleetStatus
from sandfleet.messages.replies import GetReply, PoolInfo, PoolsReply, ReleaseReply, SandboxInfo
from sandfleet.messages.reports import AdminBatchesRequest, AdminReportRequest, BatchInfo
from sandfleet.messages.requests import AdminGetRequest, AdminListRequest, AdminReleaseRequest, PoolsRequest
from sandfleet.messages.templates import AdminTemplatesRequest, TemplateInfo, TemplatesReply


@documents_options
class AsyncAdmin:
    """Calls across owners. The NATS user must be allowed to publish to `sandfleet.admin.*`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.events = AsyncEvents(link, of_all_owners=True)

    async def release(
        self, sandbox: str | None = None, **options: Unpack[AdminReleaseOptions]
    ) -> ReleaseReply:
        """Like the client's `release`, for any owner's `sandbox`. Raises `forbidden` without the right."""
        fields = {"sandbox": sandbox, **request_fields(options, AdminReleaseOptions)}
        return await self._link.release_all("admin.release", AdminReleaseRequest.check(fields))

    async def get(self, sandbox: str) -> SandboxInfo:
        """Like the client's `get`, for any owner's `sandbox`, and without its tokens."""
        request = AdminGetRequest.check({"sandbox": sandbox})
        return (await self._link.ask("admin.get", request, GetReply)).sandbox

    async def report(self, batch: str, *, owner: str, **options: Unpack[ReportOptions]) -> Report:
        """Like the client's `report`, for a `batch` of any `owner`."""
        fields = {"batch": batch, "owner": owner, **request_fields(options, ReportOptions)}
        return await read_report(self._link, "admin.report", AdminReportRequest.check(fields))

    async def batches(
        self, *, owner: str | None = None, **options: Unpack[BatchesOptions]
    ) -> list[BatchInfo]:
        """Like the client's `batches`, for one `owner` or for all."""
        request = AdminBatchesRequest.check({"owner": owner, **request_fields(options, BatchesOptions)})
        return await read_batches(self._link, "admin.batches", request)

    def watch(
        self, selector: str = "", *, owner: str | None = None, batch: str | None = None
    ) -> AsyncGenerator[SandboxChanges[SandboxInfo]]:
        """Like the client's `watch`, for what `list` returns with this `selector`, `owner` and `batch`."""
        fields = {"selector": selector, "owner": owner, "batch": batch, "limit": 1000}
        return Watch(self._link, "admin.list", AdminListRequest.check(fields), owner).changes()

    async def pools(self, namespace: str | None = None) -> list[PoolInfo]:
        """Like the client's `pools`, for every owner's, in a `namespace` or in all."""
        pages = self._link.pages("admin.pools", PoolsRequest.check({"namespace": namespace}), PoolsReply)
        return [pool async for page in pages for pool in page.pools]

    async def pool_activity(
        self, namespace: str | None = None, **options: Unpack[ActivityOptions]
    ) -> list[PoolActivity]:
        """Like the client's `pool_activity`, for every owner's pools, in a `namespace` or in all."""
        return await read_activity(self._link, "admin.pool-activity", namespace, options)

    async def waiting(self, namespace: str | None = None) -> list[WaitingClaims]:
        """Like the client's `waiting`, for every owner's claims, in a `namespace` or in all."""
        return await read_waiting(self._link, "admin.waiting", namespace)

    async def templates(self) -> list[TemplateInfo]:
        """Returns every owner's built templates."""
        pages = self._link.pages("admin.templates", AdminTemplatesRequest(), TemplatesReply)
        return [template async for page in pages for template in page.templates]

    async def fleet(self) -> FleetStatus:
        """Returns the state of the clusters, the services and the offloaded namespaces. It takes a second."""
        from sandfleet.client.fleet import read_fleet  # Late, since it loads the Kubernetes client.

        try:
            return await read_fleet(await self._link.connected())
        except BusError as error:
            raise as_sandfleet_error(error) from None

    async def list(
        self, selector: str = "", *, owner: str | None = None, batch: str | None = None
    ) -> list[SandboxInfo]:
        """Returns the sandboxes of all owners, without their tokens.

        A label `selector`, an `owner` and a `batch` each narrow the list. Raises `forbidden` without the
        right.
        """
        fields = {"selector": selector, "owner": owner, "batch": batch, "limit": 1000}
        return await self._link.list_all("admin.list", AdminListRequest.check(fields))
