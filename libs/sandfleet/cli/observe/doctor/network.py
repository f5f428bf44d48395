"""Reports what the pod keeper's canary has found about the sandboxes' NetworkPolicies."""

from collections.abc import Sequence

from sandfleet.cli.observe.doctor.findings import NAMED_AT_MOST, Finding, failed, ok, some, unchecked, warning
from sandfleet.messages.internal import NetworkStatus, ServiceStatus

CHECK = "sandbox network"


def judge(replicas: Sequence[ServiceStatus]) -> list[Finding]:
    leaders = [each for each in replicas if each.service == "pod-keeper" and each.leader]
    if not leaders:
        return [unchecked(CHECK, "needs the pod keeper")]
    groups: dict[tuple[str, str], list[NetworkStatus]] = {}
    for status in (status for leader in leaders for status in leader.networks):
        groups.setdefault((status.state, status.cluster), []).append(status)
    accepted = sorted(cluster for state, cluster in groups if state == "accepted")
    findings = [_finding(group) for (state, _), group in sorted(groups.items()) if state != "accepted"]
    if accepted:
        findings.append(ok(CHECK, f"not tested, since accepted as open: {some(accepted)}"))
    return findings or [ok(CHECK, "no sandbox relies on a NetworkPolicy alone")]


def _finding(shards: list[NetworkStatus]) -> Finding:
    """For the namespaces of one cluster that are in one state."""
    first, named = shards[0], [name for each in shards for name in each.namespaces][:NAMED_AT_MOST]
    rest = sum(each.count for each in shards) - len(named)
    where = ", ".join(f"{first.cluster}/{name}" for name in named) + (f" and {rest} more" if rest else "")
    if first.state == "enforced":
        return ok(CHECK, f"the NetworkPolicy is enforced in {where}")
    if first.state == "pending":
        return warning(
            CHECK, f"sandboxes wait for the canary in {where}", first.message or "Run it again soon."
        )
    if first.state == "overdue":
        return warning(CHECK, f"the last proof in {where} runs out within a day", first.message)
    found = f"the network is {first.state} in {where}, so only sandboxes with the firewall are handed out"
    return failed(CHECK, found, first.message)
