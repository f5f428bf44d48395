"""Asks the API server whether each service's ServiceAccount has the rights that the service declares."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, some, unchecked
from sandfleet.cli.shared.rule_scopes import by_scope
from sandfleet.kube import Denied, Json, Kube
from sandfleet.kube.resource import ACCESS_REVIEWS, ROLE_BINDINGS
from sandfleet.resources.keys.service_accounts import account_name, account_user
from sandfleet.runtime.discovery import load_service, service_names
from sandfleet.runtime.service import Service

REVIEWS_AT_ONCE = 8
# The chart binds the same roles in each, and every one costs hundreds of reviews.
MOST_NAMESPACES = 3
WATCHER = "watcher"


class Right(NamedTuple):
    """Its fields are a review's `resourceAttributes`."""

    verb: str
    group: str
    resource: str
    subresource: str
    name: str
    namespace: str

    def __str__(self) -> str:
        what = ".".join(filter(None, (self.resource, self.group)))
        what += f"/{self.subresource}" if self.subresource else ""
        return " ".join(filter(None, (self.verb, what, self.name, self.namespace and f"in {self.namespace}")))


async def check(kube: Kube, namespace: str, deployed: set[str], accounts: set[str] | None) -> list[Finding]:
    """`accounts` is None if the caller may not list them."""
    if not deployed:
        return [unchecked("permissions", "no service was found, by its ServiceAccount or on NATS")]
    services = {name: load_service(name) for name in sorted(deployed & set(service_names()))}
    findings, granted, watched = [], [], await _watched_namespaces(kube)
    for name in services:
        if not (rights := _rights(name, services, namespace, watched)):
            continue
        account = f"{namespace}/{account_name(name)}"
        if accounts is not None and name not in accounts:
            found = f"{name} runs as someone else, since there is no ServiceAccount {account}"
            findings.append(unchecked("permissions", found))
        elif lacking := await _lacking(kube, name, namespace, rights):
            advice = (
                f"Upgrade the chart to the services' release, or bind {account} to a role that allows: "
                f"{'; '.join(lacking)}."
            )
            findings.append(failed("permissions", f"{name} may not {some(lacking)}", advice))
        else:
            granted.append(len(rights))
    if granted or not findings:
        findings.append(ok("permissions", f"{len(granted)} services have all their {sum(granted)} rights"))
    return findings


async def _watched_namespaces(kube: Kube) -> list[str]:
    """Those in which the chart has bound its namespaced roles, or "" for all."""
    with contextlib.suppress(Denied):
        bindings = kube.items(ROLE_BINDINGS, fields=f"metadata.name={account_name(WATCHER)}-namespaced")
        if found := [binding["metadata"]["namespace"] async for binding in bindings]:
            return found
    return [""]


def _rights(name: str, services: Mapping[str, Service], namespace: str, watched: list[str]) -> list[Right]:
    rules = services[name].cluster_rules()
    if name == WATCHER:
        rules += [rule for service in services.values() for rule in service.watcher_rules()]
    scopes = by_scope(rules)
    rights = [
        *_spelled_out(scopes["cluster"], ""),
        *(right for each in watched[:MOST_NAMESPACES] for right in _spelled_out(scopes["namespaced"], each)),
        *_spelled_out(services[name].system_rules(), namespace),
    ]
    return list(dict.fromkeys(rights))


def _spelled_out(rules: list[Json], namespace: str) -> Iterator[Right]:
    for rule in rules:
        for group, path, verb, name in itertools.product(
            rule["apiGroups"], rule["resources"], rule["verbs"], rule.get("resourceNames", [""])
        ):
            resource, _, subresource = path.partition("/")
            yield Right(verb, group, resource, subresource, name, namespace)


async def _lacking(kube: Kube, service: str, namespace: str, rights: list[Right]) -> list[str]:
    groups = ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
    who = {"user": account_user(service, namespace), "groups": groups}
    turns = asyncio.Semaphore(REVIEWS_AT_ONCE)

    async def is_allowed(right: Right) -> bool:
        review = {"metadata": {}, "spec": who | {"resourceAttributes": right._asdict()}}
        async with turns:
            return bool((await kube.create(ACCESS_REVIEWS, review))["status"]["allowed"])

    try:
        async with asyncio.TaskGroup() as reviews:
            answers = {right: reviews.create_task(is_allowed(right)) for right in rights}
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [str(right) for right, answer in answers.items() if not answer.result()]
