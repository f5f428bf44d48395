"""The status of each ShardingConfig. Pure."""

from collections.abc import Iterator
from typing import NamedTuple

from sandfleet.kube import Json
from sandfleet.resources import conditions
from sandfleet.resources.sharding.ledger import Entry, Shard
from sandfleet.resources.sharding.slices import IDLE, WHOLE
from sandfleet.sharder.acceptance import Fault
from sandfleet.sharder.configs import Config
from sandfleet.sharder.outcome import Outcome
from sandfleet.sharder.snapshot import RolloutSnapshot, holdings, shards_with

ROLLED_OUT = "RolledOut"
MAX_BLOCKERS = 20


class Row(NamedTuple):
    """One replica's entry in the status of its configs."""

    shards: set[str]
    """Those that it has or should have, and the config that it named."""
    replica: Json
    blocker: str | None
    service: str | None = None


def rows_of(outcome: Outcome, snapshot: RolloutSnapshot) -> list[Row]:
    rows = [_row(id_, entry, outcome, snapshot) for id_, entry in outcome.ledger.entries.items()]
    rows += _unheard(outcome, snapshot)
    return sorted(rows, key=lambda row: _natural(row.replica["name"]))


def status_of(config: Config, shards: list[Shard], rows: list[Row], fault: Fault | None, now: float) -> Json:
    names = [shard.spec.shard for shard in shards]
    own = [row for row in rows if row.shards & {config.name, *names}]
    replicas, blockers = [row.replica for row in own], [row.blocker for row in own if row.blocker]
    valid = (False, *fault) if fault else (True, "Valid", "")
    ready = (False, *fault) if fault else _readiness(names, own, blockers)
    ignored = ("spec.webhook",) if "webhook" in config.spec else ()
    is_root = "root" in config.spec
    status = {
        "observedGeneration": config.generation,
        "hash": shards[0].spec.hash if shards and not is_root else None,
        "root": {"childShardingConfigs": names} if is_root and names else None,
        "members": replicas,
        "blockers": blockers[:MAX_BLOCKERS],
        "conditions": [
            conditions.condition(config.status, "Valid", *valid, now),
            conditions.condition(config.status, "Ready", *ready, now),
            *conditions.ignored_fields_conditions(config.status, ignored, now),
        ],
    }
    return {field: value for field, value in status.items() if value}


def _readiness(shards: list[str], rows: list[Row], blockers: list[str]) -> tuple[bool, str, str]:
    unsettled = [row.replica for row in rows if row.replica["state"] not in ("Current", "Spare")]
    if blockers or any(replica["state"] != "Silent" for replica in unsettled):
        return False, "RollingOut", blockers[0] if blockers else f"{unsettled[0]['name']} is not current yet"
    if unsettled:
        return False, "MemberSilent", f"{unsettled[0]['name']} does not report"
    # Each service needs every shard. Another's replica does not do its work.
    for service in dict.fromkeys(row.service for row in rows) or [None]:
        served = {row.replica.get("shard") for row in rows if row.service == service}
        if empty := [shard for shard in shards if shard not in served]:
            return False, "NoMembers", f"no {service or 'replica'} runs for {', '.join(empty)}"
    return (True, ROLLED_OUT, "every replica enforces its spec") if shards else (False, "Disabled", "")


def _row(id_: str, entry: Entry, outcome: Outcome, snapshot: RolloutSnapshot) -> Row:
    wanted, pod = outcome.wishes[id_].spec, snapshot.pods.get(id_)
    has_spec = entry.current not in (None, IDLE)
    if pod and pod.deleting:
        state = "Terminating"
    elif snapshot.is_silent(id_):
        state = "Silent"
    elif entry.current == entry.granted == wanted:
        state = "Current" if has_spec else "Spare"
    elif entry.granted and entry.granted != entry.current and (entry.service or not entry.current):
        state = "Loading"
    elif not has_spec:
        state = "Waiting"
    else:
        state = (
            "Narrowed"
            if entry.service and entry.current and wanted and entry.current.shard == wanted.shard
            else "Outdated"
        )
    role = "Active" if entry.all_active else "Leader" if snapshot.leads(entry) else "Follower"
    replica = {
        "name": entry.member,
        "shard": next((spec.shard for spec in (entry.current, wanted) if spec and spec.shard), None),
        "role": role if has_spec else None,
        "state": state,
        "expectedHash": entry.granted and entry.granted.hash,
        "currentHash": entry.current and entry.current.hash,
    }
    shards = {spec.shard for spec in (*holdings(entry), wanted) if spec} | {entry.config or ""}
    shards |= {each.spec.shard for each in shards_with(outcome.ledger, pod)} if pod else set()
    if wanted == WHOLE:
        # Its own config may not exist, so it is shown with those of its service's other replicas.
        shards |= {e.config or "" for e in outcome.ledger.entries.values() if e.service == entry.service}
    shown = {field: value for field, value in replica.items() if value}
    return Row(shards, shown, outcome.blockers.get(id_), entry.service)


def _unheard(outcome: Outcome, snapshot: RolloutSnapshot) -> Iterator[Row]:
    for pod in snapshot.pods.values():
        if pod.uid not in outcome.ledger.entries and not pod.has_stopped:
            for shard in shards_with(outcome.ledger, pod)[:1]:
                replica = {"name": pod.key.name, "shard": shard.spec.shard, "state": "Silent"}
                yield Row({shard.spec.shard}, replica, outcome.blockers.get(pod.uid))


def _natural(name: str) -> tuple[str, int, str]:
    """So that pod 10 follows pod 2."""
    stem, _, ordinal = name.rpartition("-")
    return stem, len(ordinal), ordinal
