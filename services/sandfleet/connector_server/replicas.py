"""Tells the other services and replicas which links this replica has, and hears of the other replicas'."""

import asyncio
import ipaddress
import random
import time

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus
from sandfleet.connector_server.members import Members
from sandfleet.link.targets import join_target
from sandfleet.messages import subjects
from sandfleet.messages.internal import (
    LINK_REPORT_LIFE_SECONDS,
    LINK_REPORT_SECONDS,
    LinkReport,
    ReportedLink,
)
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.tasks import wait_for_event

# A member that links and hangs up in a loop must not flood NATS.
MIN_GAP_SECONDS = 0.05


class Replicas:
    def __init__(self, bus: Bus, instance: str, members: Members) -> None:
        self._bus = bus
        self._instance = instance
        self._members = members
        self._reports: dict[str, tuple[float, LinkReport]] = {}
        self._due = asyncio.Event()
        self.is_draining = False
        self.changed: Signal[[]] = Signal()
        members.changed.connect(self._due.set)

    def with_link_to(self, cluster: str) -> list[str]:
        """The others' addresses, best first."""
        overdue = time.monotonic() - 2 * LINK_REPORT_SECONDS
        ranked = [
            (heard_at < overdue, report.draining, random.random(), report.address)
            for heard_at, report in self._reports.values()
            if any(link.cluster == cluster and not link.draining for link in report.links)
        ]
        return [each[-1] for each in sorted(ranked)]

    async def receive(self, message: Msg) -> None:
        try:
            report = LinkReport.model_validate_json(message.data)
        except ValidationError:
            return
        now = time.monotonic()
        if report.instance != self._instance:
            self._reports[report.instance] = now, report
        # Its own reports come back too, so nothing is forgotten while NATS is away.
        oldest = now - LINK_REPORT_LIFE_SECONDS
        self._reports = {name: each for name, each in self._reports.items() if each[0] > oldest}
        self.changed.emit()

    async def report(self, proxy_host: str, proxy_port: int) -> None:
        """Until it is cancelled, which withdraws the links."""
        try:
            while True:
                self._due.clear()
                await self._publish(self._describe(proxy_host, proxy_port))
                await asyncio.sleep(MIN_GAP_SECONDS)
                await wait_for_event(self._due, LINK_REPORT_SECONDS - MIN_GAP_SECONDS)
        finally:
            await self._publish(LinkReport(instance=self._instance))

    def _describe(self, host: str, port: int) -> LinkReport:
        report = LinkReport(instance=self._instance, draining=self.is_draining)
        for member in self._members:
            ready = [link for link in member.links if link.is_ready]
            if not all(link.peer_drains for link in ready) or self.with_link_to(member.name):
                for link in ready:
                    report.links.append(
                        ReportedLink(
                            cluster=member.name, certificate=link.certificate, draining=link.peer_drains
                        )
                    )
                    # Whatever lies in between, a link arrives at this Pod's own address.
                    on_all = ipaddress.ip_address(host).is_unspecified
                    report.address = join_target(link.local_host if on_all else host, port)
        return report

    async def _publish(self, report: LinkReport) -> None:
        if self._bus.connected:  # Old reports must not pile up, and arrive as news.
            await self._bus.publish_best_effort(subjects.LINKS, report.encode())
