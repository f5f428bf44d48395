"""Takes the replicas' reports, and answers each with what the stored ledger grants it."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError
from sandfleet.messages import shards
from sandfleet.messages.labels import Selector, is_subdomain
from sandfleet.messages.shards import Order, Report
from sandfleet.runtime.signals import Signal
from sandfleet.sharder.ledger_store import LedgerStore
from sandfleet.sharder.snapshot import Heard, entry_id

MAX_REPORT_BYTES = 128 << 10
MAX_REPLICAS_IN_A_NAMESPACE = 1024
MAX_NAMESPACES = 1000
# A pause and a lost echo together must be over before a replica counts as silent.
ECHO_SECONDS = 1


class ReportServer:
    def __init__(
        self, bus: Bus, ledgers: LedgerStore, is_leading: Callable[[], bool], system_namespace: str
    ) -> None:
        self._bus = bus
        self._ledgers = ledgers
        self._is_leading = is_leading
        self._system_namespace = system_namespace
        self.report_changed: Signal[[str]] = Signal()
        """With the replica's namespace."""
        self.heard: dict[str, dict[str, Heard]] = {}
        """By namespace and entry."""
        self._reasons: dict[str, dict[str, str]] = {}
        """The same, for what holds a replica back."""
        self.nats_failed_at = 0.0
        """When NATS last failed us. Until then, the replicas' silence was not their own."""

    async def run(self) -> None:
        try:
            async with self._bus.subscription(f"{shards.REPORTS}.>", self._answer):
                await self._check_nats()
        finally:
            self.heard.clear()
            self._reasons.clear()

    async def wake(self, namespace: str, replica: str) -> None:
        await self._bus.publish_best_effort(
            f"{shards.WAKES}.{shards.replica_tokens(namespace, replica)}", b""
        )

    def note_plan(
        self, namespace: str, reasons: dict[str, str], is_kept: Callable[[str, Heard], bool]
    ) -> None:
        """Takes what holds each replica back, and forgets the replicas that are not kept."""
        if kept := {
            id_: heard for id_, heard in self.heard.pop(namespace, {}).items() if is_kept(id_, heard)
        }:
            self.heard[namespace], self._reasons[namespace] = kept, reasons
        else:
            self._reasons.pop(namespace, None)

    async def _check_nats(self) -> NoReturn:
        """By an echo, since a connection can be dead for a long time before it shows."""
        bus = self._bus
        inbox = bus.new_inbox()

        async def echo(request: Msg) -> None:
            await bus.publish_best_effort(request.reply, b"")

        async with bus.subscription(inbox, echo):
            while True:
                try:
                    await bus.request(inbox, timeout=ECHO_SECONDS)
                except BusError:
                    self.nats_failed_at = time.time()
                await asyncio.sleep(ECHO_SECONDS)

    async def _answer(self, request: Msg) -> None:
        if request.reply and self._is_leading():
            try:
                order = self._order_for(self._read(request))
            except ValueError as error:
                order = Order(reason=f"the sharder refuses its report: {error}", refused=True)
            await self._bus.publish_best_effort(request.reply, order.encode())

    def _read(self, request: Msg) -> Report:
        if len(request.data) > MAX_REPORT_BYTES:
            raise ValueError(f"it is over {MAX_REPORT_BYTES} bytes")
        try:
            report = Report.model_validate_json(request.data)
        except ValidationError:
            raise ValueError("it cannot be read") from None
        if len(report.namespace) > 63 or not all(map(is_subdomain, (report.namespace, report.member))):
            raise ValueError("its namespace and name must be DNS names")
        # So that NATS permissions can hold a proxy to its own namespace.
        if request.subject != f"{shards.REPORTS}.{shards.replica_tokens(report.namespace, report.member)}":
            raise ValueError("its subject is another replica's")
        system = self._system_namespace
        if report.service and (report.namespace != system or report.pod_uid):
            raise ValueError(f"a service reports without a Pod, in the sharder's system namespace {system}")
        for limit in report.current.limits if report.current else ():
            Selector.parse(limit.selector)
        return report

    def _order_for(self, report: Report) -> Order:
        namespace, id_ = report.namespace, entry_id(report)
        heard = self.heard.get(namespace, {})
        is_full = len(heard) >= MAX_REPLICAS_IN_A_NAMESPACE or (
            not heard and len(self.heard) >= MAX_NAMESPACES
        )
        if id_ not in heard and is_full:
            raise ValueError("it has too many replicas already")
        before = heard.get(id_)
        self.heard.setdefault(namespace, heard)[id_] = Heard(report, time.time())
        if before is None or before.report != report:
            self.report_changed.emit(namespace)
        stored = self._ledgers.open.get(namespace)
        entry = stored.ledger.entries.get(id_) if stored else None
        if entry and entry.granted:
            return Order(spec=entry.granted)
        return Order(
            reason=self._reasons.get(namespace, {}).get(id_, "no valid ShardingConfig has placed it yet")
        )
