"""`waiting` and `pool-activity`. Any claimer answers for all, whichever shard it is of."""

import asyncio
import heapq
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from operator import attrgetter
from typing import NoReturn

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus, NoResponders
from sandfleet.bus.ticks import until_tick
from sandfleet.claimer.model.claim_state import ClaimState
from sandfleet.claimer.model.explain import explain_record
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.pools import Pools
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.messages.activity import (
    ACTIVITY_SUBJECT,
    WAITING_SUBJECT,
    ActivityNeed,
    PoolActivityReply,
    PoolActivityRequest,
    WaitingClaims,
    WaitingClaimsReply,
    WaitingClaimsRequest,
    WaitingReport,
)
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.subjects import NOBODY

REPORT_SECONDS = 1
REPORT_LASTS_SECONDS = 4
GROUPS_PER_MESSAGE = 200
CLAIMS_NAMED = 5
MAX_CAUSE_CHARS = 600
ANSWER_SECONDS = 2.5


@dataclass(eq=False)
class Activity:
    """A verb's `owner` is `NOBODY` for the administrator."""

    bus: Bus
    owners: Owners
    pools: Pools
    index: SandboxIndex
    nats_clock: NatsClock
    waiting_here: Callable[[], Iterable[ClaimState]]
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self._name = uuid.uuid4().hex
        self._reports: dict[str, tuple[float, list[WaitingClaims]]] = {}

    async def of_pools(self, owner: str, request: PoolActivityRequest) -> PoolActivityReply:
        is_admin, policy = owner == NOBODY, self.owners.policy(owner)
        if request.namespace and not is_admin:
            policy.check_namespace(owner, request.namespace)
        need = ActivityNeed(owner=None if is_admin else owner, request=request)
        while True:
            try:
                answer = await self.bus.request(ACTIVITY_SUBJECT, need.encode(), timeout=ANSWER_SECONDS)
            except NoResponders:
                message = "no pool-autoscaler is running, which keeps the pools' history"
                raise SandfleetError(Code.UNAVAILABLE, message, retryable=False) from None
            reply = PoolActivityReply.model_validate_json(answer)
            reply.pools = [pool for pool in reply.pools if is_admin or policy.allows(pool.namespace)]
            if not reply.next_page_token:
                return reply
            if reply.pools:  # The token names a pool, which must be one that the owner may see.
                reply.next_page_token = f"{reply.pools[-1].namespace}/{reply.pools[-1].name}"
                return reply
            request.page_token = reply.next_page_token

    async def waiting(self, owner: str, request: WaitingClaimsRequest) -> WaitingClaimsReply:
        self._forget_old()
        reported = (group for _, groups in self._reports.values() for group in groups)
        wanted = (
            g for g in reported if owner in (NOBODY, g.owner) and request.namespace in (None, g.namespace)
        )
        return WaitingClaimsReply(waiting=merged(wanted)[:GROUPS_PER_MESSAGE])

    async def run(self) -> NoReturn:
        """Sends nothing while no claim waits."""
        messages = 0
        async with self.bus.subscription(WAITING_SUBJECT, self._receive):
            while True:
                await asyncio.sleep(until_tick(REPORT_SECONDS))
                groups = list(self._groups_here())
                before, messages = messages, -(-len(groups) // GROUPS_PER_MESSAGE)
                for number in range(max(before, messages)):
                    part = groups[number * GROUPS_PER_MESSAGE :][:GROUPS_PER_MESSAGE]
                    report = WaitingReport(sender=f"{self._name}-{number}", waiting=part)
                    await self.bus.publish_best_effort(WAITING_SUBJECT, report.encode())

    def _groups_here(self) -> Iterator[WaitingClaims]:
        alike: dict[object, list[ClaimState]] = {}
        now = self.now()
        for run in {run.claim.key: run for run in self.waiting_here()}.values():
            if now - self.nats_clock.as_hub_time(run.claim.submitted_at) >= REPORT_SECONDS:
                alike.setdefault((run.claim.owner, run.claim.pool_key, run.record.step), []).append(run)
        for runs in alike.values():
            first = heapq.nsmallest(CLAIMS_NAMED, runs, key=attrgetter("claim.submitted_at"))
            claim, record = first[0].claim, first[0].record
            locked = self.index.cache.get(record.intent.key) if record.intent else None
            locked = locked if locked and record.intent and locked.locked_by(record.intent) else None
            pool = self.pools.visible(claim.pool_key, claim.owner)
            explained = explain_record(
                claim.key.id, record, locked, self.pools.problem(pool.key) if pool else None
            )
            if explained.status == "waiting":
                yield WaitingClaims(
                    owner=claim.owner,
                    namespace=claim.pool_key.namespace,
                    pool=claim.pool_key.name,
                    step=explained.step,
                    count=len(runs),
                    claims=[run.claim.key.id for run in first],
                    since=datetime.fromtimestamp(claim.submitted_at, UTC),
                    message=explained.message,
                    cause=explained.cause and explained.cause[:MAX_CAUSE_CHARS],
                )

    async def _receive(self, message: Msg) -> None:
        try:
            report = WaitingReport.model_validate_json(message.data)
        except ValidationError:
            return
        self._forget_old()
        self._reports[report.sender] = time.monotonic(), report.waiting

    def _forget_old(self) -> None:
        oldest = time.monotonic() - REPORT_LASTS_SECONDS
        self._reports = {sender: report for sender, report in self._reports.items() if report[0] > oldest}


def merged(groups: Iterable[WaitingClaims]) -> list[WaitingClaims]:
    """Joins the groups that several claimers have of the same kind. The oldest comes first."""
    joined: dict[object, WaitingClaims] = {}
    for group in sorted(groups, key=attrgetter("since")):
        if older := joined.get(kind := (group.owner, group.namespace, group.pool, group.step)):
            claims = [*older.claims, *group.claims][:CLAIMS_NAMED]
            group = older.model_copy(update={"count": older.count + group.count, "claims": claims})
        joined[kind] = group
    return list(joined.values())
