"""The verbs report, batches, batch-begun and batch-stopped."""

import math
from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from enum import StrEnum
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.errors import ErrorInfo
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import Identifier, ObjectName, Request

MAX_BATCH_CLAIMS = 100_000
MAX_PAGE = 1000
MAX_MESSAGE_CHARS = 300


class Verdict(StrEnum):
    """Whose doing the end of a run was."""

    USER = "user"
    PLATFORM = "platform"
    UNKNOWN = "unknown"
    PENDING = "pending"


class ReportRequest(Request):
    """Asks for one page of a batch's report, in the order of the claims' ids."""

    batch: Identifier
    namespace: ObjectName | None = None
    """Only the claims in this namespace, also for the summary."""
    only_run_again: bool = False
    """Only the rows of the claims to run again. The summary still counts all."""
    summary_only: bool = False
    limit: int = Field(default=MAX_PAGE, ge=1, le=MAX_PAGE)
    page_token: Annotated[str, Field(max_length=63)] = ""
    """The `nextPageToken` of the page before."""


class AdminReportRequest(ReportRequest):
    owner: Identifier


class BatchesRequest(Request):
    """Asks for one page of the owner's batches. The one that changed last comes last, and may come twice."""

    namespace: ObjectName | None = None
    """Only those that have a claim in this namespace."""
    since_seconds: float | None = Field(default=None, ge=0, le=10**9)
    """Only those that have changed within this time."""
    page_token: Annotated[str, Field(pattern=r"^([0-9a-f]{8}-[0-9]{1,19})?$")] = ""
    """The `nextPageToken` of the page before."""


class AdminBatchesRequest(BatchesRequest):
    owner: Identifier | None = None
    """Leave out for every owner."""


class BatchBegunRequest(Request):
    """Says how many claims are to come, so that the report warns if their sender dies."""

    batch: Identifier
    count: int = Field(ge=1, le=MAX_BATCH_CLAIMS)
    """The batch is to have the claims from <batch>-0 to <batch>-<count - 1>."""


class BatchStoppedRequest(Request):
    """Says that a batch's sender has given up, so that the claims which never arrived have rows too."""

    batch: Identifier
    count: int = Field(ge=1, le=MAX_BATCH_CLAIMS)
    """The batch was to have the claims from <batch>-0 to <batch>-<count - 1>."""
    namespace: Annotated[ObjectName, Field(max_length=63)] = "default"
    code: Identifier
    """That of the error at which it stopped."""
    message: Annotated[str, Field(max_length=MAX_MESSAGE_CHARS)] = ""

    @classmethod
    def at(cls, error: ErrorInfo, batch: str, count: int, namespace: str) -> Self:
        message, count = error.message[:MAX_MESSAGE_CHARS], min(count, MAX_BATCH_CLAIMS)
        return cls(batch=batch, count=count, namespace=namespace, code=error.code, message=message)


class Peak(Model):
    """The most that a sandbox was seen to use, in its agent's words."""

    memory_bytes: int
    cpus: float
    """The highest average between two of the agent's samples."""
    cpu_seconds: float
    """All that it has used."""
    measured_at: datetime
    """What it used after this is not counted."""


class ReportRow(Model):
    """One claim. A field that is missing is not known, or does not apply."""

    claim: str
    state: str
    """waiting or failed for a claim without a sandbox, and otherwise the sandbox's state."""
    verdict: str
    """user, platform or unknown. It is pending while the run goes on unharmed."""
    reason: str | None = None
    """The word for what the verdict rests on, such as released or evicted."""
    message: str | None = None
    """It may quote the sandbox's output, so treat it as untrusted text."""
    run_again: bool = False
    submitted_at: datetime | None = None
    wait_seconds: float | None = None
    """From its submission to its sandbox or its failure, or until now."""
    warm: bool | None = None
    """Whether a sandbox was ready for it when it came."""
    cluster: str | None = None
    namespace: str | None = None
    pool: str | None = None
    sandbox: str | None = None
    claimed_at: datetime | None = None
    ended_at: datetime | None = None
    ended_as: str | None = None
    """The sandbox's own reason, or the claim's error code. An evicted sandbox may end as released."""
    peak: Peak | None = None


class Percentiles(Model):
    """By the nearest rank."""

    p50: float
    p90: float
    p99: float
    max: float


class ReportSummary(Model):
    claims: int
    verdicts: dict[str, int]
    """How many claims have each verdict."""
    reasons: dict[str, dict[str, int]]
    """For each verdict, how many claims have each reason."""
    warm_share: float | None = None
    """From 0 to 1, of the claims that are known to have been served warm or cold."""
    wait_seconds: Percentiles | None = None
    """Of the claims that were served."""
    run_again_count: int
    run_again: list[str]
    """The ids of the claims to run again. A reply has the first 1,000, and `onlyRunAgain` gives all."""


class Gap(Model):
    """Why a report may lack rows, or parts of rows."""

    reason: str
    """retention, share, nats_lost, not_stored, not_arrived or too_large. More may come."""
    message: str


class ReportReply(Reply):
    batch: str
    summary: ReportSummary | None = None
    """On the first page."""
    incomplete: list[Gap] = Field(default_factory=list)
    """Empty if nothing is known to be missing."""
    kept_until: datetime | None = None
    """When its oldest rows go."""
    rows: list[ReportRow]
    next_page_token: str | None = None


class BatchInfo(Model):
    """A batch that has a report."""

    name: str
    owner: str
    namespaces: list[str]
    """Those of its claims."""
    started_at: datetime
    updated_at: datetime
    """When its report last changed, to within a few seconds."""


class BatchesReply(Reply):
    batches: list[BatchInfo]
    next_page_token: str | None = None


class Tally(NamedTuple):
    """What a summary needs of a row."""

    claim: str
    verdict: str
    reason: str | None
    warm: bool | None
    served_after: float | None
    run_again: bool

    @classmethod
    def of(cls, row: ReportRow) -> "Tally":
        waited = row.wait_seconds if row.sandbox else None
        return cls(row.claim, row.verdict, row.reason, row.warm, waited, row.run_again)


def summarize(tallies: Iterable[Tally]) -> ReportSummary:
    rows = list(tallies)
    verdicts, reasons = Counter(row.verdict for row in rows), dict[str, dict[str, int]]()
    for (verdict, reason), count in Counter((row.verdict, row.reason) for row in rows).most_common():
        if reason:
            reasons.setdefault(verdict, {})[reason] = count
    warmth = [row.warm for row in rows if row.warm is not None]
    again = [row.claim for row in rows if row.run_again]
    return ReportSummary(
        claims=len(rows),
        verdicts={verdict.value: 0 for verdict in Verdict} | verdicts,
        reasons=reasons,
        warm_share=sum(warmth) / len(warmth) if warmth else None,
        wait_seconds=_percentiles(sorted(row.served_after for row in rows if row.served_after is not None)),
        run_again_count=len(again),
        run_again=again,
    )


def _percentiles(ordered: list[float]) -> Percentiles | None:
    if not ordered:
        return None
    p50, p90, p99 = (ordered[math.ceil(len(ordered) * percent / 100) - 1] for percent in (50, 90, 99))
    return Percentiles(p50=p50, p90=p90, p99=p99, max=ordered[-1])
