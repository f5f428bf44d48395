"""Reading and writing `status.conditions`."""

from collections.abc import Sequence

from sandfleet.kube import Json
from sandfleet.messages.base import format_time

MAX_MESSAGE_CHARS = 1000


def find(status: Json, type_: str) -> Json:
    """That condition, or an empty one."""
    entries: Sequence[Json] = status.get("conditions") or ()
    for entry in entries:
        if entry.get("type") == type_:
            return entry
    return {}


def is_true(status: Json, type_: str) -> bool:
    return find(status, type_).get("status") == "True"


def condition(
    old_status: Json, type_: str, holds: bool | None, reason: str, message: str, now: float
) -> Json:
    """Keeps the old transition time while the truth value stays, so an unchanged status compares equal."""
    old, value = find(old_status, type_), "Unknown" if holds is None else str(holds)
    return {
        "type": type_,
        "status": value,
        "reason": reason,
        "message": message[:MAX_MESSAGE_CHARS],
        "lastTransitionTime": old["lastTransitionTime"] if old.get("status") == value else format_time(now),
    }


def ignored_fields_conditions(old_status: Json, fields: tuple[str, ...], now: float) -> list[Json]:
    message = f"Sandfleet does not act on {', '.join(fields)}"
    return [condition(old_status, "FieldsIgnored", True, "NotSupported", message, now)] if fields else []
