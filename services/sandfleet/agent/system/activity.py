"""For how long nobody has used the sandbox, by a clock that nobody can set."""

import time

from aiohttp import web

from sandfleet.agent.http.bodies import json_response
from sandfleet.envd.pauses import FREEZE_PATH
from sandfleet.envd.waking import IDLE_PATH, PASSIVE_HEADER, READING_PATHS


class Activity:
    """Counts the calls, tunnels and commands that are in progress. It begins anew with the agent."""

    def __init__(self) -> None:
        self._in_progress = 0
        self._last_at = time.monotonic()

    def routes(self) -> list[web.RouteDef]:
        return [web.get(IDLE_PATH, self._report)]

    @property
    def idle_seconds(self) -> float:
        return 0 if self._in_progress else time.monotonic() - self._last_at

    def begin(self) -> None:
        self._in_progress += 1

    def end(self) -> None:
        self._in_progress -= 1
        self.note()

    def note(self) -> None:
        self._last_at = time.monotonic()

    async def _report(self, _: web.Request) -> web.Response:
        return json_response({"seconds": self.idle_seconds})


def is_use(request: web.Request) -> bool:
    """Probes ask for /health too, but only what a gateway passes on names a caller."""
    if request.path == "/health" and "X-Forwarded-For" not in request.headers:
        return False
    only_reads = request.method == "GET" or request.path in READING_PATHS
    is_passive = only_reads and request.headers.get(PASSIVE_HEADER) == "true"
    return not is_passive and request.path not in (IDLE_PATH, FREEZE_PATH)
