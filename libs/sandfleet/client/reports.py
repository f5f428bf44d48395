"""A batch's report and the list of batches, from their pages."""

from datetime import datetime
from typing import Annotated, TypedDict

from sandfleet.client.link import Link
from sandfleet.client.options import Seconds, Switch, Text
from sandfleet.messages.base import Model
from sandfleet.messages.reports import (
    BatchesReply,
    BatchesRequest,
    BatchInfo,
    Gap,
    ReportReply,
    ReportRequest,
    ReportRow,
    ReportSummary,
    Tally,
    summarize,
)


class ReportOptions(TypedDict, total=False):
    namespace: Annotated[Text, "Only the claims in this namespace."]
    only_run_again: Annotated[Switch, "Only the rows of the claims to run again."]
    summary_only: Annotated[Switch, "No rows. The summary then names at most 1,000 claims to run again."]


class BatchesOptions(TypedDict, total=False):
    namespace: Annotated[Text, "Only the batches that have a claim in this namespace."]
    since_seconds: Annotated[Seconds, "Only the batches that have changed within this time."]


class Report(Model):
    """What became of each claim of a batch, and whose doing that was."""

    batch: str
    summary: ReportSummary
    incomplete: list[Gap]
    """Why rows may be missing. Empty if nothing is known to be."""
    kept_until: datetime | None = None
    rows: list[ReportRow]


async def read_report(link: Link, verb: str, request: ReportRequest) -> Report:
    pages = [page async for page in link.pages(verb, request, ReportReply)]
    rows, first = [row for page in pages for row in page.rows], pages[0]
    summary = first.summary
    if summary is None or not (request.summary_only or request.only_run_again):
        summary = summarize(map(Tally.of, rows))  # They may have changed since the first page.
    return Report(
        batch=first.batch,
        summary=summary,
        incomplete=list({gap.reason: gap for page in pages for gap in page.incomplete}.values()),
        kept_until=first.kept_until,
        rows=rows,
    )


async def read_batches(link: Link, verb: str, request: BatchesRequest) -> list[BatchInfo]:
    pages = link.pages(verb, request, BatchesReply)
    found = {(batch.owner, batch.name): batch async for page in pages for batch in page.batches}
    return sorted(found.values(), key=lambda batch: batch.started_at, reverse=True)
