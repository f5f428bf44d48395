"""Across owners. It needs a NATS user that may publish to `sandfleet.admin.*`."""

from sandfleet.client.link import Link
from sandfleet.messages.replies import ReleaseReply, SandboxInfo
from sandfleet.messages.requests import AdminListRequest, AdminReleaseRequest


class AsyncAdmin:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def release(
        self,
        sandbox: str | None = None,
        *,
        owner: str | None = None,
        claim: str | None = None,
        selector: str | None = None,
        batch: str | None = None,
    ) -> ReleaseReply:
        """Every target but a sandbox needs its `owner`."""
        fields = {"sandbox": sandbox, "owner": owner, "claim": claim, "selector": selector, "batch": batch}
        return await self._link.release_all("admin.release", AdminReleaseRequest.check(fields))

    async def list(
        self, selector: str = "", *, owner: str | None = None, batch: str | None = None
    ) -> list[SandboxInfo]:
        """Without their tokens."""
        fields = {"selector": selector, "owner": owner, "batch": batch, "limit": 1000}
        return await self._link.list_all("admin.list", AdminListRequest.check(fields))
