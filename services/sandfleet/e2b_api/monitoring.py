"""Logs and metrics as E2B asks for and describes them. Pure."""

import json
from collections.abc import Mapping

from sandfleet.client import LogEntry
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.kube import Json
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.labels import quoted

MAX_SANDBOXES = 100
# Each parameter of a route, and the agent's name for it.
LOG_PARAMETERS = {name: name for name in ("cursor", "limit", "direction", "level", "search")}
OLD_LOG_PARAMETERS = {"start": "cursor", "limit": "limit"}


def log_query(query: Mapping[str, str], parameters: Mapping[str, str]) -> dict[str, str]:
    if unknown := sorted(query.keys() - parameters.keys()):
        raise unsupported(f"the logs parameter {quoted(unknown[0])}")
    return {parameters[name]: value for name, value in query.items()}


def sandbox_ids(query: Mapping[str, str]) -> list[str]:
    ids = list(dict.fromkeys(filter(None, query.get("sandbox_ids", "").split(","))))
    if not 1 <= len(ids) <= MAX_SANDBOXES:
        raise ApiError(400, f"sandbox_ids: must be from 1 to {MAX_SANDBOXES} ids, with commas between")
    return ids


def entry_view(entry: LogEntry) -> Json:
    return entry.plain() | {"timestamp": format_precise_time(entry.timestamp.timestamp())}


def line_view(entry: LogEntry) -> Json:
    """E2B's command parses the line as JSON, and needs its level."""
    line = json.dumps(entry.fields | {"level": entry.level, "message": entry.message})
    return {"timestamp": format_precise_time(entry.timestamp.timestamp()), "line": line}
