"""The filters, the order and the pages of a list."""

import base64
from collections.abc import AsyncIterable
from dataclasses import dataclass
from typing import Self
from urllib.parse import parse_qsl, unquote

from multidict import MultiMapping

from sandfleet.client import SandboxInfo
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.views import metadata_of, started_at, state_of, template_of
from sandfleet.messages.base import parse_time
from sandfleet.messages.labels import quoted

MAX_LIMIT = 100
STATES = frozenset({"running", "paused"})
_PARAMETERS = {"state", "limit", "nextToken", "order", "startedAfter", "template", "metadata"}

Place = tuple[float, str]


@dataclass(frozen=True, kw_only=True)
class Listing:
    """The query of one list request."""

    states: frozenset[str]
    template: str | None
    metadata: dict[str, str]
    started_after: float | None
    newest_first: bool
    limit: int
    after: Place | None

    @classmethod
    def parse(cls, query: MultiMapping[str]) -> Self:
        if unknown := sorted(set(query) - _PARAMETERS):
            raise unsupported(f"the list parameter {quoted(unknown[0])}")
        states = frozenset(state for text in query.getall("state", []) for state in text.split(",") if state)
        order, limit = query.get("order", "desc"), query.get("limit", str(MAX_LIMIT))
        started_after = parse_time(query.get("startedAfter"))
        if not states <= STATES:
            raise ApiError(400, "state: must be running or paused")
        if order not in ("asc", "desc"):
            raise ApiError(400, "order: must be asc or desc")
        if "startedAfter" in query and started_after is None:
            raise ApiError(400, "startedAfter: must be an RFC 3339 time")
        pairs = parse_qsl(query.get("metadata", ""), keep_blank_values=True)
        return cls(
            states=states or STATES,
            template=query.get("template") or None,
            metadata={unquote(key): unquote(value) for key, value in pairs},  # The SDKs encode them twice.
            started_after=started_after,
            newest_first=order == "desc",
            limit=limit_in(limit),
            after=_place_in(token) if (token := query.get("nextToken")) else None,
        )

    async def matching(
        self, sandboxes: AsyncIterable[SandboxInfo], most: int | None = None
    ) -> list[SandboxInfo]:
        """The first `most` in order. It never holds over twice as many, however many the owner has."""
        found = []
        async for sandbox in sandboxes:
            if self._matches(sandbox):
                found.append(sandbox)
            if most and len(found) >= 2 * most:
                found = self._in_order(found)[:most]
        return self._in_order(found)[:most]

    async def page(self, sandboxes: AsyncIterable[SandboxInfo]) -> tuple[list[SandboxInfo], str | None]:
        """A token is a place in the order, so pages neither skip nor repeat while sandboxes come and go."""
        found = await self.matching(sandboxes, self.limit + 1)
        page = found[: self.limit]
        return page, _token_for(_place_of(page[-1])) if len(found) > len(page) else None

    def _in_order(self, sandboxes: list[SandboxInfo]) -> list[SandboxInfo]:
        return sorted(sandboxes, key=_place_of, reverse=self.newest_first)

    def _matches(self, sandbox: SandboxInfo) -> bool:
        place = _place_of(sandbox)
        if self.after and (place >= self.after if self.newest_first else place <= self.after):
            return False
        return (
            state_of(sandbox) in self.states
            and self.template in (None, template_of(sandbox))
            and (self.started_after is None or place[0] >= self.started_after)
            and (not self.metadata or self.metadata.items() <= metadata_of(sandbox).items())
        )


def limit_in(text: str) -> int:
    if not (text.isdecimal() and len(text) < 4 and 1 <= int(text) <= MAX_LIMIT):
        raise ApiError(400, f"limit: must be from 1 to {MAX_LIMIT}")
    return int(text)


def _place_of(sandbox: SandboxInfo) -> Place:
    return started_at(sandbox).timestamp(), sandbox.id


def _token_for(place: Place) -> str:
    return base64.urlsafe_b64encode(f"{place[0]!r} {place[1]}".encode()).decode()


def _place_in(token: str) -> Place:
    try:
        seconds, sandbox_id = base64.urlsafe_b64decode(token).decode().split(" ")
        return float(seconds), sandbox_id
    except ValueError:
        raise ApiError(400, "nextToken: is not one that a list gave") from None
