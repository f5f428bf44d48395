"""Which members' connectors have links to the hub, as the connector-servers report it."""

import asyncio
import itertools
from collections import Counter
from typing import NoReturn

from nats.aio.msg import Msg

from sandfleet.bus import Bus
from sandfleet.bus.ticks import until_tick
from sandfleet.messages import subjects
from sandfleet.messages.internal import LINK_REPORT_LIFE_SECONDS, LINK_REPORT_SECONDS, LinkReport
from sandfleet.runtime.signals import Signal

# Counted in rounds and not by the clock, so that a freeze of this process or an outage of NATS ends no link.
SILENT_ROUNDS = LINK_REPORT_LIFE_SECONDS // LINK_REPORT_SECONDS
SETTLING_ROUNDS = 3
NO_LINK = "its connector has no link to the hub"


class LinkWatch:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._reports: dict[str, LinkReport] = {}
        self._silent_rounds = Counter[str]()
        self._by_member: dict[str, list[str]] = {}
        self._working = Counter[str]()
        self._rounds = 0
        self.changed: Signal[[]] = Signal()

    @property
    def is_settled(self) -> bool:
        """Whether every connector-server has had the time to report."""
        return self._rounds >= SETTLING_ROUNDS

    def of(self, member: str) -> list[str]:
        """For each of its links, the fingerprint of the certificate with which that was made."""
        return self._by_member.get(member, [])

    def working(self, member: str) -> int:
        """How many of its links take new connections. One that has been replaced only finishes its own."""
        return self._working[member]

    async def follow(self) -> NoReturn:
        async def receive(message: Msg) -> None:
            self.note(LinkReport.model_validate_json(message.data))

        async with self._bus.subscription(subjects.LINKS, receive):
            while True:
                await asyncio.sleep(until_tick(LINK_REPORT_SECONDS))
                if self._bus.connected:
                    self.end_round()

    def note(self, report: LinkReport) -> None:
        before, self._reports[report.instance] = self._reports.get(report.instance), report
        self._silent_rounds[report.instance] = 0
        if report != before:
            self._add_up()

    def end_round(self) -> None:
        self._silent_rounds.update(self._reports.keys())
        for server in [server for server, rounds in self._silent_rounds.items() if rounds >= SILENT_ROUNDS]:
            del self._reports[server], self._silent_rounds[server]
            self._add_up()
        self._rounds += 1
        if self._rounds == SETTLING_ROUNDS:
            self.changed.emit()

    def _add_up(self) -> None:
        by_member: dict[str, list[str]] = {}
        working = Counter[str]()
        for link in itertools.chain.from_iterable(report.links for report in self._reports.values()):
            by_member.setdefault(link.cluster, []).append(link.certificate)
            working[link.cluster] += not link.draining
        if (by_member, working) != (self._by_member, self._working):
            self._by_member, self._working = by_member, working
            self.changed.emit()
