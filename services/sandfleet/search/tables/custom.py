"""The columns that a CRD asks for."""

from typing import Any

import orjson

from sandfleet.kube import Json
from sandfleet.search.tables.ages import age
from sandfleet.search.tables.column import ODD_OBJECT, Column, Reader, at
from sandfleet.search.tables.jsonpath import JsonPath


def custom_column(spec: Json) -> Column:
    """From one entry of `additionalPrinterColumns`."""
    type_, priority = str(at(spec, "type", "string")), spec.get("priority")
    return Column(
        name=str(at(spec, "name", "")),
        read=_reader(spec, type_),
        priority=priority if type(priority) is int else 0,
        type=type_,
        format=str(at(spec, "format", "")),
        description=str(at(spec, "description", "")),
    )


def _reader(spec: Json, type_: str) -> Reader:
    try:
        path = JsonPath(spec["jsonPath"])
    except ODD_OBJECT:
        return lambda *_: None
    # Of several matches, the API server too shows only the first.
    return lambda obj, now: _converted(path.find(obj)[0], type_, now)


def _converted(value: Any, type_: str, now: float) -> object:
    if type_ == "date":
        return age(value, now)
    if type_ == "integer" and isinstance(value, float):
        return int(value)
    if type_ == "string" and not isinstance(value, str | None):
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
    return value
