"""What a PediaCluster asks to have synced, and whether it may. Pure."""

from sandfleet.cluster_synchro.negotiation import Wanted
from sandfleet.cluster_synchro.status import VALIDATED, Verdict
from sandfleet.kube import Json

INVALID_RESOURCES = "InvalidSyncResources"
_KEPT = "Nothing is purged meanwhile."


def read_wanted(spec: Json, referenced: Json | None, *, allow_all: bool) -> tuple[Wanted, Verdict]:
    """`referenced` is the spec of the ClusterSyncResources that `spec` names, if that exists."""
    entries = [*spec.get("syncResources", ()), *(referenced or {}).get("syncResources", ())]
    allowed = tuple(entry for entry in entries if allow_all or entry["group"].strip() != "*")
    verdict = VALIDATED
    if (name := spec.get("syncResourcesRefName")) and referenced is None:
        verdict = Verdict(False, INVALID_RESOURCES, f"ClusterSyncResources {name} does not exist. {_KEPT}")
    elif len(allowed) < len(entries):
        message = f"the group * needs cluster-synchro's --allow-sync-all-resources. {_KEPT}"
        verdict = Verdict(False, INVALID_RESOURCES, message)
    return Wanted(allowed, bool(spec.get("syncAllCustomResources")), incomplete=not verdict.holds), verdict


def ignored_fields(wanted: Wanted) -> tuple[str, ...]:
    has_events = any(entry.get("eventsInvolvedResources") for entry in wanted.entries)
    return ("spec.syncResources[].eventsInvolvedResources",) if has_events else ()
