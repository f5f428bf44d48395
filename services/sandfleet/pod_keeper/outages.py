"""Whether a sandbox's owner had the chance to extend it before its deadline. Pure."""

import math
from typing import NamedTuple

from sandfleet.kube import HUB
from sandfleet.messages.base import format_time
from sandfleet.messages.subjects import E2B_CLAIM_PREFIX
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.sandboxes.availability import Serving

CLAIMER = "claimer"
E2B_API = "e2b-api"
# It is optional, so after this long a silent one is taken to have been removed.
E2B_API_SILENCE_SECONDS = 3600
# Or a cluster that keeps coming and going would keep its sandboxes for ever.
MAX_POSTPONEMENTS = 12


def postponements(sandbox: Sandbox, deadline: float) -> int:
    """That have led to this deadline. None have if somebody has set it since."""
    counts = range(1, MAX_POSTPONEMENTS + 1)
    return next((count for count in counts if sandbox.postponed == f"{count} {format_time(deadline)}"), 0)


class _Span(NamedTuple):
    since: float
    until: float


class Outages:
    """The times at which services could not serve, from their reports."""

    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._served: dict[tuple[str, str], _Span] = {}
        """By service and cluster: the latest time in which some replica always served."""
        self.leading_since = 0.0
        """A hub that refuses writes may still pass for ready. Only the gap in our Lease shows that outage."""

    def note(self, report: Serving) -> None:
        for cluster, since in report.since.items():
            known = self._served.get((report.service, cluster))
            self._served[report.service, cluster] = (
                _Span(min(known.since, since), max(known.until, report.until))
                if known and since <= known.until
                else _Span(since, report.until)
            )

    def fair_deadline(self, sandbox: Sandbox, deadline: float, now: float) -> float | None:
        """The deadline, or a later one after an outage. None while an outage may be going on."""
        claimer, e2b_api = self._served.get((CLAIMER, sandbox.key.cluster)), self._served.get((E2B_API, HUB))
        # Such a claim shows that there is an e2b-api, also to a process that has never heard from it.
        is_unheard = e2b_api is None and (sandbox.claim or "").startswith(E2B_CLAIM_PREFIX)
        if claimer is None or (is_unheard and now - self.leading_since < E2B_API_SILENCE_SECONDS):
            return None
        spans = [claimer]
        if sandbox.runs_agent and e2b_api and now - e2b_api.until < E2B_API_SILENCE_SECONDS:
            spans.append(e2b_api)
        if any(span.until < deadline for span in spans):
            return None
        recovered_at = max(self.leading_since, *(span.since for span in spans))
        # Its owner has set this deadline since. The time of a claim is cut to whole seconds.
        if (sandbox.timed_at or 0) >= math.floor(recovered_at):
            return deadline
        return self.after_outage(sandbox, deadline, recovered_at)

    def after_outage(self, sandbox: Sandbox, deadline: float, recovered_at: float) -> float:
        if postponements(sandbox, deadline) == MAX_POSTPONEMENTS:
            return deadline
        return max(deadline, math.ceil(recovered_at + self._grace_seconds))
