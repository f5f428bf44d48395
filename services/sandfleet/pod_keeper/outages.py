"""Whether a sandbox's owner had the chance to extend it before its deadline. Pure."""

import math
from functools import reduce
from typing import NamedTuple

from sandfleet.kube import HUB
from sandfleet.messages.base import format_time
from sandfleet.messages.subjects import E2B_CLAIM_PREFIX
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.sandboxes.availability import Serving
from sandfleet.runtime.shard_scope import holds

CLAIMER = "claimer"
E2B_API = "e2b-api"
# It is optional, so after this long a silent one is taken to have been removed.
E2B_API_SILENCE_SECONDS = 3600
# Or a cluster that keeps coming and going would keep its sandboxes for ever.
MAX_POSTPONEMENTS = 12
FORMER_SHARD_SECONDS = 24 * 3600


def postponements(sandbox: Sandbox, deadline: float) -> int:
    """That have led to this deadline. None have if somebody has set it since."""
    counts = range(1, MAX_POSTPONEMENTS + 1)
    return next((count for count in counts if sandbox.postponed == f"{count} {format_time(deadline)}"), 0)


class _Span(NamedTuple):
    since: float
    until: float

    def joined(self, later: "_Span") -> "_Span":
        """`later` alone, if there is a gap before it."""
        if later.since > self.until:
            return later
        return _Span(min(self.since, later.since), max(self.until, later.until))


class Outages:
    """The times at which services could not serve, from their reports."""

    def __init__(self, grace_seconds: float) -> None:
        self._grace_seconds = grace_seconds
        self._served: dict[tuple[str, str], dict[str, _Span]] = {}
        """By service and cluster, and by shard: the latest time in which some replica always served."""
        self.leading_since = 0.0
        """A hub that refuses writes may still pass for ready. Only the gap in our Lease shows that outage."""

    def note(self, report: Serving) -> None:
        for cluster, since in report.since.items():
            shards, span = self._served.setdefault((report.service, cluster), {}), _Span(since, report.until)
            shards[report.namespaces] = shards.get(report.namespaces, span).joined(span)
            for former in [name for name in shards if shards[name].until < span.until - FORMER_SHARD_SECONDS]:
                del shards[former]

    def _span(self, service: str, cluster: str, namespace: str) -> _Span | None:
        """Across all the shards that have had the namespace."""
        shards = self._served.get((service, cluster), {})
        spans = sorted(span for shard, span in shards.items() if holds(shard, namespace))
        return reduce(_Span.joined, spans) if spans else None

    def fair_deadline(self, sandbox: Sandbox, deadline: float, now: float) -> float | None:
        """The deadline, or a later one after an outage. None while an outage may be going on."""
        claimer = self._span(CLAIMER, sandbox.key.cluster, sandbox.home_namespace)
        e2b_api = self._span(E2B_API, HUB, sandbox.home_namespace)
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
