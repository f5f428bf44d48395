"""E2B's lifecycle events, which are the audit events of the sandboxes that a key can reach."""

import re
from collections.abc import Mapping

from aiohttp import web

from sandfleet.client import Code, Event, SandfleetError
from sandfleet.e2b_api import views
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.errors import ApiError, no_such_sandbox, unsupported
from sandfleet.kube import Json
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.event_queries import MAX_PAGE_EVENTS, EventsReply, EventsRequest
from sandfleet.messages.event_types import Act
from sandfleet.messages.labels import quoted
from sandfleet.messages.replies import Feature
from sandfleet.messages.subjects import BUILD_CLAIM_PREFIX, is_identifier

MAX_LIMIT = 100
MAX_OFFSET = 10_000
_PARAMETERS = {"offset", "limit", "orderAsc", "types"}
_TYPES: dict[str, str] = {
    act: f"sandbox.lifecycle.{name}"
    for name, acts in {
        "created": [Act.CLAIMED],
        "updated": [Act.TIMES_CHANGED, Act.NETWORK_CHANGED, Act.IMAGE_CHANGED],
        "paused": [Act.PAUSED],
        "resumed": [Act.RESUMED],
        "checkpointed": [Act.SNAPSHOT_REQUESTED],
        "killed": [Act.RELEASED, Act.ENDED],
    }.items()
    for act in acts
}


class LifecycleEvents:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    async def team_events(self, request: web.Request) -> web.Response:
        return web.json_response(await self._page(request, None))

    async def sandbox_events(self, request: web.Request) -> web.Response:
        """Another key's sandbox gets the very answer that an unknown one does."""
        sandbox = request.match_info["id"]
        if is_identifier(sandbox) and (
            (page := await self._page(request, sandbox)) or await self._knows(sandbox)
        ):
            return web.json_response(page)
        raise no_such_sandbox(sandbox)

    async def _page(self, request: web.Request, sandbox: str | None) -> list[Json]:
        query = request.query
        if unknown := sorted(set(query) - _PARAMETERS):
            raise unsupported(f"the events parameter {quoted(unknown[0])}")
        offset, limit = _number(query, "offset", 0, 0, MAX_OFFSET), _number(query, "limit", 10, 1, MAX_LIMIT)
        if (ascending := query.get("orderAsc", "false").lower()) not in ("true", "false"):
            raise ApiError(400, "orderAsc: must be true or false")
        acts = _acts([name for each in query.getall("types", []) for name in each.split(",")])
        found = await self._read(sandbox, acts, offset + limit, oldest_first=ascending == "true")
        return [_view(event) for event in found[offset : offset + limit]]

    async def _read(
        self, sandbox: str | None, acts: list[str], count: int, *, oldest_first: bool
    ) -> list[Event]:
        """At least that many, if there are."""
        caller, found = self._caller, list[Event]()
        request = EventsRequest(
            audit=True,
            namespace=caller.namespace,
            sandbox=sandbox,
            types=acts,
            order="oldest" if oldest_first else "newest",
            limit=min(max(count, MAX_LIMIT), MAX_PAGE_EVENTS),
        )
        while True:
            page = await caller.link.ask("events", request, EventsReply)
            found += filter(_is_in_reach, page.events)
            if len(found) >= count or not page.more:
                return found
            request.page_token = page.next_page_token

    async def _knows(self, sandbox: str) -> bool:
        if await self._read(sandbox, _acts([]), 1, oldest_first=True):
            return True
        try:
            return views.is_in_reach(await self._caller.client.get(sandbox), self._caller.namespace)
        except SandfleetError as error:
            if error.code != Code.NOT_FOUND:
                raise
            return False


def _number(query: Mapping[str, str], name: str, default: int, least: int, most: int) -> int:
    text = query.get(name, str(default))
    if not (re.fullmatch(r"[0-9]{1,9}", text) and least <= int(text) <= most):
        raise ApiError(400, f"{name}: must be a whole number from {least} to {most}")
    return int(text)


def _acts(types: list[str]) -> list[str]:
    if unknown := sorted(set(types) - set(_TYPES.values())):
        known = ", ".join(dict.fromkeys(_TYPES.values()))
        raise ApiError(400, f"types: {quoted(unknown[0])} is none of {known}")
    return [str(act) for act, name in _TYPES.items() if not types or name in types]


def _is_in_reach(event: Event) -> bool:
    """As `views.is_in_reach`."""
    data = event.data
    return Feature.AGENT in (data.features or ()) and not (data.claim or "").startswith(BUILD_CLAIM_PREFIX)


def _view(event: Event) -> Json:
    data = event.data
    details = {"actor": data.actor and data.actor.plain(), "kill_reason": data.reason}
    return {
        "version": "v1",
        "id": event.id,
        "type": _TYPES[event.kind],
        "timestamp": format_precise_time(event.time.timestamp()),
        "eventData": {name: value for name, value in details.items() if value},
        "sandboxId": data.sandbox,
        "sandboxExecutionId": data.sandbox,
        "sandboxTemplateId": data.template or data.pool or "",
        "sandboxBuildId": data.build or "",
        "sandboxTeamId": data.owner,
    }
