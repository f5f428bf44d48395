"""Checks of the services, by what they report on NATS."""

from collections.abc import Iterator
from importlib.metadata import version

from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, some, warning
from sandfleet.client.fleet import FOR_CLAIMS
from sandfleet.messages.internal import ServiceStatus
from sandfleet.runtime.discovery import service_names

# What templates lack without each.
FOR_TEMPLATES = {"snapshot-keeper": "builds with steps fail", "pool-autoscaler": "no template has warm stock"}


def check(replicas: list[ServiceStatus], accounts: set[str] | None, namespace: str) -> list[Finding]:
    """A service counts as deployed if it has a ServiceAccount. `accounts` is None if that is unknown."""
    if not replicas:
        advice = f"Deploy them, or read their logs in {namespace}. They must use this NATS and this account."
        return [failed("services", "none answers", advice)]
    answering = {replica.service for replica in replicas}
    found = f"{len(replicas)} replicas of {len(answering)} services are ready"
    if absent := sorted(set(service_names()) - answering):
        found += f"; not running: {', '.join(absent)}"
    faults = [*_absences(answering, accounts, namespace), *_unreadiness(replicas), *_vacancies(replicas)]
    return [*(faults or [ok("services", found)]), _judge_versions(replicas)]


def is_any_missing(replicas: list[ServiceStatus], accounts: set[str] | None) -> bool:
    """Whether `check` would report a service or a leader that a later answer could still supply."""
    answering = {replica.service for replica in replicas}
    return not replicas or any(_absences(answering, accounts, "")) or any(_vacancies(replicas))


def _absences(answering: set[str], accounts: set[str] | None, namespace: str) -> Iterator[Finding]:
    for name in sorted(set(service_names()) - answering):
        if accounts and name in accounts:
            advice = f"Start {name}, or read its log and its pod's events in {namespace}."
            yield failed("services", f"{name} is deployed but does not answer", advice)
        elif name in FOR_CLAIMS and "claimer" in answering:
            yield warning("services", f"{name} does not answer, and claims need it", f"Deploy {name}.")
        elif name in FOR_TEMPLATES and "template-builder" in answering:
            yield warning("services", f"{name} does not answer, so {FOR_TEMPLATES[name]}", f"Deploy {name}.")


def _unreadiness(replicas: list[ServiceStatus]) -> Iterator[Finding]:
    advice = "Mend the other failures first, and the watcher before the rest. Services go on by themselves."
    for replica in replicas:
        if replica.waiting_for:
            found = f"{replica.service} ({replica.instance}) waits for {replica.waiting_for[0]}"
            yield failed("services", found, advice)


def _vacancies(replicas: list[ServiceStatus]) -> Iterator[Finding]:
    # One without caches has been given no shard, and stands for nothing.
    candidates = {(r.service, r.shard or "") for r in replicas if r.leader is False and r.caches}
    led = {(r.service, r.shard or "") for r in replicas if r.leader}
    advice = "A failover takes seconds. If it lasts, see who holds the Lease and whether they may renew it."
    for service, shard in sorted(candidates - led):
        yield warning("services", f"{service} has no leader" + (f" of {shard}" if shard else ""), advice)


def _judge_versions(replicas: list[ServiceStatus]) -> Finding:
    own, versions = version("sandfleet"), sorted({replica.version for replica in replicas})
    if versions == [own]:
        return ok("service versions", f"all are {own}, as this command is")
    if len(versions) == 1:
        advice = "Use the services' release of this command, since it expects its own CRDs and rights."
        return warning("service versions", f"all are {versions[0]}, but this command is {own}", advice)
    found = "; ".join(
        f"{each}: {some(sorted({r.service for r in replicas if r.version == each}))}" for each in versions
    )
    return warning("service versions", found, "Finish the upgrade. Only adjacent releases run together.")
