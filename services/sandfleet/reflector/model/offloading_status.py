"""The status of a NamespaceOffloading."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sandfleet.kube import Json
from sandfleet.resources import conditions
from sandfleet.resources.fleet.members import OPEN_TO_ANNOTATION, Member
from sandfleet.resources.fleet.offloading import (
    FOREIGN,
    KEPT,
    SCHEDULING_ADVICE,
    SCHEDULING_ENABLED,
    SYSTEM_REFUSAL,
    Offloading,
    node_name,
)

CREATED = "NamespaceCreated"
FAILING = "CreationLoopBackOff"
TERMINATING = "Terminating"
REFUSED = "Refused"

_Verdict = tuple[bool, str, str]


@dataclass(frozen=True, kw_only=True)
class MirrorState:
    """What is known of the remote namespace in one member."""

    is_current: bool = True
    is_ours: bool = False
    is_terminating: bool = False
    is_foreign: bool = False
    is_cleared: bool = False
    failure: str | None = None


def takes_pods_of(found: Offloading, member: Member) -> bool:
    """Whether the scheduler may send the namespace's Pods to that member. Its mirror may still be to come."""
    is_failing = found.condition(member.name, "Ready").get("reason") == FAILING
    return found.takes_pods and found.wants(member) and not is_failing


def status_of(
    found: Offloading,
    members: Iterable[Member],
    mirror_state: Callable[[str], MirrorState],
    remote: str,
    now: float,
    *,
    is_scheduling_enabled: bool,
) -> Json:
    by_member, reasons = {}, []
    for member in members:
        old = {"conditions": found.conditions_by_member.get(member.name)}
        verdicts = {"OffloadingRequired": _requirement(found, member)}
        if ready := _readiness(found, member, mirror_state(member.name), remote):
            verdicts["Ready"] = ready
            reasons += [ready[1]] if found.wants(member) else []
        by_member[member.name] = [
            conditions.condition(old, type_, *each, now) for type_, each in verdicts.items()
        ]
    own = conditions.ignored_fields_conditions(found.status, _ignored(found, is_scheduling_enabled), now)
    if found.is_refused:
        own.append(conditions.condition(found.status, REFUSED, True, *_refusal(found), now))
    else:
        scheduling = _scheduling(found, is_scheduling_enabled)
        own.append(conditions.condition(found.status, SCHEDULING_ENABLED, *scheduling, now))
    return {
        "observedGeneration": found.generation,
        "offloadingPhase": _phase(found, reasons),
        "remoteNamespaceName": remote,
        "remoteNamespacesConditions": by_member,
        "conditions": own,
    }


def _refusal(found: Offloading) -> tuple[str, str]:
    return "SystemNamespace", f"{found.key.namespace} {SYSTEM_REFUSAL}"


def _scheduling(found: Offloading, is_enabled: bool) -> _Verdict:
    if is_enabled:
        return True, "NamespaceLabelled", "the webhook places its new Pods"
    return False, "NamespaceNotLabelled", SCHEDULING_ADVICE.format(found.key.namespace)


def _requirement(found: Offloading, member: Member) -> _Verdict:
    if found.wants(member):
        return True, "ClusterSelected", "the member is selected, and open to this namespace"
    if found.deleting:
        return False, TERMINATING, "the namespace is being unoffloaded"
    if found.is_refused:
        return False, *_refusal(found)
    if not found.selects(member):
        return False, "ClusterNotSelected", "the member does not match the clusterSelector"
    why = f"an administrator has not opened the member to this namespace, with {OPEN_TO_ANNOTATION}"
    return False, "ClusterNotOpen", member.open_to_problem or why


def _readiness(found: Offloading, member: Member, seen: MirrorState, remote: str) -> _Verdict | None:
    old = found.condition(member.name, "Ready")
    if not found.wants(member):
        return _readiness_if_unwanted(found, member, seen, remote)
    if old and not seen.is_current and old["reason"] not in (TERMINATING, KEPT):
        return old["status"] == "True", old["reason"], old.get("message", "")
    if seen.is_terminating:
        return False, "Creating", f"the namespace {remote} is being deleted in the member, and is made again"
    if seen.is_ours:
        return True, CREATED, f"the namespace {remote} is ready"
    if seen.is_foreign:
        return False, FAILING, f"the member's namespace {remote} {FOREIGN}"
    if seen.failure or (old.get("reason") == FAILING and FOREIGN not in old.get("message", "")):
        return False, FAILING, seen.failure or old.get("message", "")
    return False, "Creating", f"waiting for the member; its Node {node_name(member.name)} shows its health"


def _readiness_if_unwanted(
    found: Offloading, member: Member, seen: MirrorState, remote: str
) -> _Verdict | None:
    if seen.is_cleared or not (found.holds(member.name) or seen.is_ours):
        return None
    is_there = (seen.is_ours and not seen.is_terminating) or not seen.is_current
    if found.asks_to_delete(member.name) or not is_there:
        return False, TERMINATING, seen.failure or f"waiting for the member to remove the namespace {remote}"
    command = f"sandfleet unoffload {found.key.namespace} --cluster {member.name}"
    kept = f"the namespace {remote} is kept, with its volumes; `{command}` deletes it"
    return False, KEPT, f"{kept}. Now: {seen.failure}" if seen.failure else kept


def _phase(found: Offloading, reasons: list[str]) -> str:
    if found.deleting:
        return TERMINATING
    if found.is_refused:
        return REFUSED
    if not reasons:
        return "NoClusterSelected"
    if set(reasons) == {CREATED}:
        return "Ready"
    if FAILING in reasons:
        return "AllFailed" if set(reasons) == {FAILING} else "SomeFailed"
    return "InProgress"


def _ignored(found: Offloading, is_scheduling_enabled: bool) -> tuple[str, ...]:
    spec, ignored = found.spec, []
    if found.is_remote_only and not is_scheduling_enabled:
        ignored.append(f"spec.podOffloadingStrategy: Remote, while {SCHEDULING_ENABLED} is False")
    if spec.get("remoteNamespaceName") and spec.get("namespaceMappingStrategy") != "SelectedName":
        ignored.append("spec.remoteNamespaceName, unless the namespaceMappingStrategy is SelectedName")
    return tuple(ignored)
