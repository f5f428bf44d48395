"""The check of PoolAutoscalers, by their conditions."""

import time
from collections import defaultdict

from sandfleet.cli.observe.doctor.findings import Finding, ok, some, unchecked, warning
from sandfleet.kube import Json, Kube, NotServed
from sandfleet.messages.base import parse_time
from sandfleet.resources import conditions
from sandfleet.resources.names import POOL_AUTOSCALERS

CHECK = "autoscalers"
FIRST_STATUS_SECONDS = 60


async def check(kube: Kube) -> list[Finding]:
    count, by_fault = 0, defaultdict(list)
    try:
        async for obj in kube.items(POOL_AUTOSCALERS):
            count += 1
            if fault := _fault_of(obj):
                by_fault[fault].append("{namespace}/{name}".format_map(obj["metadata"]))
    except NotServed:
        return [unchecked(CHECK, f"needs the CRD {POOL_AUTOSCALERS}")]
    advice = "Check that pool-autoscaler runs, and read `kubectl describe poolautoscaler`."
    faults = [warning(CHECK, f"{fault}: {some(names)}", advice) for fault, names in by_fault.items()]
    return faults or [ok(CHECK, f"{count} without a fault" if count else "there is none")]


def _fault_of(obj: Json) -> str | None:
    if not (status := obj.get("status")):
        age = time.time() - (parse_time(obj["metadata"]["creationTimestamp"]) or 0)
        return "never served" if age > FIRST_STATUS_SECONDS else None
    found = (conditions.find(status, type_) for type_ in ("ScalingActive", "AbleToScale"))
    failing = (each["reason"] for each in found if each.get("status") == "False")
    return next((reason for reason in failing if reason != "Suspended"), None)
