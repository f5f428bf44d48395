"""One batch's facts in memory, and the rows that follow from them. Pure."""

import bisect
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice

from sandfleet.claimer.reports.facts import WHOLE, Attempt, Facts, Forced, Head, Kind, Plan, Sighting, Stop
from sandfleet.claimer.reports.rows import WAITING, deciding_attempt, row_of, unsent_row
from sandfleet.messages.base import format_time, moment
from sandfleet.messages.replies import State
from sandfleet.messages.reports import MAX_BATCH_CLAIMS, Gap, ReportRow, Tally

# A sandbox may show a moment before its claim's outcome does.
IN_FLIGHT_SECONDS = 10
# A batch that seems to begin this soon after a loss may have begun before it.
AFTER_LOSS_SECONDS = 3600
_DIGITS = re.compile(r"[0-9]+")


def in_order(claim: str) -> str:
    """So that run-9 comes before run-10."""
    return _DIGITS.sub(lambda number: f"{len(number[0]):02}{number[0]}", claim)


class Table:
    def __init__(self) -> None:
        self._parts: dict[str, dict[str, bytes]] = {}
        self._unsent: dict[str, Stop] = {}
        self._awaited: set[str] = set()
        """The claims that their sender has announced, and that have no row."""
        self._forced_at: list[float] = []
        self._head: Head | None = None
        self._begin: int | None = None
        self._is_cut_short = False
        self._held: dict[str, Sighting] = {}
        self._unrecorded: set[str] = set()
        self._open: set[str] = set()
        """The claims whose rows may have changed since they were tallied."""
        self._tallies: dict[str, tuple[str | None, Tally]] = {}
        """With each one's namespace."""
        self._order: list[tuple[str, str]] = []

    def __len__(self) -> int:
        return len(self._parts) + len(self._awaited)

    @property
    def namespaces(self) -> list[str]:
        return self._head.namespaces if self._head else []

    def add(self, claim: str, part: str, body: bytes, sequence: int = 0) -> None:
        kind = part.partition("-")[0]
        if claim != WHOLE:
            if self._admit(claim):
                self._parts[claim][part] = body
        elif kind == Kind.BEGIN:
            self._begin = sequence
        elif kind == Kind.HEAD:
            self._head = Head.model_validate_json(body)
        elif kind == Kind.FORCED:
            self._forced_at.append(Forced.model_validate_json(body).at)
            self._open.update(self._parts)
        elif kind == Kind.PLAN:
            plan = Plan.model_validate_json(body)
            self._awaited = {f"{plan.stem}-{index}" for index in range(plan.count)} - self._tallies.keys()
        elif kind == Kind.STOP:
            stop = Stop.model_validate_json(body)
            for index in range(stop.count):
                if not self._admit(unsent := f"{stop.stem}-{index}"):
                    break
                self._unsent[unsent] = stop

    def see(self, held: Iterable[Sighting]) -> None:
        """Takes the batch's sandboxes that exist now."""
        self._open.update(self._held)
        self._held = {}
        for sandbox in held:
            self.see_also(sandbox)

    def see_also(self, sandbox: Sighting) -> None:
        if self._admit(sandbox.claim):
            self._held[sandbox.claim] = sandbox

    def open_claims(self) -> list[str]:
        return list(self._open)

    def lacks_ending(self, claim: str) -> Attempt | None:
        """The claim's outcome, if its sandbox neither exists nor has an ending here."""
        parts, held = self._parts[claim], self._held.get(claim)
        served = [part.partition("-")[2] for part in parts if part.startswith(Kind.SERVED)]
        if all(f"{Kind.ENDING}-{each}" in parts or (held and held.sandbox == each) for each in served):
            return None
        facts = Facts.read(parts)
        _, attempt = deciding_attempt(facts) or (None, None)
        known = {each.sandbox for each in (*facts.endings, held) if each}
        return attempt if attempt and attempt.sandbox and attempt.sandbox not in known else None

    def row(self, claim: str, now: float) -> ReportRow | None:
        row = row_of(claim, Facts.read(self._parts[claim]), self._held.get(claim), now, self._forced_at)
        return unsent_row(claim, self._unsent[claim]) if row is None and claim in self._unsent else row

    def tally(self, claim: str, now: float) -> None:
        row = self.row(claim, now)
        if row:
            self._tallies[claim] = row.namespace, Tally.of(row)
            self._awaited.discard(claim)
        else:
            self._tallies.pop(claim, None)
        claimed_at = row.claimed_at.timestamp() if row and row.claimed_at else now
        lacks_outcome = row is not None and row.sandbox is not None and row.wait_seconds is None
        if lacks_outcome and claimed_at < now - IN_FLIGHT_SECONDS:
            self._unrecorded.add(claim)
        else:
            self._unrecorded.discard(claim)
        if not (row and (row.state == WAITING or (lacks_outcome and row.state == State.ENDED))):
            self._open.discard(claim)

    def tallies(self, namespace: str | None, after: str = "") -> Iterator[Tally]:
        """In order, from the one behind the claim `after`."""
        self._order.sort()  # It is nearly sorted, so this is quick.
        start = bisect.bisect(self._order, (in_order(after), after))
        found = (self._tallies.get(claim) for _, claim in islice(self._order, start, None))
        return (each[1] for each in found if each and namespace in (None, each[0]))

    def kept_until(self, retention: float) -> datetime | None:
        return moment(self._head.started_at + retention) if self._head else None

    def gaps(self, retention: float, lost_at: float | None, now: float) -> list[Gap]:
        head, gaps = self._head, dict[str, str]()
        has_lost_its_oldest = self._begin is None or (head is not None and head.begin != self._begin)
        seems_new = head is None or head.started_at < (lost_at or 0) + AFTER_LOSS_SECONDS
        if lost_at and now < lost_at + retention and (seems_new or self._unrecorded):
            gaps["nats_lost"] = lost_in_words(lost_at)
        if head and has_lost_its_oldest and now >= head.started_at + retention - IN_FLIGHT_SECONDS:
            gaps["retention"] = f"its oldest rows are gone, since {retention_in_words(retention)}"
        elif head and has_lost_its_oldest and head.begin:
            gaps["share"] = "its oldest rows were dropped, since its owner's share of the reports was full"
        elif (self._unrecorded or (head and has_lost_its_oldest)) and not gaps:
            gaps["not_stored"] = (
                "it has sandboxes whose claims are not stored, so other claims may be missing"
            )
        if head and head.has_dropped:
            gaps["not_stored"] = "a claimer dropped some of its facts, since NATS took none for too long"
        if self._awaited:
            first = min(self._awaited, key=lambda claim: (len(claim), claim))
            gaps["not_arrived"] = (
                f"{len(self._awaited):,} of its claims have not arrived, the first of which is {first}; "
                "their sender is still at work, or has died"
            )
        if self._is_cut_short:
            gaps["too_large"] = f"it has more than the {MAX_BATCH_CLAIMS:,} claims that a report shows"
        return [Gap(reason=reason, message=message) for reason, message in gaps.items()]

    def _admit(self, claim: str) -> bool:
        if claim not in self._parts:
            if len(self._parts) >= MAX_BATCH_CLAIMS:
                self._is_cut_short = True
                return False
            self._parts[claim] = {}
            self._order.append((in_order(claim), claim))
        self._open.add(claim)
        return True


def lost_in_words(lost_at: float) -> str:
    return f"NATS lost reports before {format_time(lost_at)}, so claims from before then may be missing"


def retention_in_words(retention: float) -> str:
    return f"reports are kept for {retention / 3600:.0f} h"
