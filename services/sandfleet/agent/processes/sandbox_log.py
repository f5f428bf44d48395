"""The log that a sandbox's owner reads: when each command started, and how it ended.

It holds no variables, input or output. It is apart from the container's log, which operators read.
"""

import itertools
import time
from collections import deque
from typing import NamedTuple

from aiohttp import web

from sandfleet.agent.http.bodies import json_response
from sandfleet.agent.http.errors import invalid
from sandfleet.agent.processes.command import Command

KEPT_ENTRIES = 1000
LEVELS = ("debug", "info", "warn", "error")
MAX_SEARCH_CHARS = 256
MAX_DIGITS = 18


class _Entry(NamedTuple):
    milliseconds: int
    level: str
    message: str
    fields: dict[str, str]


class SandboxLog:
    def __init__(self) -> None:
        first = _Entry(time.time_ns() // 10**6, "info", "The agent started", {"logger": "agent"})
        self._entries = deque([first], maxlen=KEPT_ENTRIES)

    def add(self, level: str, message: str, command: Command, **fields: str) -> None:
        # Readers go on from the last entry's time plus 1 ms, so no two entries may share one.
        milliseconds = max(time.time_ns() // 10**6, self._entries[-1].milliseconds + 1)
        fields |= {"logger": "process", "id": command.id, "pid": str(command.pid)}
        self._entries.append(_Entry(milliseconds, level, message, fields))

    async def answer(self, request: web.Request) -> web.Response:
        """Takes the query of E2B's `GET /v2/sandboxes/{id}/logs`."""
        query = request.query
        level, search = query.get("level", LEVELS[0]), query.get("search", "")
        direction, limit = query.get("direction", "forward"), _number(request, "limit")
        cursor = _number(request, "cursor")
        if level not in LEVELS:
            raise invalid(f"level must be one of {', '.join(LEVELS)}")
        if direction not in ("forward", "backward"):
            raise invalid("direction must be forward or backward")
        if len(search) > MAX_SEARCH_CHARS:
            raise invalid(f"search may have at most {MAX_SEARCH_CHARS} characters")
        step, levels = 1 if direction == "forward" else -1, LEVELS[LEVELS.index(level) :]
        found = (
            {"timestamp": at / 1000, "level": its_level, "message": message, "fields": fields}
            for at, its_level, message, fields in list(self._entries)[::step]
            if its_level in levels and search in message and (cursor is None or step * (at - cursor) >= 0)
        )
        return json_response(list(itertools.islice(found, limit)))


def _number(request: web.Request, name: str) -> int | None:
    if (text := request.query.get(name)) is None:
        return None
    if not text.isdecimal() or len(text) > MAX_DIGITS:
        raise invalid(f"{name} must be a whole number that is not negative")
    return int(text)
