"""An Event's columns. Two groups serve the same events, under different field names."""

from dataclasses import replace
from typing import Any

from sandfleet.kube import Json
from sandfleet.search.tables.ages import age
from sandfleet.search.tables.column import NAME, UNKNOWN, WIDE, Column, at, text

_SUBJECT = ("involvedObject", "regarding")
_FIRST_SEEN = ("firstTimestamp", "deprecatedFirstTimestamp", "eventTime")
_LAST_SEEN = ("series.lastObservedTime", "lastTimestamp", "deprecatedLastTimestamp", *_FIRST_SEEN)
_COUNT = ("series.count", "count", "deprecatedCount")
_COMPONENT = ("source.component", "deprecatedSource.component", "reportingComponent", "reportingController")
_INSTANCE = ("source.host", "deprecatedSource.host", "reportingInstance")


def _first_of(event: Json, paths: tuple[str, ...], default: Any = "") -> Any:
    return next((value for path in paths if (value := at(event, path))), default)


def _seen(name: str, paths: tuple[str, ...], priority: int = 0) -> Column:
    def read(event: Json, now: float) -> str:
        return age(stamp, now) if (stamp := _first_of(event, paths)) else UNKNOWN

    return Column(name, read, priority)


def _object(event: Json, _: float) -> str:
    subject = _first_of(event, _SUBJECT, {})
    kind: str = subject.get("kind", "").lower()
    return f"{kind}/{subject['name']}" if subject.get("name") else kind


def _source(event: Json, _: float) -> object:
    component, instance = _first_of(event, _COMPONENT), _first_of(event, _INSTANCE)
    return f"{component}, {instance}" if instance else component


EVENT = (
    _seen("Last Seen", _LAST_SEEN),
    text("Type", "type"),
    text("Reason", "reason"),
    Column("Object", _object),
    Column("Subobject", lambda event, _: _first_of(event, _SUBJECT, {}).get("fieldPath", ""), WIDE),
    Column("Source", _source, WIDE),
    Column("Message", lambda event, _: _first_of(event, ("message", "note")).strip()),
    _seen("First Seen", _FIRST_SEEN, WIDE),
    Column("Count", lambda event, _: _first_of(event, _COUNT, 1), WIDE, "integer"),
    replace(NAME, priority=WIDE),
)
