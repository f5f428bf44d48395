"""A shard replica's side of its exchange with the sharder."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.messages import shards
from sandfleet.messages.shards import Order, Report
from sandfleet.runtime.tasks import wait_for_event

RETRY_SECONDS = 0.5
LEAVE_SECONDS = 1


class ShardReporter:
    """Reports every few seconds and on each change. Every reply says what the replica should enforce."""

    def __init__(self, bus: Bus, report: Callable[[], Report], obey: Callable[[Order], None]) -> None:
        self._bus = bus
        self._report = report
        self._obey = obey
        self._due = asyncio.Event()
        self.problem: str | None = "the sharder has not answered yet"

    def changed(self) -> None:
        self._due.set()

    async def run(self) -> NoReturn:
        async def wake(_: Msg) -> None:
            self.changed()

        first = self._report()
        async with self._bus.subscription(
            f"{shards.WAKES}.{shards.replica_tokens(first.namespace, first.member)}", wake
        ):
            while True:
                self._due.clear()
                report = self._report()
                try:
                    order = await self._send(report, shards.REPORT_SECONDS)
                except (BusError, ValidationError) as error:
                    is_absent = isinstance(error, NoResponders)
                    self.problem = "no sharder is active" if is_absent else f"the sharder: {error}"
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                self.problem = None
                self._obey(order)
                if self._report() == report:
                    await wait_for_event(self._due, shards.REPORT_SECONDS)

    async def leave(self) -> None:
        """Only once all work on the slice has stopped, since the sharder may now give it to another."""
        with contextlib.suppress(BusError, ValidationError):
            await self._send(self._report().model_copy(update={"leaving": True}), LEAVE_SECONDS)

    async def _send(self, report: Report, seconds: float) -> Order:
        subject = f"{shards.REPORTS}.{shards.replica_tokens(report.namespace, report.member)}"
        return Order.model_validate_json(await self._bus.request(subject, report.encode(), timeout=seconds))
