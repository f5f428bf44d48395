"""Checks of the hub: its version, the system namespace, and the members that it knows."""

from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, unchecked, version_numbers, warning
from sandfleet.kube import Kube, NotServed
from sandfleet.kube.resource import NAMESPACES, SERVICE_ACCOUNTS
from sandfleet.resources.keys.service_accounts import account_name
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.registration import summarise
from sandfleet.runtime.discovery import service_names

OLDEST_KUBERNETES = (1, 30)


async def check_version(kube: Kube) -> list[Finding]:
    return [judge_version((await kube.call("GET", "/version"))["gitVersion"])]


def judge_version(version: str) -> Finding:
    if version_numbers(version) >= OLDEST_KUBERNETES:
        return ok("kubernetes version", version)
    oldest = ".".join(map(str, OLDEST_KUBERNETES))
    return failed("kubernetes version", version, f"Upgrade the cluster to {oldest} or later.")


async def check_namespace(kube: Kube, namespace: str) -> tuple[Finding, set[str]]:
    """Checks the system namespace, and also returns the services that have a ServiceAccount there."""
    names = {account["metadata"]["name"] async for account in kube.items(SERVICE_ACCOUNTS, namespace)}
    if not names and await kube.get(NAMESPACES, "", namespace) is None:
        advice = "Run `sandfleet install`, or name the services' namespace with --system-namespace."
        return failed("namespace", f"there is no namespace {namespace}", advice), set()
    services = {service for service in service_names() if account_name(service) in names}
    return ok("namespace", f"{namespace} has ServiceAccounts for {len(services)} services"), services


async def check_members(kube: Kube) -> list[Finding]:
    try:
        members = [summarise(cluster) async for cluster in kube.items(PEDIA_CLUSTERS)]
    except NotServed:
        return [unchecked("members", f"needs the CRD {PEDIA_CLUSTERS}")]
    advice = "Start the cluster, mend its address or credentials, or run `sandfleet clusters remove`."
    unready = [
        warning("members", f"{member.name} is not Ready: {member.problem}", advice)
        for member in members
        if not member.ready
    ]
    return unready or [ok("members", f"{len(members)} Ready" if members else "none is registered")]
