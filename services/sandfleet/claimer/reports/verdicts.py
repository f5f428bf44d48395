"""Whose doing the end of a run was. Pure."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sandfleet.claimer.reports.facts import Attempt, Incident, Sighting
from sandfleet.messages.errors import RETRYABLE, Code
from sandfleet.messages.replies import State
from sandfleet.messages.reports import Verdict

BY_ADMINISTRATOR = " by an administrator"
# Two incidents this close are taken for two sides of one.
SAME_EVENT_SECONDS = 30
# Incidents that count only for a sandbox that expires at their time.
OVERDUE, POSTPONED = "overdue", "postponed"
# A restart that the owner asked for.
UPDATED = "updated"
# The last outcome of one verb. A success is stored only to replace a failure.
CALL_FAILED, CALL_SERVED = "call_failed", "call_served"

_USERS = ("released", "expired", "exited", "out_of_memory", "out_of_disk", "cancelled")
_USERS_ERRORS = (
    *(Code.INVALID, Code.UNKNOWN_POOL, Code.CONFLICT, Code.NOT_FOUND),
    *(Code.WRONG_STATE, Code.FORBIDDEN, Code.QUOTA_EXCEEDED),
)
_PLATFORMS = (
    *("evicted", "node_lost", "pod_lost", "node_out_of_memory", "cluster_removed", "resume_failed"),
    *(
        "outage",
        "released_by_administrator",
        "no_stock",
        "timeout",
        "overloaded",
        "setup_failed",
        "data_loss",
    ),
)
_VERDICTS = dict.fromkeys((*_USERS, *_USERS_ERRORS), Verdict.USER) | dict.fromkeys(
    _PLATFORMS, Verdict.PLATFORM
)
_EXIT = re.compile(r"container \S+ exited with code (-?\d+) \((\w+)\)")
# The kubelet's words for a Pod that is over a limit of its own, on a node that may have room.
_OVER_ITS_DISK = re.compile(
    r"Pod ephemeral local storage usage exceeds|Container \S+ exceeded its local ephemeral storage limit"
    r"|Usage of EmptyDir volume .* exceeds the limit"
)


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str | None = None
    message: str | None = None

    @classmethod
    def of(cls, reason: str, message: str | None = None) -> "Judgement":
        """A reason that no table has, such as one from a later release, is unknown."""
        return cls(_VERDICTS.get(reason, Verdict.UNKNOWN), str(reason), message)

    @property
    def run_again(self) -> bool:
        return self.verdict in (Verdict.PLATFORM, Verdict.UNKNOWN) or self.reason in RETRYABLE


PENDING = Judgement(Verdict.PENDING)


def judge_failure(attempt: Attempt, forced_at: Sequence[float] = ()) -> Judgement:
    """For a claim that failed. `forced_at` is when administrators have released its batch."""
    code, message = attempt.code or "failed", attempt.message or ""
    if code == Code.CANCELLED:
        if BY_ADMINISTRATOR in message or any(attempt.submitted_at <= at <= attempt.at for at in forced_at):
            return Judgement.of("released_by_administrator", message)
        # A caller that gets no answer withdraws its claim.
        return Judgement.of("outage" if attempt.in_outage else code, message)
    if code == Code.UNAVAILABLE or (attempt.in_outage and code in (Code.TIMEOUT, Code.NO_STOCK)):
        return Judgement.of("outage", message)
    if code == Code.SETUP_FAILED and attempt.asks_for_setup:
        return Judgement(Verdict.UNKNOWN, code, message)
    if code == Code.DATA_LOSS and not attempt.has_snapshot:  # It asked for pauses that would keep nothing.
        return Judgement(Verdict.USER, code, message)
    return Judgement.of(code, message)


def judge_run(sandbox: Sighting, incidents: Sequence[Incident]) -> Judgement:
    """The first thing that broke a run decides, since a harness releases its sandbox whatever happened."""
    causes = [each for each in incidents if each.what not in (OVERDUE, POSTPONED, UPDATED, CALL_SERVED)]
    if sandbox.loss:
        causes.append(sandbox.loss)
    if sandbox.restarted_at and not any(each.is_restart for each in incidents):
        message = "its container restarted, and its Pod no longer says why"
        causes.append(
            Incident(sandbox=sandbox.sandbox, what="restarted", at=sandbox.restarted_at, message=message)
        )
    last = _ending(sandbox, incidents) if sandbox.state == State.ENDED else PENDING
    timed = [(each.at, Judgement.of(each.what, each.message)) for each in causes]
    if last.reason not in (None, "released", "expired", "released_by_administrator", "deleted", "outage"):
        timed.append((sandbox.ended_at or 0, last))
    if not timed:
        return last
    timed.sort(key=lambda cause: (cause[0], cause[1].verdict is not Verdict.PLATFORM))
    first_at, first = timed[0]
    if first.verdict is not Verdict.UNKNOWN:
        return first
    # The platform's doing settles a doubt whenever it came. The user's does only if it is the same event.
    explanations = (
        judgement
        for at, judgement in timed
        if judgement.verdict is Verdict.PLATFORM
        or (judgement.verdict is Verdict.USER and at - first_at <= SAME_EVENT_SECONDS)
    )
    return next(explanations, last if last.verdict is Verdict.PLATFORM else first)


def exit_cause(code: int, reason: str, *, has_agent: bool) -> str:
    """What a container's end, other than for memory, says of its cause."""
    if reason in ("Unknown", "ContainerStatusUnknown"):  # Its runtime lost it, as in a reboot.
        return "node_lost"
    if code in (137, 143):  # The kubelet, a person on the node and the sandbox itself can all send these.
        return "killed"
    return "failed" if code and has_agent else "exited"  # The program that failed may be our agent.


def eviction_cause(message: str | None) -> str:
    return "out_of_disk" if _OVER_ITS_DISK.match(message or "") else "evicted"


def _ending(sandbox: Sighting, incidents: Sequence[Incident]) -> Judgement:
    reason, message = sandbox.reason or "vanished", sandbox.message
    if reason == "released" and BY_ADMINISTRATOR in (message or ""):
        reason = "released_by_administrator"
    elif (
        reason == "out_of_memory"
    ):  # Kubernetes says the same when the node ran out. An incident tells which.
        reason = "killed_for_memory"
    elif reason == "evicted":
        reason = eviction_cause(message)
    elif reason == "exited" and (found := _EXIT.match(message or "")):
        reason = exit_cause(int(found[1]), found[2], has_agent=bool(sandbox.has_agent))
    elif reason == "expired":
        moves = {each.what for each in incidents if each.at == sandbox.ended_at}
        if OVERDUE in moves:
            return Judgement.of("outage", "its lifetime ran out while it could not be extended or released")
        if POSTPONED in moves:
            return Judgement.of("expired_after_outage", "its lifetime ran out just after an outage")
    return Judgement.of(reason, message)
