"""One step of a rollout: who is granted what, and which pods go. Pure.

A grant is made only if no other replica of the operator may still be enforcing something that overlaps it.
A service whose replicas are all active needs no such care.
"""

from sandfleet.messages.shards import REPORT_SECONDS, Limit, Report, ShardSpec, service_lock
from sandfleet.resources.sharding import slices
from sandfleet.resources.sharding.ledger import Entry, Ledger
from sandfleet.resources.sharding.slices import IDLE, WHOLE
from sandfleet.sharder.outcome import Outcome, Step
from sandfleet.sharder.overlap import example_in, overlap
from sandfleet.sharder.replacement import replace_pods, unreported_pods
from sandfleet.sharder.snapshot import (
    SILENT_AFTER_SECONDS,
    RolloutSnapshot,
    Wish,
    holdings,
    kept_by,
    wish_for,
)

# Time for every replica to report once, in case the ledger is new because the old one was deleted.
SETTLE_SECONDS = 1.5 * REPORT_SECONDS


def plan(stored: Ledger, snapshot: RolloutSnapshot) -> Outcome:
    """Nothing of the outcome may be acted on before its ledger is stored."""
    outcome = _Planner(stored, snapshot).run()
    replace_pods(outcome, snapshot)
    return outcome


class _Planner:
    def __init__(self, stored: Ledger, snapshot: RolloutSnapshot) -> None:
        self._stored = stored
        self._snapshot = snapshot
        self._entries = {id_: entry.model_copy() for id_, entry in stored.entries.items()}
        self._ledger = stored.model_copy(update={"entries": self._entries})
        self._outcome = Outcome(self._ledger)

    def run(self) -> Outcome:
        for id_ in self._snapshot.heard:
            if report := self._snapshot.report(id_):
                self._take_in(id_, report)
        for id_, entry in list(self._entries.items()):
            if why := self._why_gone(id_, entry):
                del self._entries[id_]
                if holdings(entry):
                    self._note("member_gone", entry, why)
        wishes, sharded = self._outcome.wishes, set()
        for id_, entry in self._entries.items():
            wishes[id_] = wish_for(entry, self._ledger, self._snapshot.pods)
            if wishes[id_] in (Wish(), Wish(WHOLE)):
                wishes[id_] = kept_by(entry, self._snapshot) or wishes[id_]
            if entry.service and any(spec != WHOLE for spec in (*holdings(entry), wishes[id_].spec)):
                sharded.add(entry.service)
        self._ledger.sharded_services = sorted(sharded)
        for id_, entry in sorted(self._entries.items(), key=lambda pair: pair[1].member):
            if problem := wishes[id_].problem:
                self._outcome.blockers[id_] = f"{entry.member}: {problem}"
            elif report := self._snapshot.report(id_):
                (self._advance_service if entry.service else self._advance_proxy)(id_, entry, report)
        self._name_strays()
        return self._outcome

    def _name_strays(self) -> None:
        """Most likely a typo. It can have everything or nothing, so it and its peers block each other."""
        wishes = self._outcome.wishes
        split = {entry.service for id_, entry in self._entries.items() if wishes[id_].spec != WHOLE}
        for id_, entry in self._entries.items():
            if wishes[id_].spec == WHOLE and entry.service in split:
                self._outcome.blockers[id_] = (
                    f"{entry.member} has --sharding-config {entry.config}, which gives no shards, "
                    "while other replicas are sharded"
                )

    def _take_in(self, id_: str, report: Report) -> None:
        if id_ not in self._entries:
            if report.leaving or (report.pod_uid and report.pod_uid not in self._snapshot.pods):
                return
            new = _entry_for(report, self._snapshot)
            wish = wish_for(new, self._ledger, self._snapshot.pods)
            if not report.current and wish == Wish():
                return
            new.operator = new.operator or wish.operator or ""
            self._entries[id_] = new
        entry = self._entries[id_]
        entry.revoked, entry.identity = False, report.identity or entry.identity
        # A proxy that has lost its spec still sits beside an operator that ran under it.
        if report.current and report.current != entry.current:
            entry.current = report.current
            self._note("spec_loaded", entry, f"enforces {_describe(report.current)}")
        if entry.current == entry.granted:
            entry.former_hash = None

    def _why_gone(self, id_: str, entry: Entry) -> str | None:
        snapshot = self._snapshot
        if entry.pod_uid:
            pod = snapshot.pods.get(id_)
            return "its pod has stopped" if pod is None or pod.has_stopped else None
        if id_ in snapshot.heard and snapshot.heard[id_].report.leaving:
            return "has shut down"
        others = filter(None, (snapshot.report(other) for other in snapshot.heard if other != id_))
        is_quick = entry.service or any(report.member == entry.member for report in others)
        if snapshot.silence(id_) < (SILENT_AFTER_SECONDS if is_quick else snapshot.patience):
            return None
        # The Leases were read after the stored ledger was written.
        if entry.revoked and not snapshot.leads(entry):
            return "is silent, and holds no Lease"
        entry.revoked = True
        return None

    def _advance_service(self, id_: str, entry: Entry, report: Report) -> None:
        """While it cannot have all that it should, it keeps what stays its own and lets go of the rest."""
        wanted = self._outcome.wishes[id_].spec
        assert wanted
        # One change at a time, so that a report can never be mistaken for the answer to a later one.
        is_loading = entry.granted and (entry.current, report.expected_hash) != (
            entry.granted,
            entry.granted.hash,
        )
        if is_loading or entry.granted == wanted or self._grant_if_free(id_, entry, wanted):
            return
        if entry.current and not self._unknown_owner(entry, wanted):
            kept = _narrowed(entry.current, wanted)
            kept = IDLE if self._obstacle(id_, entry, kept) else kept
            if kept != entry.granted:
                self._grant(entry, kept)

    def _advance_proxy(self, id_: str, entry: Entry, report: Report) -> None:
        wish, pod = self._outcome.wishes[id_], self._snapshot.pods.get(id_)
        if entry.current:
            # It loads no second spec, so this only tells it, and its refusal is the acknowledgement.
            offered = wish.spec if report.current else entry.current
            if offered and offered != entry.granted:
                self._grant(entry, offered)
        elif wish.spec and wish.operator and not entry.granted and not (pod and pod.deleting):
            entry.operator = wish.operator
            self._grant_if_free(id_, entry, wish.spec)

    def _grant_if_free(self, id_: str, entry: Entry, spec: ShardSpec) -> bool:
        if obstacle := self._obstacle(id_, entry, spec):
            self._outcome.blockers[id_] = f"{entry.member} waits for {obstacle}"
        else:
            self._grant(entry, spec)
        return not obstacle

    def _grant(self, entry: Entry, spec: ShardSpec) -> None:
        type_ = "spec_updated" if entry.current and entry.current != spec else "spec_dispatched"
        entry.former_hash, entry.granted = entry.granted.hash if entry.granted else None, spec
        entry.granted_at = self._snapshot.now
        self._outcome.steps.append(Step(type_, entry.member, spec.shard, f"is sent {_describe(spec)}"))

    def _obstacle(self, id_: str, entry: Entry, spec: ShardSpec) -> str | None:
        if spec == IDLE or entry.all_active:
            return None
        if unknown := self._unknown_owner(entry, spec):
            return unknown
        for other_id, other in self._entries.items():
            is_rival = other_id != id_ and _are_rivals(entry, spec, other, self._snapshot)
            for held in holdings(other) if is_rival else ():
                # Within a shard, our own services take turns by its Lease, and end a term on each change.
                is_same_shard = held.shard == spec.shard
                if held == spec or (entry.service and is_same_shard):
                    continue
                if what := "the shard's old spec" if is_same_shard else overlap(held, spec):
                    silent = ", which is silent," if self._snapshot.is_silent(other_id) else ""
                    return f"{other.member}{silent} to let go of {what}"
        return None

    def _unknown_owner(self, entry: Entry, spec: ShardSpec) -> str | None:
        """One that may hold a spec though it has no entry."""
        if self._snapshot.now < self._snapshot.ledger_since + SETTLE_SECONDS:
            return "the other replicas to report"
        if not entry.service:
            found = unreported_pods(self._ledger, self._snapshot)
            names = (pod.key.name for pod, shard in found if shard.operator == entry.operator)
            return next((f"{name}, which runs and has not reported" for name in names), None)
        if spec == WHOLE:
            return None
        holder = self._snapshot.holders.get(service_lock(entry.service))
        if holder and all(holder != other.identity for other in self._entries.values()):
            return f"{holder.rpartition('_')[0]} to stop, which leads without --sharding-config"
        return None if entry.service in self._stored.sharded_services else "unsharded replicas to be barred"

    def _note(self, type_: str, entry: Entry, message: str) -> None:
        self._outcome.steps.append(Step(type_, entry.member, holdings(entry)[0].shard, message))


def _entry_for(report: Report, snapshot: RolloutSnapshot) -> Entry:
    lock = report.current and report.current.lock
    return Entry(
        member=snapshot.pods[report.pod_uid].key.name if report.pod_uid else report.member,
        operator=f"service {report.service}" if report.service else f"lock {lock}" if lock else "",
        pod_uid=report.pod_uid,
        service=report.service,
        config=report.config,
        ordinal=report.ordinal,
        all_active=report.all_active,
    )


def _are_rivals(entry: Entry, spec: ShardSpec, other: Entry, snapshot: RolloutSnapshot) -> bool:
    """A config or its lock can be renamed, so a shard's name and a StatefulSet's count too."""
    if entry.service or other.service or entry.operator == other.operator:
        return entry.operator == other.operator
    ours, theirs = (snapshot.pods[e.pod_uid].workload if e.pod_uid else e.config for e in (entry, other))
    is_same_set = ours is not None and ours == theirs
    return is_same_set or any(held.shard == spec.shard for held in holdings(other))


def _narrowed(current: ShardSpec, wanted: ShardSpec) -> ShardSpec:
    if current == IDLE or current.shard != wanted.shard:
        return IDLE
    both = slices.namespaces_of(slices.sealed("", [*current.limits, *wanted.limits]))
    if both == slices.namespaces_of(current):
        return current
    return (
        slices.sealed(wanted.shard, [Limit(selector=str(both.of_namespaces))]) if example_in(both) else IDLE
    )


def _describe(spec: ShardSpec) -> str:
    names = {WHOLE.hash: "every namespace, as the only shard", IDLE.hash: "no namespace"}
    return names.get(spec.hash, f"{spec.hash} of {spec.shard}")
