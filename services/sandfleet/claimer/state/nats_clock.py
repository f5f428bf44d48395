"""NATS's clock, which stamps when a claim was submitted, and need not agree with the hub's."""

import asyncio
import contextlib
import time
from typing import NoReturn

from sandfleet.bus import Bus, BusError
from sandfleet.kube import clock
from sandfleet.messages.base import parse_time
from sandfleet.messages.subjects import CLAIMS_STREAM

READ_SECONDS = 5


class NatsClock(clock.RemoteClock):
    def __init__(self, bus: Bus) -> None:
        super().__init__()
        self._bus = bus

    def as_hub_time(self, stamp: float) -> float:
        return clock.now() - (self.now() - stamp)

    async def read(self) -> None:
        """Of the server that leads the claim queue."""
        asked_at = time.monotonic()
        if shown := parse_time(
            (await self._bus.jetstream_request(f"$JS.API.STREAM.INFO.{CLAIMS_STREAM}"))["ts"]
        ):
            self.correct(shown, asked_at)

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.sleep(READ_SECONDS)
            with contextlib.suppress(BusError):
                await self.read()
