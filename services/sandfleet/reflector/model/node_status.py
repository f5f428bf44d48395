"""The status of a virtual Node."""

from sandfleet.kube import Json
from sandfleet.messages.base import format_time
from sandfleet.reflector.model.capacity import Capacity, amounts
from sandfleet.reflector.model.items import Item
from sandfleet.resources import conditions
from sandfleet.resources.quantities import quantity

UNREACHABLE = "MemberUnreachable"
# The hub's node controller marks any of these that is missing as Unknown.
_PRESSURES = ("MemoryPressure", "DiskPressure", "PIDPressure")


def is_unreachable(node: Item | None) -> bool:
    status = ((node and node.parsed()) or {}).get("status", {})
    return conditions.find(status, "Ready").get("reason") == UNREACHABLE


def status_fields(old: Json, room: Capacity | None, trouble: tuple[str, str] | None, now: float) -> Json:
    """Without `room` the figures stay. `trouble` is a reason and a message."""
    fields: Json = {}
    if room:
        for part, new in (("capacity", room.capacity), ("allocatable", room.allocatable)):
            if +amounts(old.get(part)) != new:
                fields[f"status/{part}"] = {name: quantity(new[name]) for name in {"pods", *room.capacity}}
        if not trouble and not (room.capacity["cpu"] and room.capacity["memory"]):
            trouble = ("NoCapacity", "the member has no node that is ready and takes our pods")
    is_empty = trouble is not None and trouble[0] == "NoCapacity"
    verdicts = {"Ready": (not trouble, *(trouble or ("MemberReady", "the member answers and has nodes")))}
    verdicts |= dict.fromkeys(_PRESSURES, (is_empty, "NoCapacity" if is_empty else "NoPressure", ""))
    by_type = {each["type"]: each for each in old.get("conditions", ())}
    for type_, (holds, reason, message) in verdicts.items():
        new_condition = conditions.condition(old, type_, holds, reason, message, now)
        if any(by_type.get(type_, {}).get(field, "") != value for field, value in new_condition.items()):
            by_type[type_] = new_condition | {"lastHeartbeatTime": format_time(now)}
    return fields | {"status/conditions": list(by_type.values())}
