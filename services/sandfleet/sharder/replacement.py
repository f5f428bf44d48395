"""The order in which pods go that cannot load their new spec. Pure."""

from collections import defaultdict
from collections.abc import Iterator

from sandfleet.resources.sharding.ledger import Entry, Ledger, Shard
from sandfleet.sharder.outcome import Deletion, Outcome
from sandfleet.sharder.snapshot import SILENT_AFTER_SECONDS, Pod, RolloutSnapshot, holdings, shards_with


def unreported_pods(ledger: Ledger, snapshot: RolloutSnapshot) -> Iterator[tuple[Pod, Shard]]:
    """Pods that have not reported, and may have been given a spec under an earlier ledger."""
    for pod in snapshot.pods.values():
        if (
            pod.uid not in ledger.entries
            and pod.phase == "Running"
            and pod.created_at <= snapshot.ledger_since
        ):
            for shard in shards_with(ledger, pod)[:1]:
                yield pod, shard


def replace_pods(outcome: Outcome, snapshot: RolloutSnapshot) -> None:
    for pod, shard in unreported_pods(outcome.ledger, snapshot):
        if snapshot.silence(pod.uid) < snapshot.patience:
            outcome.blockers[pod.uid] = f"{pod.key.name} runs and has not reported; {_deadline(snapshot)}"
        elif not pod.deleting:
            outcome.deletions.append(Deletion(pod, shard.spec.shard, "it runs and has never reported"))
    outdated: defaultdict[str, dict[str, Entry]] = defaultdict(dict)
    for id_, entry in sorted(outcome.ledger.entries.items(), key=lambda pair: pair[1].member):
        wish = outcome.wishes[id_]
        if not entry.service and not wish.problem and any(held != wish.spec for held in holdings(entry)):
            outdated[entry.operator][id_] = entry
    for replicas in outdated.values():
        # Each is checked, so that all are named. Until all are ready, the old shards go on working.
        are_ready = [_is_ready_to_go(id_, entry, outcome, snapshot) for id_, entry in replicas.items()]
        if all(are_ready):
            pods = [(snapshot.pods[id_], entry) for id_, entry in replicas.items() if entry.pod_uid]
            outcome.deletions += _next_to_go(pods, outcome, snapshot)


def _is_ready_to_go(id_: str, entry: Entry, outcome: Outcome, snapshot: RolloutSnapshot) -> bool:
    report, wanted, pod = snapshot.report(id_), outcome.wishes[id_].spec, snapshot.pods.get(id_)
    if not pod or pod.deleting:
        cannot_reload = "has no Pod and cannot reload: restart it with an empty --state-dir"
        outcome.blockers[id_] = f"{entry.member} {'is terminating' if pod else cannot_reload}"
        return True
    if not report:
        fault, seconds = "is silent", snapshot.silence(id_)
    elif entry.current and (wanted is None or report.expected_hash == wanted.hash):
        return True
    else:
        # It may have a full disk, or NATS rights that let it report and not hear the answer.
        fault = "does not acknowledge its spec"
        seconds = snapshot.now - max(entry.granted_at, snapshot.listening_since)
    if SILENT_AFTER_SECONDS <= seconds < snapshot.patience:
        outcome.blockers[id_] = f"{entry.member} {fault}; {_deadline(snapshot)}"
    return seconds >= snapshot.patience


def _next_to_go(
    replicas: list[tuple[Pod, Entry]], outcome: Outcome, snapshot: RolloutSnapshot
) -> Iterator[Deletion]:
    """One follower of a shard at a time, and the leaders only when no follower is left to take over."""
    followers = [(pod, entry) for pod, entry in replicas if not snapshot.leads(entry)]
    busy = {holdings(entry)[0].shard for pod, entry in replicas if pod.deleting}
    for pod, entry in followers or replicas:
        shard = holdings(entry)[0].shard
        if shard not in busy:
            busy.add(shard)
            cause = "cannot load its new spec" if outcome.wishes[pod.uid].spec else "has no shard any more"
            role = "leader" if snapshot.leads(entry) else "follower"
            yield Deletion(pod, shard, f"this {role} {cause if snapshot.report(pod.uid) else 'is silent'}")


def _deadline(snapshot: RolloutSnapshot) -> str:
    return f"it is deleted after {snapshot.patience:g} s"
