"""Shows members' links in metrics, events and the log."""

import asyncio
from typing import NoReturn

import structlog

from sandfleet.connector_server import metrics
from sandfleet.connector_server.members import Members
from sandfleet.runtime.telemetry.event_stream import Events

# Also the limit on how many events a member can cause by linking and hanging up.
SAMPLE_SECONDS = 1

log = structlog.get_logger()


async def show_links(members: Members, events: Events, instance: str) -> NoReturn:
    before: dict[str, int] = {}
    while True:
        now = {member.name: sum(link.is_ready for link in member.links) for member in members}
        for member in members:
            name, had, has = member.name, before.get(member.name, 0), now[member.name]
            metrics.LINKS.labels(name).set(has)
            metrics.OPEN_STREAMS.labels(name).set(member.open_streams.total())
            if has > had:
                log.info("linked", cluster=name, links=has)
                events.emit("link_opened", f"{name} has a new link to {instance}", cluster=name)
            elif has < had:
                log.info("link closed", cluster=name, links=has, why=member.last_loss)
                message = f"{name} has lost a link to {instance}: {member.last_loss}"
                events.emit("link_closed", message, cluster=name)
        for name in before.keys() - now.keys():
            metrics.LINKS.remove(name)
            metrics.OPEN_STREAMS.remove(name)
        before = now
        await asyncio.sleep(SAMPLE_SECONDS)
