"""Checks that each CRD is there, is ours, and has all that this release defines."""

from collections.abc import Iterator
from typing import Any

from sandfleet.cli.observe.doctor.findings import Finding, failed, ok
from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import CRDS
from sandfleet.resources import conditions
from sandfleet.resources.installation.crds import definitions
from sandfleet.resources.names import MANAGED_BY_LABEL, MANAGER

INSTALL = "Run `sandfleet install` from the release that the services run."


async def check(kube: Kube) -> list[Finding]:
    wanted = definitions()
    faults = [_fault(crd, await kube.get(CRDS, "", crd["metadata"]["name"])) for crd in wanted]
    return [fault for fault in faults if fault] or [ok("crds", f"all {len(wanted)} are current")]


def _fault(wanted: Json, present: Json | None) -> Finding | None:
    name = wanted["metadata"]["name"]
    if present is None:
        return failed("crds", f"{name} is missing", INSTALL)
    if present["metadata"].get("labels", {}).get(MANAGED_BY_LABEL) != MANAGER:
        advice = (
            "Two controllers would fight over its objects: use another cluster, or uninstall that system. "
            f"If it has gone, label the CRD {MANAGED_BY_LABEL}={MANAGER} and run `sandfleet install`."
        )
        return failed("crds", f"{name} belongs to another system", advice)
    if present["metadata"].get("deletionTimestamp"):
        advice = (
            "Wait until its objects have gone, which finalizers can hold up. Then run `sandfleet install`."
        )
        return failed("crds", f"{name} is being deleted", advice)
    if gap := next(_gaps(wanted["spec"], present["spec"], "spec"), None):
        return failed("crds", f"{name} is outdated: it differs at {gap}", INSTALL)
    if not conditions.is_true(status := present.get("status", {}), "Established"):
        why = conditions.find(status, "NamesAccepted").get("message", "it has no status yet")
        return failed(
            "crds", f"{name} is not served: {why}", "Remove any other CRD that has taken its names."
        )
    return None


def _gaps(wanted: Any, present: Any, path: str) -> Iterator[str]:
    """Where `present` lacks something. It may have more: defaults, or a later release's fields."""
    if isinstance(wanted, dict) and isinstance(present, dict):
        for key, value in wanted.items():
            is_prose = key == "description" and isinstance(value, str)
            if key in present and not is_prose:
                yield from _gaps(value, present[key], f"{path}.{key}")
            elif not is_prose and (key, value) != ("subresources", {}):  # The server drops an empty one.
                yield f"{path}.{key}"
    elif isinstance(wanted, list) and isinstance(present, list):
        for item in wanted:
            if isinstance(item, dict) and "name" in item:
                namesake = next((other for other in present if other.get("name") == item["name"]), None)
                yield from _gaps(item, namesake, f"{path}[{item['name']}]")
            elif item not in present:
                yield path
    elif wanted != present:
        yield path
