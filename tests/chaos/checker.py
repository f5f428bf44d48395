"""Judges G1-G10 and G13-G15, and quotas, from the evidence alone. It imports nothing of Sandfleet."""

from collections import Counter, defaultdict

from tests.chaos.evidence import Evidence

# A pool's new size takes time to reach the scaler, the more so under faults.
SIZE_LAG_SECONDS = 45
LARGEST_BATCH = 256
# The default of --stale-seconds, and time for the writes that were under way.
STALE_SECONDS = 15 + 3
# How long a request may live on in a frozen claimer.
STRAGGLER_SECONDS = 60
# Longer than any round of faults, so that no claim may wait so long in vain.
CLAIM_SECONDS = 120
# The other codes say that the claim itself is wrong, and ours are not.
PASSING_ERRORS = ("unavailable", "timeout", "overloaded")
# By then a new sandbox must be routed, and a standby in charge, whatever else went wrong.
ROUTE_SECONDS = TAKEOVER_SECONDS = 60
# A killed firewall is back by then.
RESTART_SECONDS = 30
# Of the usual rate of claims, while a member is frozen.
LEAST_SHARE = 0.25
TOKEN_PLACES = {"stream SANDFLEET_RESULTS"}
# Where an ordinary value must show up, or else the search proves nothing.
CONTROL_PLACES = {
    "ConfigMap": {"stream SANDFLEET_OBJECTS_hub", "inventory"},
    "log line": {"logs"},
    "token": TOKEN_PLACES,
}


def violations(evidence: Evidence):
    checks = (g1, g2, g3, g4, g5, g6, g7, g8, g9, g10, g13, g14, g15, quota)
    return [f"{check.__name__.upper()}: {text}" for check in checks for text in check(evidence)]


def g1(evidence):
    claims = defaultdict(set)
    for answer in _served(evidence):
        claims[_place(answer.sandbox)].add(answer.claim)
    for change in evidence.sandboxes:
        if change.claim:
            claims[_place(change)].add(change.claim)
    for place, ids in claims.items():
        if len(ids) > 1:
            yield f"{place} went to {', '.join(sorted(ids))}"


def g2(evidence):
    for claim, places in _handed(evidence).items():
        if len(places) > 1:
            yield f"{claim} was handed {', '.join(sorted(places))}"
    limited = {(each.claim, each.sandbox) for each in evidence.limited_claims if each.sandbox}
    for claim, count in Counter(claim for claim, _ in limited).items():
        if count > 1:
            yield f"{claim} was handed a sandbox in each of {count} namespaces"
    yield from leftover_locks(evidence)


def _handed(evidence):
    handed = defaultdict(set)
    for answer in _served(evidence):
        handed[answer.claim].add(_place(answer.sandbox))
    return handed


def leftover_locks(evidence):
    handed, answers = _handed(evidence), {answer.claim: answer for answer in evidence.answers}
    for place, change in _last_states(evidence).items():
        if change.is_gone or not change.claim:
            continue
        if place in handed[change.claim]:
            if change.claim in evidence.released_at:
                yield f"{place} outlived the release of {change.claim}"
        elif not _lost_its_record(evidence, answers.get(change.claim)):
            yield f"{place} is locked for {change.claim}, was never handed out, and was not removed"


def _lost_its_record(evidence, answer):
    """G2 holds while NATS keeps the record, and such a lock is then left to its lifetime."""
    if not answer:
        return False
    freezes = _faults(evidence, answer.sent_at, answer.ended_at, "freeze")
    lived_on = STRAGGLER_SECONDS * any(fault.target.startswith("claimer") for fault in freezes)
    return _faults(evidence, answer.sent_at, answer.ended_at + lived_on, "wipe-nats")


def g3(evidence):
    for answer in evidence.answers:
        if answer.sandbox:
            continue
        if answer.ended_at - answer.sent_at >= CLAIM_SECONDS:
            yield f"{answer.claim} waited in vain: {answer.error}"
        elif not answer.error.startswith(PASSING_ERRORS):
            yield f"{answer.claim} was refused: {answer.error}"
    yield from open_submissions(evidence)


def open_submissions(evidence):
    for each in evidence.submissions:
        if not each.has_outcome and not _faults(evidence, each.at, float("inf"), "wipe-nats"):
            yield f"{each.name} was accepted, and has neither a result nor an event"


def g4(evidence):
    gone_at, locked = {}, set()
    for change in evidence.sandboxes:
        locked.add((_place(change), change.claim))
        if change.is_gone:
            gone_at.setdefault(_place(change), change.at)
    for place, claim in sorted({(_place(each.sandbox), each.claim) for each in _served(evidence)}):
        if (place, claim) not in locked:
            yield f"{place} was handed to {claim} without its lock"
        elif gone_at.get(place, float("inf")) < evidence.released_at.get(claim, float("inf")):
            yield f"{place} was deleted while {claim} held it"


def g5(evidence):
    members, seen = defaultdict(set), set()
    for change in evidence.sandboxes:
        pool, is_new = members[change.cluster, change.pool], _place(change) not in seen
        seen.add(_place(change))
        if change.claim or change.is_gone:
            pool.discard(change.name)
            continue
        pool.add(change.name)
        if is_new and len(pool) > (allowed := _allowed_size(evidence, change)):
            yield f"{change.pool} in {change.cluster} grew to {len(pool)}, past {allowed}"
    yield from _differences(evidence.sizes)


def _allowed_size(evidence, member):
    since, size = member.at - SIZE_LAG_SECONDS, 0
    for pool in evidence.pools:
        if (pool.cluster, pool.name) == (member.cluster, member.pool) and pool.at <= member.at:
            size = pool.replicas if pool.at < since else max(size, pool.replicas)
    frozen = [f for f in _faults(evidence, since, member.at, "freeze") if f.target.startswith("pool-scaler")]
    return size + min(size, LARGEST_BATCH) * bool(frozen)


def g6(evidence):
    first_seen = {}
    for change in evidence.sandboxes:
        first_seen.setdefault((_place(change), change.is_gone), change)
    for fault in evidence.faults:
        if fault.kind != "freeze-watchers":
            continue
        for change in first_seen.values():
            if not change.claim and fault.began_at + STALE_SECONDS < change.at < fault.lifted_at:
                yield f"{_place(change)} was {'deleted' if change.is_gone else 'created'} on a stale cache"
        if not any(p.reason == "CacheStale" and fault.overlaps(p.at, p.at) for p in evidence.pools):
            yield "no pool's status said that the cache was stale"
        if not fault.stale_in_metrics:
            yield "no metric said that the cache was stale"


def g7(evidence):
    first = {}
    for answer in _served(evidence):
        before = first.setdefault((answer.claim, _place(answer.sandbox)), answer.sandbox)
        if (before.id, before.token) != (answer.sandbox.id, answer.sandbox.token):
            yield f"the id or token of {_place(before)} changed"
    for answer in evidence.answers:
        if answer.is_of_held and not answer.sandbox:
            yield f"{answer.claim} was not given its sandbox again: {answer.error}"
    for fault in evidence.faults:
        if (fault.takeover_seconds or 0) >= TAKEOVER_SECONDS:
            yield f"no standby took over from {fault.target}"
    for probe in _failed_probes(evidence):
        if not _hub_was_down(evidence, probe):
            yield f"{probe.gateway} lost {probe.sandbox}: {probe.problem}"
    yield from _differences(evidence.convergence)


def g8(evidence):
    found = evidence.sightings
    for kind, allowed in (("Secret", set()), ("credential", set()), ("token", TOKEN_PLACES)):
        for place in sorted(found[kind] - allowed):
            yield f"a {kind} is in {place}"
    for kind, places in CONTROL_PLACES.items():
        for place in sorted(places - found[kind]):
            yield f"the search is blind in {place}"


def g9(evidence):
    return _differences(evidence.bystanders)


def g10(evidence):
    for probe in _failed_probes(evidence):
        if _hub_was_down(evidence, probe):
            yield f"{probe.gateway} lost {probe.sandbox} while the hub was down: {probe.problem}"
    for fault in evidence.faults:
        if fault.kind == "freeze-member":
            # Claimers take a few seconds to notice.
            since = (fault.began_at + fault.lifted_at) / 2
            share = _rate(evidence, since, fault.lifted_at) / _rate(evidence, *_span(evidence))
            if share < LEAST_SHARE:
                yield f"claims fell to {share:.0%} of their rate while {fault.target} was frozen"


def g13(evidence):
    """No fault lasts as long as the client reconnects, so no command may fail."""
    for name, count in Counter(evidence.commands_started).items():
        if count > 1:
            yield f"{name} ran {count} times"
    for run in evidence.commands:
        if run.error:
            yield f"{run.name} failed: {run.error}"
        elif (run.output, run.exit_code) != (run.input, 3):
            yield f"{run.name} exited with {run.exit_code} and wrote {run.output!r}"


def g14(evidence):
    for dial in evidence.dials:
        possible = [update.allowed for update in _possibly_in_force(evidence, dial)]
        for target in sorted(dial.reached.difference(*possible)):
            yield f"{target} was reached at {dial.at:.1f}, against the rules"
        if not _faults(evidence, dial.at - RESTART_SECONDS, dial.ended_at, "kill-firewall"):
            for target in sorted(dial.tried.intersection(*possible) - dial.reached):
                yield f"{target} was not reached at {dial.at:.1f}, although the rules allow it"


def _possibly_in_force(evidence, dial):
    """The last update with a reply and any since. One that failed may also take effect after later ones."""
    sent = [update for update in evidence.updates if update.sent_at <= dial.ended_at]
    since = max(update.sent_at for update in sent if not update.error and update.ended_at <= dial.at)
    return [
        update
        for update in sent
        if update.sent_at >= since or (update.error and update.ended_at + STRAGGLER_SECONDS >= since)
    ]


def g15(evidence):
    """No caller shortens a lifetime. A deletion before the release is G4's to report."""
    ends = {}
    for change in evidence.sandboxes:
        if change.claim and change.shutdown_at:
            if change.shutdown_at < (before := ends.get(_place(change), "")):
                yield f"the end of {_place(change)} was moved from {before} to {change.shutdown_at}"
            ends[_place(change)] = change.shutdown_at


def quota(evidence):
    """Locks that are on their way as NATS loses its data may take an owner to twice its limit."""
    if evidence.quota is None:
        return
    served = [each for each in evidence.limited_claims if each.sandbox]
    for at in (each.answered_at for each in served):
        held = {
            each.sandbox: each.answered_at for each in served if each.answered_at <= at < each.released_at
        }
        was_wiped = _faults(evidence, min(held.values(), default=at) - STRAGGLER_SECONDS, at, "wipe-nats")
        if len(held) > evidence.quota * (2 if was_wiped else 1):
            yield f"an owner with a limit of {evidence.quota} held {len(held)} sandboxes at {at:.1f}"
    for each in evidence.limited_claims:
        if each.error and not each.error.startswith((*PASSING_ERRORS, "quota_exceeded", "conflict")):
            yield f"{each.claim} was refused: {each.error}"
    if not (served and any(each.error.startswith("quota_exceeded") for each in evidence.limited_claims)):
        yield "the owner never got to its limit"


def _span(evidence):
    return evidence.answers[0].sent_at, max(each.ended_at for each in _served(evidence))


def _rate(evidence, start, end):
    return sum(start <= each.ended_at <= end for each in _served(evidence)) / (end - start)


def _failed_probes(evidence):
    """Once a gateway has reached a sandbox or should have, unless that gateway was itself the target."""
    due_at = {}
    for probe in evidence.probes:
        route = probe.gateway, probe.sandbox
        if not probe.problem:
            due_at[route] = probe.at
        elif due_at.setdefault(route, probe.at + ROUTE_SECONDS) <= probe.at and not any(
            fault.target == probe.gateway for fault in _faults(evidence, probe.at, probe.ended_at)
        ):
            yield probe


def _hub_was_down(evidence, probe):
    return any(f.target == "hub" for f in _faults(evidence, probe.at, probe.ended_at, "restart-api"))


def _faults(evidence, start, end, kind=None):
    return [fault for fault in evidence.faults if kind in (None, fault.kind) and fault.overlaps(start, end)]


def _served(evidence):
    return (answer for answer in evidence.answers if answer.sandbox)


def _place(sandbox):
    return f"{sandbox.cluster}/{sandbox.name}"


def _last_states(evidence):
    return {_place(change): change for change in evidence.sandboxes}


def _differences(pairs):
    return (
        f"{pair.what}: wanted {pair.wanted}, found {pair.found}"
        for pair in pairs
        if pair.wanted != pair.found
    )
