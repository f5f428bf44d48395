"""What a PediaCluster's status says, in short."""

import asyncio
import re
import time
from collections.abc import Sequence

from sandfleet.kube import Json, Kube, Unavailable
from sandfleet.messages.base import Model
from sandfleet.resources import conditions
from sandfleet.resources.fleet.members import LINKED_CONDITION
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.registration.errors import RegistrationError, in_hub

# Each before those that it causes.
CONDITIONS = ("Validated", LINKED_CONDITION, "SynchroRunning", "ClusterHealthy", "Ready", "ResourcesSynced")
UNSEEN = "cluster-synchro has not reported on it yet"
POLL_SECONDS = 0.1


class Summary(Model):
    """One member's row in `sandfleet clusters list`."""

    name: str
    ready: bool
    version: str | None
    apiserver: str | None
    links: int | None = None
    """Of its connector, if it has one."""
    resources: int
    resources_synced: int
    lag_seconds: int | None
    """Of the resource that is furthest behind."""
    problem: str | None


def summarise(cluster: Json) -> Summary:
    status = cluster.get("status") or {}
    resources = [
        resource["syncConditions"]
        for group in status.get("syncResources") or ()
        for resource in group["resources"]
    ]
    lags = [
        version["lagSeconds"] for versions in resources for version in versions if "lagSeconds" in version
    ]
    server = status.get("apiserver") or cluster.get("spec", {}).get("apiserver")
    return Summary(
        name=cluster["metadata"]["name"],
        ready=conditions.is_true(status, "Ready"),
        version=status.get("version"),
        apiserver=server and re.sub(r"[^/]*@|[?#].*", "", server),  # A hand-written one may hold a password.
        links=(status.get("connector") or {}).get("links"),
        resources=len(resources),
        resources_synced=sum(bool(versions) and all(map(_is_synced, versions)) for versions in resources),
        lag_seconds=max(lags, default=None),
        problem=_first_problem(cluster, CONDITIONS),
    )


async def wait_for_conditions(hub: Kube, name: str, wanted: Sequence[str], seconds: float) -> Summary:
    """Until they are all true of the current spec. Fails with the message of the first that is not."""
    deadline = time.monotonic() + seconds
    with in_hub():
        while True:
            try:
                cluster = await hub.get(PEDIA_CLUSTERS, "", name)
            except Unavailable as error:
                problem: str | None = str(error)
            else:
                if cluster is None:
                    raise RegistrationError(f"{name} was removed before it was {wanted[-1]}")
                if not (problem := _first_problem(cluster, wanted)):
                    return summarise(cluster)
                if _has_hopeless_resources(cluster):
                    raise RegistrationError(
                        f"{name} is registered, but {_first_problem(cluster, CONDITIONS)}"
                    )
            if time.monotonic() > deadline:
                raise RegistrationError(f"{name} is registered, but after {seconds:g} s {problem}")
            await asyncio.sleep(POLL_SECONDS)


def _is_synced(version: Json) -> bool:
    return version["status"] == "Syncing" and not version.get("initialListPhase")


def _is_current(cluster: Json) -> bool:
    return bool((cluster.get("status") or {}).get("observedGeneration") == cluster["metadata"]["generation"])


def _has_hopeless_resources(cluster: Json) -> bool:
    validated = conditions.find(cluster.get("status") or {}, "Validated")
    return _is_current(cluster) and validated.get("reason") == "InvalidSyncResources"


def _first_problem(cluster: Json, types: Sequence[str]) -> str | None:
    if cluster["metadata"].get("deletionTimestamp"):
        draining = conditions.find(cluster.get("status") or {}, "Draining")
        return f"it is being removed, and is {draining['message']}" if draining else "it is being removed"
    if not _is_current(cluster):
        return UNSEEN
    for type_ in types:
        found = conditions.find(cluster["status"], type_)
        if found.get("status") != "True" and (found or type_ != LINKED_CONDITION):
            cause = found.get("message") or found.get("reason") or UNSEEN
            return f"{type_} is {found.get('status', 'Unknown')}: {cause}"
    return None
