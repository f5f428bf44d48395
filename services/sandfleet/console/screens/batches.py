"""The list of batches, and the report of one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import datetime

from aiohttp import web

from sandfleet.client.link import Link
from sandfleet.client.report_csv import as_csv
from sandfleet.console.downloads import attachment
from sandfleet.console.routing import POLL_SECONDS, Routes
from sandfleet.console.viewer import Viewer
from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.reports import (
    AdminReportRequest,
    BatchInfo,
    ReportReply,
    ReportRequest,
    ReportSummary,
)

PATH = "/api/batches/{name}"
MAX_BATCHES = 5000
MAX_SUMMARIES = 25
# A long report or list is read more rarely.
READ_PER_SECOND = 500

routes = Routes()


@routes.feed("/api/batches")
async def batches(viewer: Viewer, _: web.Request) -> AsyncIterator[Json]:
    """The list whenever it has changed, and after it the summary of each of the newest that has."""
    listed: list[BatchInfo] | None = None
    summarized: dict[tuple[str, str], datetime] = {}
    while True:
        lister = viewer.admin if viewer.is_admin else viewer.client
        found, claims = await lister.batches(namespace=viewer.namespace), 0
        if found != listed:
            yield {"batches": found[:MAX_BATCHES], "count": len(found)}
        listed, before, summarized = found, summarized, {}
        for batch in found[:MAX_SUMMARIES]:
            summarized[key := (batch.owner, batch.name)] = batch.updated_at
            if before.get(key) != batch.updated_at and (summary := await _summary(viewer, batch)):
                claims += summary.claims
                yield {"of": "/".join(key), "summary": summary.model_copy(update={"run_again": []})}
        await asyncio.sleep(POLL_SECONDS + (len(found) + claims) / READ_PER_SECOND)


@routes.feed(PATH)
async def report(viewer: Viewer, request: web.Request) -> AsyncIterator[Json]:
    """The summary, the rows in pages, and from then on only what changes."""
    known: dict[str, int] = {}
    head, is_complete = None, False
    while True:
        unseen = set(known)
        async for page in _pages(viewer, request):
            digests = {row.claim: hash(row.encode()) for row in page.rows}
            changed = [row for row in page.rows if known.get(row.claim) != digests[row.claim]]
            known |= digests
            unseen.difference_update(digests)
            message: Json = {"changed": changed} if changed else {}
            if page.summary and head != (latest := _head_of(page)):
                message["head"] = head = latest
            if not page.next_page_token and (unseen or not is_complete):
                message |= {"gone": list(unseen), "isComplete": (is_complete := True)}
            if message:
                yield message
        for claim in unseen:
            del known[claim]
        await asyncio.sleep(POLL_SECONDS + len(known) / READ_PER_SECOND)


@routes.download(PATH)
async def csv(viewer: Viewer, request: web.Request) -> web.StreamResponse:
    async def chunks() -> AsyncGenerator[bytes]:
        header, is_first = as_csv([]), True
        async for page in _pages(viewer, request):
            text = as_csv(page.rows)
            yield (text if is_first else text.removeprefix(header)).encode()
            is_first = False

    return await attachment(request, f"{request.match_info['name']}.csv", chunks())


def _pages(viewer: Viewer, request: web.Request) -> AsyncIterator[ReportReply]:
    """One page is in memory at a time, where the client's `report` would hold them all."""
    fields = {"batch": request.match_info["name"], "namespace": viewer.namespace}
    if not viewer.is_admin:
        return viewer.link.pages("report", ReportRequest.check(fields), ReportReply)
    asked = AdminReportRequest.check(fields | {"owner": request.query.get("owner")})
    return Link(None, asked.owner, viewer.bus).pages("admin.report", asked, ReportReply)


def _head_of(page: ReportReply) -> Json:
    """The rows say which claims to run again."""
    return page.model_dump(
        mode="json", exclude={"rows": True, "next_page_token": True, "summary": {"run_again"}}
    )


async def _summary(viewer: Viewer, batch: BatchInfo) -> ReportSummary | None:
    """None for a batch whose report has gone since it was listed."""
    try:
        if viewer.is_admin:
            return (await viewer.admin.report(batch.name, owner=batch.owner, summary_only=True)).summary
        return (await viewer.client.report(batch.name, namespace=viewer.namespace, summary_only=True)).summary
    except SandfleetError as error:
        if error.code != Code.NOT_FOUND:
            raise
        return None
