"""A sandbox's log and what it uses. Its agent keeps both, from the agent's last start on."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Literal, TypedDict, TypeVar

from pydantic import ValidationError

from sandfleet.client.agent_link import AgentLink
from sandfleet.client.options import check_known
from sandfleet.client.process import too_old
from sandfleet.envd.waking import PASSIVE
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError

M = TypeVar("M", bound=Model)


class LogOptions(TypedDict, total=False):
    since: Annotated[datetime | None, "Only entries from this time on."]
    level: Annotated[str | None, "The least level: debug, info, warn or error."]
    search: Annotated[str | None, "Only entries whose message holds this text."]


class LogEntry(Model):
    """An event in a sandbox, such as a command's start or end."""

    timestamp: datetime
    """In whole milliseconds, and later than that of the entry before."""
    level: Literal["debug", "info", "warn", "error"]
    message: str
    fields: dict[str, str]
    """For a command, its `id` and `pid`, and at its end the `exit_code`."""


class Usage(Model):
    """A sample of what a sandbox uses. Sizes are in bytes."""

    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int
    disk_used: int
    disk_total: int


def log_query(options: LogOptions) -> dict[str, str]:
    check_known(options, LogOptions)
    since = options.get("since")
    cursor = since and str(max(round(since.timestamp() * 1000), 0))
    query = {"cursor": cursor, "level": options.get("level"), "search": options.get("search")}
    return {name: value for name, value in query.items() if value}


def usage_query(since: datetime | None, until: datetime | None) -> dict[str, str]:
    return {name: str(moment.timestamp()) for name, moment in (("start", since), ("end", until)) if moment}


async def read_logs(agent: AgentLink, query: Mapping[str, str]) -> list[LogEntry]:
    """`query` is that of E2B's `GET /v2/sandboxes/{id}/logs`."""
    try:
        return parse_list(LogEntry, await agent.fetch("GET", "logs", params=query, headers=PASSIVE))
    except SandfleetError as error:
        if error.code == Code.NOT_FOUND:
            raise too_old("keeps no log") from None
        raise


async def read_usage(agent: AgentLink, query: Mapping[str, str]) -> list[Usage]:
    """`query` is that of E2B's `GET /sandboxes/{id}/metrics`."""
    return parse_list(Usage, await agent.fetch("GET", "metrics", params=query, headers=PASSIVE))


def parse_list(model: type[M], answer: object) -> list[M]:
    """The agent runs beside untrusted code, so its answer may be anything."""
    try:
        if isinstance(answer, list):
            return [model.model_validate(each) for each in answer]
    except ValidationError:
        pass
    raise SandfleetError(Code.UNAVAILABLE, f"the agent's answer is not a list of {model.__name__}")
